"""How figures and findings are put into words, alike in the terminal and in the report."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from capc.rounding import at_least

if TYPE_CHECKING:
    from capc.learn.metrics import Gain
    from capc.study.result import Result

TOO_FEW = "too few to tell"
MODELS = {
    "before": "the querier's best model alone",
    "after": "retrained on the teachers' labels",
    "control": "retrained on its own guesses",
    "pooled": "all records in one place, no privacy",
}


def models(result: Result) -> dict[str, str]:
    student = result.settings.student
    return MODELS | ({"before": f"{student} on its own records and pool"} if student else {})


def score(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.3f}"


def change(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:+z.3f}"


def interval(gain: Gain) -> str:
    if gain.too_few:
        return TOO_FEW
    return "n/a" if math.isnan(gain.low) else f"{change(gain.low)} to {change(gain.high)}"


def with_interval(gain: Gain) -> str:
    return TOO_FEW if gain.too_few else f"95% interval {interval(gain)}"


def changed_record(epsilon: float | None, *, lacking: str = "--person") -> str:
    """`epsilon` is that of four times the ρ that was spent, where the price is in ρ."""
    cost = "more than ε" if epsilon is None else f"4ρ: up to ε = {at_least(epsilon)}"
    return (
        f"With no {lacking}, ε covers adding or removing a row, or changing its labels. Changing its "
        f"features removes one person and adds another, which costs {cost}."
    )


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
    everyone, kept = len(result.outcomes), sum(outcome.student.kept_old for outcome in result.outcomes)
    reason = result.reason.rstrip(".")
    if result.kept_old:
        return f"{'The' if everyone == 1 else 'Each'} querier kept its old model: {reason}."
    if everyone > 1:
        taken = f"{everyone - kept} of {everyone} queriers took the retrained model."
        return f"{taken} The rest kept the old one: {reason}." if kept else taken
    if result.gain.too_few:
        return (
            f"The querier took the retrained model, but the test people are {TOO_FEW} whether it is better."
        )
    if result.gain.low > 0:
        return "The querier took the retrained model, and it is better on the test people."
    if result.gain.high < 0:
        return "The querier took the retrained model, but it is worse on the test people."
    return "The querier took the retrained model, but the test people cannot tell it from the old one."


def asked(result: Result) -> str:
    settings = result.settings
    if result.ask == "probes":
        what = f"{counted(result.queries, 'probe')} (made-up queries)"
    else:
        choose = settings.choose or "diversity"
        how = {"random": "at random", "typical": "as typical"}.get(choose, f"by {choose}")
        what = f"{counted(result.queries, 'case')} (real, chosen {how})"
    return what if settings.rounds == 1 else f"{what} in {settings.rounds} rounds"


def voting(result: Result) -> str:
    """The mechanism, with each option that is in effect."""
    mechanism = result.design.mechanism
    options = [f"σ = {at_least(result.sigma)}"]
    for name, title in (("tau", "τ ="), ("threshold", "threshold"), ("sigma_threshold", "its σ =")):
        if value := getattr(mechanism, name, None):
            options.append(f"{title} {at_least(value)}")
    if clip := getattr(mechanism, "clip", None):
        options.append(f"{clip} clipping")
    if mechanism.release == "scores":
        options.append("scores released")
    if mechanism.publish:
        options.append("noise added twice for publishing")
    return f"{mechanism.name} voting with {', '.join(options)}"
