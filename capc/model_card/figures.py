"""How one label's risks and decisions fare on labelled records, overall and by subgroup."""

import math
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import beta
from sklearn.metrics import roc_auc_score

from capc.data.records import Records
from capc.learn.metrics import gain_interval
from capc.model_card.groups import MIN_SHOWN, Grouping
from capc.schema import Schema

WIDE_GAP = 0.2
"""Groups whose sensitivities differ by this much, with intervals that do not meet, head the card."""
_ROC_POINTS, _RISK_GROUPS = 40, 10


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False, repr=False)
class Cases:
    """The rows whose outcome is known, for one label."""

    row: NDArray[np.intp]
    person: NDArray[np.uint64]
    y: NDArray[np.bool_]
    risk: NDArray[np.float64]
    """NaN where the model gives none."""
    rank: NDArray[np.float64]
    """The risk, or else the score."""
    flagged: NDArray[np.bool_]
    weight: NDArray[np.float64]

    def __getitem__(self, rows: NDArray[np.bool_]) -> "Cases":
        return Cases(*(getattr(self, each.name)[rows] for each in fields(self)))

    @property
    def people(self) -> int:
        return len(np.unique(self.person))

    @property
    def mean_risk(self) -> float | None:
        if self.people < MIN_SHOWN or np.isnan(self.risk).any():
            return None
        return float(np.average(self.risk, weights=self.weight))

    def share(self, hit: NDArray[np.bool_]) -> Estimate | None:
        """Clopper and Pearson's interval, at Kish's effective size: a person's rows count as one."""
        if self.people < MIN_SHOWN:
            return None
        value = float(np.average(hit, weights=self.weight))
        each = np.bincount(np.unique(self.person, return_inverse=True)[1], self.weight)
        size = each.sum() ** 2 / (each @ each)
        yes, no = value * size, (1 - value) * size
        low = beta.ppf(0.025, yes, no + 1) if hit.any() else 0.0
        return Estimate(value, float(low), 1.0 if hit.all() else float(beta.ppf(0.975, yes + 1, no)))


@dataclass(frozen=True)
class Group:
    """A figure that would rest on fewer than `MIN_SHOWN` people is None."""

    name: str
    people: int | None
    cases: int | None
    """The people who have the label."""
    sensitivity: Estimate | None
    specificity: Estimate | None
    precision: Estimate | None
    observed: Estimate | None
    expected: float | None

    @classmethod
    def of(cls, name: str, own: Cases) -> Self:
        sick, well, flagged = own[own.y], own[~own.y], own[own.flagged]
        # A share of a known number of people is a count, so these go where the count does.
        counted = sick.people >= MIN_SHOWN
        return cls(
            name,
            own.people if own.people >= MIN_SHOWN else None,
            sick.people if counted else None,
            sick.share(sick.flagged),
            well.share(~well.flagged),
            flagged.share(flagged.y) if counted else None,
            own.share(own.y) if counted else None,
            own.mean_risk,
        )


@dataclass(frozen=True)
class Gap:
    by: str
    worst: Group
    best: Group
    width: float


@dataclass(frozen=True)
class Judged:
    label: str
    overall: Group
    auc: Estimate
    roc: list[tuple[float, float]]
    calibration: list[tuple[float, Estimate]]
    """The mean risk and the observed share, in groups of rising risk."""
    subgroups: dict[str, list[Group]]
    gaps: list[Gap]
    """The widest first."""

    @classmethod
    def of(cls, label: str, cases: Cases, groupings: list[Grouping]) -> Self | None:
        """None where too few people have the label, or too few lack it."""
        overall = Group.of("everyone", cases)
        if not (overall.sensitivity and overall.specificity):
            return None
        subgroups = {each.name: _subgroups(each, cases) for each in groupings}
        gaps = [gap for by, groups in subgroups.items() if (gap := _gap(by, groups))]
        gaps.sort(key=lambda gap: -gap.width)
        return cls(label, overall, _auc(cases), _roc(cases), _calibration(cases), subgroups, gaps)

    def lags(self, by: str, group: Group) -> bool:
        """Whether some other group has clearly more of its cases caught."""
        return any(_apart(group, other) for other in self.subgroups[by])


def outcomes(schema: Schema, records: Records) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """What each risk predicts, and each row's weight, which is 0 where that is unknown.

    A chain's risk is of an event by its horizon. Those who were followed stand in for those who were lost,
    by the inverse of the chance of being followed, so that the observed share is the life table's.
    """
    known = records.known_cells
    y, weight = records.y & known, known.astype(np.float64)
    for chain in schema.chains:
        had, followed, own = np.zeros(len(y), bool), np.ones(len(y), bool), np.ones(len(y))
        for at in map(schema.labels.index, chain.labels):
            at_risk, followed = followed & ~had, followed & (had | known[:, at])
            still = at_risk & followed
            own[at_risk] *= still[at_risk] * at_risk.sum() / max(1, still.sum())
            had = had | (still & y[:, at])
            # If nobody was followed this far, the earlier events alone would pass for a risk of 100%.
            y[:, at], weight[:, at] = had, own * (still.any() or not (followed < ~had).any())
    return y, weight


def _subgroups(grouping: Grouping, cases: Cases) -> list[Group]:
    grouping = grouping.joined(lambda rows: cases[rows[cases.row] & cases.y].people >= MIN_SHOWN)
    return [Group.of(name, cases[rows[cases.row]]) for name, rows in grouping.groups()]


def _gap(by: str, groups: list[Group]) -> Gap | None:
    gaps = (
        Gap(by, worst, best, width) for worst in groups for best in groups if (width := _apart(worst, best))
    )
    return max(gaps, key=lambda gap: gap.width, default=None)


def _apart(worse: Group, better: Group) -> float:
    """The difference in sensitivity, if it is both wide and clear; or else 0."""
    less, more = worse.sensitivity, better.sensitivity
    if less and more and less.high < more.low and more.value - less.value >= WIDE_GAP:
        return more.value - less.value
    return 0.0


def _auc(cases: Cases) -> Estimate:
    """DeLong's interval, which is that of the gain over a constant score."""
    records = Records(np.zeros((len(cases.y), 1), np.float32), cases.y[:, None], cases.person)
    gain = gain_interval(np.zeros(records.y.shape), cases.rank[:, None], records)
    value = float(roc_auc_score(cases.y, cases.rank, sample_weight=cases.weight))
    return Estimate(value, max(0.0, value + gain.low - gain.mean), min(1.0, value + gain.high - gain.mean))


def _by_risk(cases: Cases, most: int) -> list[Cases]:
    """From the lowest risks up. A curve with a step for each row would show each patient's outcome."""
    count = max(1, min(most, cases.people // (3 * MIN_SHOWN)))
    edges = np.quantile(cases.rank, np.arange(1, count) / count)
    place, found, start = np.searchsorted(edges, cases.rank), [], 0
    for end in range(count):
        own, rest = cases[(start <= place) & (place <= end)], cases[place > end]
        # Ties, or one person's many rows, can leave a group small. It then joins its neighbour.
        if own.people >= MIN_SHOWN and (rest.people >= MIN_SHOWN or not rest.people):
            found.append(own)
            start = end + 1
    return found


def _roc(cases: Cases) -> list[tuple[float, float]]:
    steps = [[own.weight @ ~own.y, own.weight @ own.y] for own in reversed(_by_risk(cases, _ROC_POINTS))]
    totals = np.cumsum([[0.0, 0.0], *steps], axis=0)
    return [(false, true) for false, true in (totals / totals[-1]).tolist()]


def _calibration(cases: Cases) -> list[tuple[float, Estimate]]:
    groups = ((own.mean_risk, own.share(own.y)) for own in _by_risk(cases, _RISK_GROUPS))
    return [(risk, seen) for risk, seen in groups if seen and risk is not None]


def expected_over_observed(group: Group) -> Estimate | None:
    """The interval is that of the observed share."""
    if group.expected is None or (seen := group.observed) is None:
        return None
    return Estimate(
        *(group.expected / each if each else math.inf for each in (seen.value, seen.high, seen.low))
    )
