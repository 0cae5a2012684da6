"""What an evaluation across sites finds."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Estimate:
    """With an interval that counts the luck of the people and the noise together."""

    mean: float
    low: float
    high: float

    @property
    def too_few(self) -> bool:
        return math.isnan(self.mean)


NOTHING = Estimate(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Bin:
    """A row of a calibration table: the people with neighbouring scores, and the share who have the label."""

    people: float
    expected: Estimate
    observed: Estimate


@dataclass(frozen=True)
class LabelAcross:
    positives: float
    """The noisy number of people who have the label."""
    auc: Estimate
    gain: Estimate | None
    expected_over_observed: Estimate
    calibration: tuple[Bin, ...] = field(repr=False)
    """From the lowest scores to the highest."""


@dataclass(frozen=True)
class EvaluationAcross:
    """The three estimates are means over the labels in `per_label`. `gain` is None without a baseline."""

    auc: Estimate
    gain: Estimate | None
    expected_over_observed: Estimate
    per_label: dict[str, LabelAcross] = field(repr=False)
    not_judged: dict[str, str]
    """Why, by label."""
    risk: str
    """In words, what was taken as a person's risk."""
    confidence: float
    rho: float
    warnings: tuple[str, ...] = ()
    """Why the figures cannot be trusted."""

    @property
    def verdict(self) -> Literal["better", "worse", "cannot tell"] | None:
        if self.gain is None:
            return None
        if self.warnings:
            return "cannot tell"
        return "better" if self.gain.low > 0 else "worse" if self.gain.high < 0 else "cannot tell"

    def as_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **asdict(self)}
