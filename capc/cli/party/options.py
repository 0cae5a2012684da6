"""What the commands of a deployed party share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from capc.cli.shared import print_json, say
from capc.rounding import at_least

CONFIG = Path("party.toml")
ConfigFile = Annotated[
    Path, typer.Option("--config", envvar="CAPC_CONFIG", help="This party's config file, or its folder.")
]


def report(json: bool, content: dict[str, Any], *lines: str) -> None:
    if json:
        print_json(content)
        return
    for line in lines:
        say(line)


def spending(spent: dict[str, float], cap: float, delta: float) -> list[str]:
    lines = [f"Spent at {name}: ε = {at_least(each)} of {cap:g}" for name, each in sorted(spent.items())]
    unit = f"ε is for the worst-off person at that answerer, over all queriers, at δ = {delta:g}."
    return [*lines, unit] if lines else []


def columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
