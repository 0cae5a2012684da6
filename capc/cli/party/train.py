"""`capc train`: turn a site's records into its teachers."""

from pathlib import Path
from typing import Annotated

import typer

from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json, Person, print_json, progress_bars, say
from capc.data.options import Options


@reads_records
def train(
    data: Annotated[Path, typer.Argument(help="The site's records: anything that `capc inspect` reads.")],
    config: Annotated[Path, typer.Option(envvar="CAPC_CONFIG", help="This party's config.")] = Path(
        "party.toml"
    ),
    teachers: Annotated[
        int | None,
        typer.Option(help="How many. Others see it, so do not count your records. Default: as before."),
    ] = None,
    rough_rows: Annotated[
        int | None, typer.Option(help="Or a round number of records that you would say in public.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="linear or mlp. Default: as before, or linear.")] = None,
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
    from capc.data.parsing.people import NO_ID
    from capc.data.site import SiteMap
    from capc.data.text import fold
    from capc.errors import InputError
    from capc.party.config import Config
    from capc.party.training import agreed_schema, train_site
    from capc.schema import Schema

    party = Config.load(config)
    site_map = SiteMap.parse(party.data).with_person(person, one_row_per_person)
    used = Schema.load(schema) if schema else agreed_schema(party)
    if (
        schema
        and party.path(party.consortium).exists()
        and party.load_consortium().agreed_schema not in (None, used)
    ):
        raise InputError(f"--schema: {schema} differs from the consortium's schema; leave the option out")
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
    records = trained.table.records
    rows, people = len(records), len(set(records.person.tolist()))
    notes = [str(finding) for finding in trained.table.findings]
    if not site_map.person and not (trained.table.has_ids and all(map(fold, trained.table.ids))):
        notes.append(f'{NO_ID[:-1]} that every row has: id = "..." under [data].')
    if mute := [label for label, idle in trained.idle.items() if idle == trained.teachers]:
        notes.append(
            f"No teacher saw both a yes and a no for {', '.join(mute)}, so their votes there cancel out."
        )
    if json:
        print_json(
            {
                "out": str(trained.path),
                "teachers": trained.teachers,
                "model": trained.model,
                "replaced": trained.replaced,
                "rows": rows,
                "people": people,
                "clipped": trained.table.clipped,
                "idle": trained.idle,
                "lacks": site_map.lacks,
                "notes": notes,
            }
        )
        return
    say(
        f"Wrote {trained.path}: {trained.teachers:,} {trained.model} teachers, "
        f"from {rows:,} rows of {people:,} people"
    )
    if trained.replaced:
        say("They replace the earlier ones, in a running `capc serve` too. What was spent stays spent.")
    for note in notes:
        say(f"note: {note}")
