"""Judge a way of fitting on people it was not fitted to."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from capc.data.records import Records
from capc.learn.bayes.fitting import base_log_odds, log_loss, targets_of
from capc.learn.bayes.predictor import Predictor

FOLDS = 5
NO_FOLD = -1
MIN_JUDGES = 30  # with fewer people, not even the standard error can be trusted
TEMPERATURES = np.geomspace(0.5, 4, 10)

Fit = Callable[[np.ndarray, np.ndarray, int], Predictor]
"""Called with the features, the labels and the number of the fold that they leave out."""


class Folds:
    """A split of some records' people. With `held_out` below FOLDS, only that many folds are judged."""

    def __init__(self, records: Records, *, seed: int, held_out: int = FOLDS) -> None:
        people, person = np.unique(records.person, return_inverse=True)
        self.records, self.y = records, targets_of(records)
        self.fold = np.random.default_rng(seed).permutation(len(people))[person] % FOLDS
        self.count = min(held_out, len(people))
        self.judged = self.fold < self.count
        self._person = np.unique(person[self.judged], return_inverse=True)[1]

    def losses(self, scores: np.ndarray) -> np.ndarray:
        """Each judged person's log loss, as a stand-in for macro AUC that is far less noisy.

        Like AUC it ignores the scores' overall size, and rare labels are weighted up.
        """
        offset = base_log_odds(self.y)
        y, weight = self.y[self.judged], np.cosh(offset / 2)
        by_row = min((log_loss(t * scores + offset, y)[0] @ weight for t in TEMPERATURES), key=np.sum)
        return np.bincount(self._person, by_row)


class Candidate:
    """One way of fitting, with the models that it gives. Each is fitted when first needed."""

    def __init__(self, folds: Folds, fit: Fit) -> None:
        self.folds, self._fit = folds, fit
        self._fitted: dict[int, Predictor] = {}

    def without(self, fold: int) -> Predictor:
        if fold not in self._fitted:
            rows = self.folds.fold != fold
            self._fitted[fold] = self._fit(self.folds.records.x[rows], self.folds.y[rows], fold)
        return self._fitted[fold]

    def forget(self) -> None:
        """Free its models' memory. Its losses stay, and a model that is needed after all is fitted again."""
        self._fitted.clear()

    @property
    def final(self) -> Predictor:
        """The model fitted to all the records."""
        return self.without(NO_FOLD)

    @cached_property
    def held_out(self) -> np.ndarray:
        """Each judged record's scores, from the model that did not see it."""
        scores = np.zeros(self.folds.y.shape)
        for fold in range(self.folds.count):
            rows = self.folds.fold == fold
            scores[rows] = self.without(fold).scores(self.folds.records.x[rows])
        return scores[self.folds.judged]

    @cached_property
    def losses(self) -> np.ndarray:
        return self.folds.losses(self.held_out)

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


def blend(candidates: Sequence[Candidate], shares: Sequence[float] | None = None) -> Candidate:
    """The weighted sum of some candidates' scores; by default their mean."""
    weights = shares or [1 / len(candidates)] * len(candidates)
    return Candidate(
        candidates[0].folds,
        lambda x, y, fold: Predictor.blend([c.without(fold) for c in candidates], weights),
    )


def best(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.loss)[:count]


def advantage(losses: np.ndarray, others: np.ndarray, errors: float = 1.0) -> float:
    """By how much some people's `losses` are below the `others`, less some standard errors."""
    gain = others - losses
    return float(gain.mean() - errors * gain.std(ddof=1) / np.sqrt(len(gain))) if len(gain) > 1 else 0.0


def unless_beaten(default: Candidate, rivals: Sequence[Candidate]) -> Candidate:
    """Keep `default` unless a rival wins by a standard error: small queriers' losses are mostly noise."""
    if len(default.losses) < MIN_JUDGES:
        return default
    return max([default, *rivals], key=lambda candidate: advantage(candidate.losses, default.losses))
