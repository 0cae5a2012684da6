"""`capc train`: turn a site's records into its teachers."""

from pathlib import Path
from typing import Annotated

import typer

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json, Person, progress_bars, report
from capc.data.options import Options
from capc.learn.registry import MODELS
from capc.wording import either


@reads_records
def train(
    data: Annotated[Path, typer.Argument(help="The site's records: anything that `capc inspect` reads.")],
    config: ConfigFile = CONFIG,
    teachers: Annotated[
        int | None,
        typer.Option(help="How many. Others see it, so do not count your records. Default: as before."),
    ] = None,
    rough_rows: Annotated[
        int | None, typer.Option(help="Or a round number of records that you would say in public.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"{either(MODELS)}. Default: as before, or linear.")
    ] = None,
    person: Person = None,
    one_row_per_person: Annotated[
        bool, typer.Option("--one-row-per-person", help="State that nobody has two rows.")
    ] = False,
    schema: Annotated[
        Path | None, typer.Option(help="A schema file, until there is a consortium file.")
    ] = None,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Train this site's teachers on its records, or train them again."""
    from capc.data.site import SiteMap
    from capc.party.config import Config
    from capc.party.training import agreed_schema, train_site

    party = Config.load(config)
    site_map = SiteMap.parse(party.data).with_person(person, one_row_per_person)
    used = agreed_schema(party, schema)
    with progress_bars() as progress:
        trained = train_site(
            data,
            party,
            site_map,
            used,
            teachers=teachers,
            rough_rows=rough_rows,
            model=model,
            options=Options(**reading),
            progress=progress,
        )
    facts = trained.summarise(site_map)
    lines = [
        f"Wrote {trained.path}: {trained.teachers:,} {trained.model} teachers, "
        f"from {facts['rows']:,} rows of {facts['people']:,} people"
    ]
    if trained.replaced:
        lines.append(
            "They replace the earlier ones, in a running `capc serve` too. What was spent stays spent."
        )
    report(json, facts, *lines, *(f"note: {note}" for note in facts["notes"]))
