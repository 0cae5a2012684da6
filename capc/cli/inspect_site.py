"""`capc inspect --schema`: check a site's export against the schema, on the site's own host."""

from dataclasses import asdict
from pathlib import Path

import typer

from capc.cli.shared import print_json, say
from capc.data.options import Options
from capc.data.site import SiteMap, read_site
from capc.errors import InputError
from capc.party.config import FILE, Config
from capc.schema import Schema


def inspect_site(
    data: list[Path],
    schema_file: Path | None,
    config: Path | None,
    person: str | None,
    options: Options,
    *,
    cases: bool,
    json: bool,
) -> None:
    party = Config.load(config or FILE) if config or Path(FILE).exists() else None
    site_map = SiteMap.parse(party.data if party else None).with_person(person, False)
    schema = Schema.load(schema_file) if schema_file else party and party.load_consortium().agreed_schema
    if not schema:
        raise InputError("the consortium file has no schema; give one with --schema")
    table = read_site(data, schema, site_map, labels=not cases, strict=False, options=options)
    records = table.records
    labels = () if cases else schema.labels
    positives = dict(zip(labels, records.y.sum(axis=0).tolist(), strict=False))
    unknown = dict(zip(labels, (~records.known_cells).sum(axis=0).tolist(), strict=False))
    problems = sum(finding.blocking for finding in table.findings)
    verdict = f"{table.name} does not fit the schema: mend {problems} problem{'s' * (problems != 1)}"
    people = len(set(records.person.tolist()))
    if json:
        report = {
            "name": table.name,
            "rows": len(records),
            "people": people,
            "features": {feature.name: feature.kind for feature in schema.features},
            "labels": positives,
            "unknown": unknown,
            "columns": table.columns,
            "clipped": table.clipped,
            "findings": [asdict(finding) for finding in table.findings],
            "fits": not problems,
        }
        print_json(report | ({"error": verdict} if problems else {}))
    else:
        found = sum(feature.name in table.columns for feature in schema.features)
        # With no column of ids, `people` only counts the rows that differ.
        whose = f" of {people:,} people" if site_map.person and not cases else ""
        say(f"{table.name}: {len(records):,} rows{whose}, {found} of {len(schema.features)} features")
        width = max(map(len, schema.labels))
        for name in labels:
            counts = f"{positives[name]:>9,} yes {unknown[name]:>9,} unknown"
            say(f"  {name:{width}} {'not recorded here' if name in site_map.lacks else counts}")
        for finding in table.findings:
            say(f"{'problem' if finding.blocking else 'note'}: {finding}")
        say(verdict if problems else "It fits the schema.")
    if problems:
        raise typer.Exit(InputError.exit_status)
