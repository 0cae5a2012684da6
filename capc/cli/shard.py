"""`capc shard`: export a site's shards, to train its teachers elsewhere."""

from pathlib import Path
from typing import Annotated

import typer

from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json, Person, report
from capc.data.options import Options
from capc.files import user_path

_ALONE = (
    "Fit everything on one shard alone: scaling, imputation, categories, thresholds, early stopping. "
    "One statistic over the whole site voids ε."
)
_UNMAPPED = (
    "The shards hold the cells as they stand, and no long table. The config's lines for columns are not "
    "applied, so work out the schema's features and labels yourself, each person's from their own rows."
)
_EVERY = (
    "Import one model of the same shape for every shard, with random weights where a shard is empty or "
    "cannot be trained on: others see how many teachers you have."
)


@reads_records
def shard(
    data: Annotated[
        list[Path], typer.Argument(help="The site's records: any tables that `capc inspect` reads.")
    ],
    teachers: Annotated[int, typer.Option(help="How many shards. Choose it without counting your records.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    person: Person = None,
    labels: Annotated[str | None, typer.Option(help="With no --person: the label columns.")] = None,
    ignore: Annotated[str | None, typer.Option(help="With no --person: columns that place no row.")] = None,
    config: Annotated[
        Path | None,
        typer.Option(envvar="CAPC_CONFIG", help="A party's config that names the person's column."),
    ] = None,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Split a site's records into one file for each teacher."""
    from capc.data.site.shards import MANIFEST, export_shards
    from capc.data.site_map import SiteMap
    from capc.party.config import FILE, Config

    site_map = SiteMap()
    if config or Path(FILE).exists():
        site_map = SiteMap.parse(Config.load(config or FILE).data)
    if not (person or labels):
        person = site_map.person or (site_map.id if site_map.one_row_per_person else None)
    rows, read = export_shards(
        data,
        user_path(out),
        teachers,
        person=person,
        labels=labels,
        ignore=ignore,
        options=site_map.reading(Options(**reading)),
    )
    notes = [
        *read,
        *[_UNMAPPED] * bool(site_map.columns or site_map.limits or site_map.missing),
        _ALONE,
        _EVERY,
    ]
    report(
        json,
        {"out": str(out), "teachers": teachers, "rows": rows, "notes": notes},
        f"Wrote {teachers:,} shards of {min(rows):,} to {max(rows):,} rows, and {MANIFEST}, to {out}",
        f"Train one model on each, then: capc import MODEL --shard 1/{teachers} ...",
        *(f"note: {note}" for note in notes),
    )
