"""`capc schema`: draft the consortium's schema from public data, or its skeleton from a data dictionary."""

from pathlib import Path
from typing import Annotated

import typer

from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json, Overwrite, progress_bars, report
from capc.data.options import Options
from capc.errors import InputError
from capc.files import user_path

_PUBLIC = (
    "The data must be public. Every member sees the schema's means, bounds and categories, and ε does not "
    "cover them, so never draft it from a member's patients."
)
_SKELETON = (
    "This is a skeleton, whose centres and scales are not yet fit to train on. Create the consortium with it "
    "and --sums, keep the sites' records, and run `capc statistics --schema-out schema.toml`."
)


@reads_records
def schema(
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            help="PUBLIC records, never your patients': files or a folder. Default: the RAND table."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The draft: .toml, with comments, or .json.")] = Path(
        "schema.toml"
    ),
    dictionary: Annotated[
        Path | None,
        typer.Option(help="With no public records: a file of names, ranges and categories, for a skeleton."),
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    *,
    loading: Reading,
    reading: Reading,
) -> None:
    """Draft an editable schema from public data, or from a data dictionary."""
    from capc.data.drafting import draft, skeleton, write_schema
    from capc.files import check_output

    out = user_path(out)
    if out.suffix.lower() not in (".toml", ".json"):
        raise InputError(f"--out must end in .toml or .json; got {out}")
    if dictionary and (data or loading or reading):
        raise InputError(
            "--dictionary names the labels and features itself; give it no records, or leave it out"
        )
    check_output(out, overwrite=overwrite, inputs=[user_path(dictionary)] if dictionary else [])
    if dictionary:
        drafted, notes = skeleton(user_path(dictionary)), [_SKELETON]
    else:
        with progress_bars() as progress:
            drafted, notes = draft(data or None, options=Options(**reading, progress=progress), **loading)
        notes.append(_PUBLIC)
    write_schema(drafted, out)
    features = {feature.name: feature.kind for feature in drafted.features}
    facts = {"out": str(out), "features": features, "labels": drafted.labels, "notes": notes}
    wrote = f"Wrote {out}: {len(features):,} features and {len(drafted.labels):,} labels. Check and edit it."
    report(json, facts, wrote, *(f"note: {note}" for note in notes))
