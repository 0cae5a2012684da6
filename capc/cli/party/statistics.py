"""`capc statistics`: measure a schema across the sites."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from capc.cli.party.jobs import DRY_RUN, job_lines, resumable
from capc.cli.party.options import CONFIG, Again, ConfigFile, DryRun, JobEpsilon
from capc.cli.shared import Json, columns, report
from capc.files import reserved, user_path


def statistics(
    epsilon: JobEpsilon,
    schema_out: Annotated[
        Path | None,
        Option(help="Write a schema with the measured centres, scales and shares: .toml or .json."),
    ] = None,
    out: Annotated[Path | None, Option(help="Write the figures as CSV.")] = None,
    dry_run: DryRun = False,
    again: Again = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files if they exist.")] = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Count the other sites' people, and measure each label and feature, from noisy sums."""
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.statistics import statistics_into

    site, paths = QuerierFiles(config), [path and user_path(path) for path in (out, schema_out)]
    with reserved(*([] if dry_run else paths)), resumable() as progress:
        facts = statistics_into(
            paths[0],
            paths[1],
            site,
            epsilon,
            dry_run=dry_run,
            again=again,
            overwrite=overwrite,
            progress=progress,
        )
    units = {feature.name: getattr(feature, "unit", None) or "" for feature in site.schema.features}
    report(json, facts, *job_lines(facts), *([DRY_RUN] if dry_run else _lines(facts, units)))


def _lines(facts: dict[str, Any], units: dict[str, str]) -> list[str]:
    tables = [
        [["label", "prevalence", "unknown"]]
        + [
            [name, _share(own["prevalence"]), _share(own["missing"])] for name, own in facts["labels"].items()
        ],
        [["number", "mean", "scale", "empty", "clipped to"]]
        + [
            [
                name,
                _number(own["mean"]),
                _number(own["scale"]),
                _share(own["missing"]),
                _window(own, units[name]),
            ]
            for name, own in facts["numbers"].items()
        ],
        [["feature", "category", "share"]]
        + [
            [name * (at == 0), category, _share(share)]
            for name, own in facts["categories"].items()
            for at, (category, share) in enumerate([*own["shares"].items(), ("(empty)", own["missing"])])
        ],
    ]
    heads = facts["head_count"]
    lines = [
        "",
        f"{heads['value']:,.0f} ± {heads['error']:,.0f} people. Each ± is the noise's standard error.",
    ]
    for table in tables:
        lines += ["", *columns(table)] if len(table) > 1 else []
    clipped = "Means and scales are of the values as clipped, so they leave out much of a long tail."
    lines += ["", *[clipped] * bool(facts["numbers"]), *(f"note: {note}" for note in facts["notes"])]
    if facts["out"]:
        lines.append(f"Wrote {facts['out']}.")
    if drafted := facts["schema_out"]:
        lines.append(f"Wrote {drafted}. Check it, and adopt it by `capc consortium schema {drafted}`.")
    return lines if lines[-1] else lines[:-1]


def _share(noisy: dict[str, float]) -> str:
    return "n/a" if math.isnan(noisy["value"]) else f"{noisy['value']:.1%} ± {noisy['error']:.1%}"


def _number(noisy: dict[str, float]) -> str:
    if math.isnan(value := noisy["value"]):
        return "n/a"
    digits = max(0, 1 - math.floor(math.log10(max(noisy["error"], 1e-5 * abs(value), 1e-12))))
    return f"{value:z,.{digits}f} ± {noisy['error']:,.{digits}f}"


def _window(number: dict[str, Any], unit: str) -> str:
    low, high = number["window"]
    digits = max(0, 2 - math.floor(math.log10(max(high - low, 1e-12))))
    return f"{low:z,.{digits}f} to {high:z,.{digits}f} {unit}"
