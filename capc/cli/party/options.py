"""What the commands of a deployed party share."""

from pathlib import Path
from typing import Annotated

import typer

from capc.rounding import at_least

CONFIG = Path("party.toml")
ConfigFile = Annotated[
    Path, typer.Option("--config", envvar="CAPC_CONFIG", help="This party's config file, or its folder.")
]
JobEpsilon = Annotated[float, typer.Option(help="What the whole job may cost any one person.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the budget and the sites, and spend nothing.")]
Again = Annotated[
    bool, typer.Option("--again", help="Pay for a new job, although this one is done or another is not.")
]


def spending(spent: dict[str, float], cap: float, delta: float) -> list[str]:
    lines = [f"Spent at {name}: ε = {at_least(each)} of {cap:g}" for name, each in sorted(spent.items())]
    unit = f"ε is for the worst-off person at that answerer, over all queriers, at δ = {delta:g}."
    return [*lines, unit] if lines else []
