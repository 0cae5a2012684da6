"""What each querier gained, on all test people and on groups of them, and the mean over queriers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from capc.data.records import Records
from capc.data.splitting.groups import NO_GROUP, Groups
from capc.data.splitting.split import Split
from capc.learn.bayes.fitting import has_both_classes, targets_of
from capc.learn.bayes.student import Student
from capc.learn.learner import NetworkStudent
from capc.learn.metrics import Gain, Metrics, evaluate, gain_interval
from capc.learn.queries.choosing import Queries
from capc.mechanisms import Answer

Figures = TypeVar("Figures", Metrics, Gain)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Outcome:
    """One querier's. `cases` and `answer` hold all its rounds. Gradients give none, nor a `control`."""

    cases: Queries | None = None
    answer: Answer | None = None
    alone: Student | NetworkStudent
    student: Student | NetworkStudent
    before: Metrics
    after: Metrics
    control: Metrics
    gain: Gain


@dataclass(frozen=True)
class Subgroup:
    """AUC on some of the test rows, as a mean over the queriers. NaN where no label can be judged."""

    name: str
    rows: int
    before: float = math.nan
    after: float = math.nan
    gain: Gain = Gain(math.nan, math.nan, math.nan)  # noqa: RUF009


def undefined(labels: int) -> Metrics:
    nothing = (math.nan,) * 4
    return Metrics(*nothing, per_label=(Metrics(*nothing),) * labels)


def mean_of(figures: Sequence[Figures]) -> Figures:
    """The mean of intervals is as wide as the mean's own interval, or wider."""
    means = np.mean([list(each.as_dict().values()) for each in figures], axis=0).tolist()
    per_label = tuple(map(mean_of, zip(*(each.per_label for each in figures), strict=True)))
    return type(figures[0])(*means, per_label=per_label)  # type: ignore[misc]


def subgroups(groups: Groups, parts: Split, outcomes: Sequence[Outcome]) -> tuple[Subgroup, ...]:
    of_row = groups.of_row[parts.test_rows]
    named = [*enumerate(groups.names), (NO_GROUP, "(empty)")]
    return tuple(_subgroup(name, parts.test[of_row == at], outcomes) for at, name in named if at in of_row)


def _subgroup(name: str, test: Records, outcomes: Sequence[Outcome]) -> Subgroup:
    if not has_both_classes(targets_of(test)).any():
        return Subgroup(name, len(test))
    before = mean_of([evaluate(each.alone, test) for each in outcomes]).auc
    gain = mean_of([gain_interval(each.alone, each.student, test) for each in outcomes])
    return Subgroup(name, len(test), before, before + gain.mean, gain)
