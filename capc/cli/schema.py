"""`capc schema`: draft the consortium's schema from public data."""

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
    overwrite: Overwrite = False,
    json: Json = False,
    *,
    loading: Reading,
    reading: Reading,
) -> None:
    """Draft an editable schema from public data."""
    from capc.data.drafting import draft, write_schema
    from capc.files import check_output

    out = user_path(out)
    if out.suffix.lower() not in (".toml", ".json"):
        raise InputError(f"--out must end in .toml or .json; got {out}")
    check_output(out, overwrite=overwrite)
    with progress_bars() as progress:
        drafted, notes = draft(data or None, options=Options(**reading, progress=progress), **loading)
    write_schema(drafted, out)
    notes.append(_PUBLIC)
    features = {feature.name: feature.kind for feature in drafted.features}
    facts = {"out": str(out), "features": features, "labels": drafted.labels, "notes": notes}
    wrote = f"Wrote {out}: {len(features):,} features and {len(drafted.labels):,} labels. Check and edit it."
    report(json, facts, wrote, *(f"note: {note}" for note in notes))
