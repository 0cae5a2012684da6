"""What `capc plan` and `capc ask --dry-run` print of a consortium's budget."""

import math
from typing import Any

from capc.cli.shared import columns
from capc.rounding import at_least


def left_lines(left: dict[str, Any]) -> list[str]:
    rows = [
        [
            account.partition("/")[0],
            account.partition("/")[2] or "(first)",
            at_least(own["spent"]),
            _most(own["largest_round"]) if own["in_use"] else "not in use",
        ]
        for account, own in left["cohorts"].items()
    ]
    lines = columns([["site", "cohort", "ε spent", "room for a round of ε"], *rows])
    most, of_all = left["largest_round"], left["largest_round_of_all"]
    if math.isinf(most):
        lines.append("The consortium has no cap, so every round fits.")
    else:
        largest = f"The largest round that fits is ε = {most:g}." if most else "No round fits."
        lines.append(
            f"The cap is ε = {left['cap']:g} at δ = {left['delta']:g}, and prices add in ρ. {largest}"
        )
    if of_all < most:
        lines.append(
            "That leaves out the cohorts with less room"
            + (f"; ε = {of_all:g} takes them all." if of_all else ".")
        )
    return [*lines, *(f"note: {note}" for note in left["notes"])]


def _most(epsilon: float) -> str:
    return "any" if math.isinf(epsilon) else f"{epsilon:g}" if epsilon else "none"
