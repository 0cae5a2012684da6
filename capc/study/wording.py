"""How figures and findings are put into words, alike in the terminal and in the report."""

from __future__ import annotations

import math
from decimal import ROUND_CEILING, Context, Decimal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from capc.learn.metrics import Gain
    from capc.study.result import Result

MODELS = {
    "before": "the querier's best model alone",
    "after": "retrained on the teachers' labels",
    "control": "retrained on its own guesses",
    "pooled": "all records in one place, no privacy",
}


def at_least(value: float, digits: int = 4) -> str:
    """Rounded up: a printed ε never flatters, and a printed σ can be used as it stands."""
    rounded = Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(repr(float(value))))
    return f"{float(rounded):.15g}"


def score(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.3f}"


def change(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:+z.3f}"


def interval(gain: Gain) -> str:
    return "n/a" if math.isnan(gain.low) else f"{change(gain.low)} to {change(gain.high)}"


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds:.2f} s"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def printable(text: str) -> str:
    """The user's text, without what a terminal would take for control codes."""
    return "".join(character if character.isprintable() else "?" for character in text)


def verdict(result: Result) -> str:
    if result.kept_old:
        return "The querier kept its old model: on its own records, the teachers' labels did not help."
    if result.gain.low > 0:
        return "The querier took the retrained model, and it is better on the test people."
    if result.gain.high < 0:
        return "The querier took the retrained model, but it is worse on the test people."
    return "The querier took the retrained model, but the test people cannot tell it from the old one."
