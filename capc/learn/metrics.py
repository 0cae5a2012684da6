"""How good a model is on labelled records, and how sure a gain in AUC is."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from scipy.stats import rankdata, t
from sklearn.metrics import average_precision_score, roc_auc_score

from capc.data.records import Records
from capc.errors import InputError
from capc.learn.bayes.fitting import has_both_classes, targets_of
from capc.learn.settings import as_cases
from capc.models.ensemble import Ensemble


@runtime_checkable
class Scorer(Protocol):
    def scores(self, x: np.ndarray) -> np.ndarray: ...


Model = Scorer | Ensemble | np.ndarray | Callable[..., Any]
"""The last is a torch module from flat rows to logits, which cannot be named without importing torch."""

MIN_PEOPLE = 5
"""With fewer people who have a label, or fewer who lack it, its gain is too uncertain for an interval."""


@dataclass(frozen=True)
class Metrics:
    """Means over the labels that have both classes. `per_label` has each label's own, NaN where skipped.

    A class's `acc` is its recall: top-1 accuracy on its own rows. The other figures set it against the rest.
    """

    acc: float
    bac: float
    auc: float
    map: float
    per_label: tuple["Metrics", ...] = field(default=(), repr=False)

    def as_dict(self) -> dict[str, float]:
        return {"acc": self.acc, "bac": self.bac, "auc": self.auc, "map": self.map}


@dataclass(frozen=True)
class Gain:
    """A gain in macro AUC with its confidence interval. `per_label` has each label's, NaN where skipped."""

    mean: float
    low: float
    high: float
    per_label: tuple["Gain", ...] = field(default=(), repr=False)

    @property
    def too_few(self) -> bool:
        """Whether a gain was measured, but on too few people to give it an interval."""
        return math.isnan(self.low) and not math.isnan(self.mean)

    def as_dict(self) -> dict[str, float]:
        return {"mean": self.mean, "low": self.low, "high": self.high}


def evaluate(model: Model, records: Records, *, single_label: bool = False) -> Metrics:
    """Score a model. Unknown labels are left out, and so are NaN scores, which are abstentions.

    Args:
        model: A student, a torch module from flat rows to logits, an `Ensemble` of one, or its scores.
        records: The labelled records to score it on.
        single_label: The decision is the top class, and not `score > 0`. ACC is then how often it is right,
            and BAC the mean of the classes' recalls.
    """
    scores = np.where(np.isnan(targets_of(records)), np.nan, _scores(model, records, single_label))
    if single_label:
        scores = np.where(np.isnan(scores).any(axis=1, keepdims=True), np.nan, scores)
    yes = scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1]) if single_label else scores > 0
    per_label = tuple(map(_label_metrics, scores.T, yes.T, records.y.T))
    judged = [list(label.as_dict().values()) for label in per_label if not math.isnan(label.auc)]
    if not judged:
        raise _no_label_to_judge()
    acc, bac, auc, mean_ap = np.mean(judged, axis=0).tolist()
    if single_label:
        scored = ~np.isnan(scores[:, 0])
        y, hits = records.y[scored], (yes & records.y)[scored]
        present = y.any(axis=0)
        per_label = tuple(
            each if math.isnan(each.acc) else replace(each, acc=float(hit[own].mean()))
            for each, hit, own in zip(per_label, hits.T, y.T, strict=True)
        )
        acc, bac = (
            float(hits.sum() / len(y)),
            float((hits.sum(axis=0)[present] / y.sum(axis=0)[present]).mean()),
        )
    return Metrics(acc, bac, auc, mean_ap, per_label)


def evaluate_apart(
    deciding: np.ndarray, ranking: np.ndarray, records: Records, *, single_label: bool
) -> Metrics:
    """Decisions are judged by one array of scores, and orderings by another."""
    decided, ranked = (evaluate(each, records, single_label=single_label) for each in (deciding, ranking))
    pairs = zip(decided.per_label, ranked.per_label, strict=True)
    per_label = tuple(replace(own, auc=other.auc, map=other.map) for own, other in pairs)
    return replace(decided, auc=ranked.auc, map=ranked.map, per_label=per_label)


def gain_interval(
    before: Model, after: Model, records: Records, *, confidence: float = 0.95, single_label: bool = False
) -> Gain:
    """The gain in AUC from `before` to `after`, with a paired interval over the records' people.

    This is DeLong's method with each person's rows as one cluster. It covers the luck of the test
    people, and not that of training or of the noise. A label with fewer than `MIN_PEOPLE` on one side
    gets no interval, and widens that of the mean.

    Args:
        before: The old model, of any kind that `evaluate` takes.
        after: The new one.
        records: The labelled records to compare them on.
        confidence: The interval's coverage.
        single_label: Whether a plain torch module's logits are those of classes. A student knows its own.
    """
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, got {confidence!r}")
    old, new = _scores(before, records, single_label), _scores(after, records, single_label)
    if np.isnan(old).any() or np.isnan(new).any():
        raise InputError(
            "a paired interval needs both scores of every row and label; drop the rows that hold NaN"
        )
    # A row with no known label is no evidence, and its person no degree of freedom.
    rows = np.flatnonzero(records.known_cells.any(axis=1))
    old, new, records = old[rows], new[rows], records[rows]
    targets = targets_of(records)
    judged = has_both_classes(targets)
    if not judged.any():
        raise _no_label_to_judge()

    people, person = np.unique(records.person, return_inverse=True)
    found = {}
    for label in np.flatnonzero(judged).tolist():
        known = ~np.isnan(targets[:, label])
        y = records.y[known, label]
        found[label] = _Estimate.of(old[known, label], new[known, label], y, person[known], len(people))
    nothing = Gain(math.nan, math.nan, math.nan)
    per_label = (_mean_gain([found[at]], confidence) if at in found else nothing for at in range(len(judged)))
    return replace(_mean_gain(list(found.values()), confidence), per_label=tuple(per_label))


def people_on_each_side(records: Records) -> np.ndarray:
    """(labels, 2): how many people are known to have each label, and how many to lack it."""
    y = targets_of(records)
    return np.array([[len(np.unique(records.person[label == side])) for side in (1, 0)] for label in y.T])


@dataclass(frozen=True, eq=False)
class _Estimate:
    """One label's gain in AUC, and what its uncertainty is made of."""

    gain: float
    influence: np.ndarray
    """Each person's share of the error."""
    unseen: float
    """Variance that is added for the kinds of people whom a small sample has missed."""
    sides: list[tuple[float, float]]
    """For the positives and the negatives: their part of the variance, and its degrees of freedom."""
    scarce: np.ndarray
    """The people on the smaller side."""

    @classmethod
    def of(cls, old: np.ndarray, new: np.ndarray, y: np.ndarray, person: np.ndarray, people: int) -> Self:
        change = _placements(new, y) - _placements(old, y)
        gain = float(change[y].mean())
        # A few people can agree by chance, so each side gets one more, who moves as far as a typical row.
        typical = float(np.mean(np.square((rankdata(new) - rankdata(old)) / len(y))))
        influence, unseen, sides = np.zeros(people), 0.0, []
        for side in (y, ~y):
            weights = np.bincount(person[side], minlength=people) / side.sum()
            effective = 1 / float(weights @ weights)
            # Too few people show no spread about their own mean, so theirs is taken about no gain.
            enough = np.count_nonzero(weights) >= MIN_PEOPLE
            deviation = (
                (change[side] - gain) * math.sqrt(effective / (effective - 1)) if enough else change[side]
            )
            own, extra = np.bincount(person[side], deviation, people) / side.sum(), typical / effective**2
            influence, unseen = influence + own, unseen + extra
            sides.append((float(own @ own) + extra, max(1.0, effective - 1)))
        return cls(
            gain, influence, unseen, sides, min((np.unique(person[side]) for side in (y, ~y)), key=len)
        )


def _mean_gain(labels: Sequence[_Estimate], confidence: float) -> Gain:
    mean = float(np.mean([label.gain for label in labels]))
    if len(np.unique(np.concatenate([label.scarce for label in labels]))) < MIN_PEOPLE:
        return Gain(mean, math.nan, math.nan)
    influence = np.sum([label.influence for label in labels], axis=0)
    error = math.sqrt(influence @ influence + sum(label.unseen for label in labels)) / len(labels)
    if not error:
        return Gain(mean, mean, mean)
    # Welch and Satterthwaite: the sides that hold most of the variance set the degrees of freedom.
    variances, freedoms = np.array([side for label in labels for side in label.sides]).T
    freedom = 1 / (np.square(variances / variances.sum()) / freedoms).sum()
    reach = float(t.ppf((1 + confidence) / 2, freedom)) * error
    return Gain(mean, max(-1.0, mean - reach), min(1.0, mean + reach))


def is_module(model: object) -> bool:
    """Whoever holds a torch module has imported torch, so this need not."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def as_scorer(model: Any, features: int, single_label: bool) -> Any:
    """A plain torch module gets `scores`, on a copy. Any other model comes back as it is."""
    if isinstance(model, Scorer) or not is_module(model):
        return model
    from capc.learn.networks.network import Network

    return Network.around(model, features, single_label=single_label)


def _scores(model: Model, records: Records, single_label: bool) -> np.ndarray:
    model = as_scorer(model, records.x.shape[1], single_label)
    if isinstance(model, Ensemble):
        if len(model) != 1:
            raise InputError(
                f"can score one model, not an ensemble of {len(model)}; pass ensemble[i : i + 1]"
            )
        scores = model.logits(as_cases("the records", records.x, model.architecture.sizes[0]))[0]
    elif isinstance(model, Scorer):
        scores = model.scores(records.x)
    else:
        try:
            scores = np.asarray(model, np.float64)
        except (TypeError, ValueError):
            raise InputError(
                f"cannot score a {type(model).__name__}; pass a student, a torch module, an Ensemble "
                "or an array of scores"
            ) from None
    if scores.shape != records.y.shape:
        raise InputError(
            f"got scores of the shape {scores.shape} for records of the shape {records.y.shape}; "
            "give one score for each record and label"
        )
    return np.clip(scores, -np.finfo(np.float32).max, np.finfo(np.float32).max)


def _label_metrics(scores: np.ndarray, yes: np.ndarray, y: np.ndarray) -> Metrics:
    scored = ~np.isnan(scores)
    scores, y = scores[scored], y[scored]
    if y.all() or not y.any():
        return Metrics(math.nan, math.nan, math.nan, math.nan)
    right = yes[scored] == y
    return Metrics(
        acc=float(right.mean()),
        bac=float(right[y].mean() + right[~y].mean()) / 2,
        auc=float(roc_auc_score(y, scores)),
        map=float(average_precision_score(y, scores)),
    )


def _placements(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, the share of the other class that it is rightly ordered against. Ties count half."""
    others_below = rankdata(scores)
    for members in (y, ~y):
        others_below[members] -= rankdata(scores[members])
    return np.where(y, others_below / (~y).sum(), 1 - others_below / y.sum())


def _no_label_to_judge() -> InputError:
    return InputError("no label has both positive and negative test records; use more test records")
