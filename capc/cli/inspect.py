"""`capc inspect`: show what was read from a table, and how."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Data, Json, console, print_json, progress_bars, report, say
from capc.data.options import Options
from capc.errors import InputError
from capc.wording import printable

_FEATURES_SHOWN = 100


@reads_records
def inspect(
    data: Data = None,
    schema: Annotated[Path | None, typer.Option(help="Check the table against this schema file.")] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            envvar="CAPC_CONFIG",
            help="Check it through this party's map, against its consortium's schema or --schema.",
        ),
    ] = None,
    cases: Annotated[bool, typer.Option("--cases", help="With a schema: expect no labels.")] = False,
    json: Json = False,
    *,
    loading: Reading,
    reading: Reading,
) -> None:
    """Show what is read from a table, and how; or check it against a schema."""
    person = loading.get("person")
    describes = any(value for name, value in loading.items() if name != "person")
    # CAPC_CONFIG may be set for other commands, so a config alone does not override --labels.
    if schema or (config and data and not describes):
        if describes:
            raise InputError(
                "--schema names the labels and the features; leave out --labels, --ignore and the like"
            )
        if not data:
            raise InputError("name the table to check, as in: capc inspect records.csv --schema schema.toml")
        _check_site(data, schema, config, person, Options(**reading), cases=cases, json=json)
        return

    from capc.data.inspection import describe

    with progress_bars() as progress:
        summary = describe(data or None, progress=progress, **loading, **reading)
    if json:
        print_json(summary)
    else:
        _show(summary)


def _check_site(
    data: list[Path],
    schema_file: Path | None,
    config: Path | None,
    person: str | None,
    options: Options,
    *,
    cases: bool,
    json: bool,
) -> None:
    from capc.data.inspection import check_fit
    from capc.data.site import SiteMap
    from capc.party.config import FILE, Config
    from capc.schema import Schema

    party = Config.load(config or FILE) if config or Path(FILE).exists() else None
    site_map = SiteMap.parse(party.data if party else None).with_person(person, False)
    schema = Schema.load(schema_file) if schema_file else party and party.load_consortium().agreed_schema
    if not schema:
        raise InputError("the consortium file has no schema; give one with --schema")
    if party and not schema_file:
        site_map = site_map.allowing(party.load_consortium().added)
    facts, findings = check_fit(data, schema, site_map, options, labels=not cases)
    found = sum(name in facts["columns"] for name in facts["features"])
    # With no column of ids, `people` only counts the rows that differ.
    whose = f" of {facts['people']:,} people" if site_map.person and not cases else ""
    lines = [f"{facts['name']}: {facts['rows']:,} rows{whose}, {found} of {len(schema.features)} features"]
    width = max(map(len, schema.labels))
    for name, positives in facts["labels"].items():
        counts = f"{positives:>9,} yes {facts['unknown'][name]:>9,} unknown"
        if (risk := facts["risks"].get(name)) is not None:
            counts += f"   risk by then {risk:.1%}"
        lines.append(f"  {name:{width}} {'not recorded here' if name in site_map.lacks else counts}")
    lines += ["Made by the map:"] * bool(facts["derived"])
    for name, effect in facts["derived"].items():
        lines.append(printable(f"  {name}: {effect['from']}"))
        shown = [f"{count:,} {what}" for what, count in effect["counts"].items()]
        if "range" in effect:
            shown[0] += ", from {0:.4g} to {2:.4g}, median {1:.4g}".format(*effect["range"])
        lines += [printable(f"      {'; '.join(shown)}")] * bool(shown)
    lines += [f"{'problem' if finding.blocking else 'note'}: {finding}" for finding in findings]
    report(json, facts, *lines, facts.get("error", "It fits the schema."))
    if not facts["fits"]:
        raise typer.Exit(InputError.exit_status)


def _show(summary: dict[str, Any]) -> None:
    console.print(_plain(f"{summary['name']}: {summary['rows']:,} rows of {summary['people']:,} people"))
    if summary["parts"]:
        console.print(_plain(", ".join(f"{part}: {rows:,}" for part, rows in summary["parts"].items())))
    features = _table(words=["feature", "kind"], numbers=["distinct", "empty"])
    for name, kind in list(summary["features"].items())[:_FEATURES_SHOWN]:
        features.add_row(_plain(name), kind, f"{summary['distinct'][name]:,}", f"{summary['empty'][name]:,}")
    if summary["features"]:
        console.print("", features, sep="\n")
    if (more := len(summary["features"]) - _FEATURES_SHOWN) > 0:
        console.print(f"and {more:,} more features; --json lists all")
    if summary["labels"]:
        kind, count = ("class", "rows") if summary["class_column"] else ("label", "positives")
        gaps = any(summary["unknown"].values())
        labels = _table(words=[kind], numbers=[count, "share", *["unknown"] * gaps])
        for name, positives in summary["labels"].items():
            unknown = summary["unknown"][name]
            share = positives / max(1, summary["rows"] - unknown)
            labels.add_row(_plain(name), f"{positives:,}", f"{share:.1%}", *[f"{unknown:,}"] * gaps)
        console.print("", labels, sep="\n")
    if summary["notes"]:
        console.print()
    for note in summary["notes"]:
        say(f"note: {note}")


def _table(*, words: list[str], numbers: list[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in words:
        table.add_column(title, overflow="fold")
    for title in numbers:
        table.add_column(title, justify="right")
    return table


def _plain(text: str) -> Text:
    """The user's text, which must act neither as rich markup nor as a terminal's control codes."""
    return Text(printable(text))
