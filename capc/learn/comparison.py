"""Did the answers help? For a querier with too few people to set a test set aside."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy.stats import rankdata

from capc.data.records import Records
from capc.errors import InputError
from capc.learn.bayes.fitting import targets_of
from capc.learn.bayes.student import Student
from capc.learn.bayes.validation import MIN_JUDGES
from capc.learn.gradients.shared_model import SharedModel
from capc.learn.learner import BayesLearner
from capc.learn.metrics import MIN_PEOPLE, Gain, Metrics, evaluate, gain_interval, people_on_each_side
from capc.learn.settings import check_count
from capc.mechanisms import Answer
from capc.progress import Progress, silent

MIN_IN_CLASS = MIN_PEOPLE
"""People. A label with fewer on either side has too few to tell, and is not judged."""

Verdict = Literal["better", "worse", "cannot tell"]


@dataclass(frozen=True)
class Comparison:
    before: Metrics
    after: Metrics
    control: Metrics
    gain: Gain
    """In AUC, from before to after."""
    over_control: Gain
    people: int
    folds: int
    reasons: tuple[str, ...]
    """One for each fold in which retraining kept the old model."""
    shared: Metrics | None = None
    """Of the shared model by itself, where one was adopted."""

    @property
    def verdict(self) -> Verdict:
        # What the control gains too is owed to the method, and not to the teachers.
        if self.gain.low > 0 and self.over_control.mean > 0:
            return "better"
        return "worse" if self.gain.high < 0 else "cannot tell"


class CrossValidation:
    """Scores each person with models that were tuned and trained without any of that person's records.

    Args:
        records, pool, model, single_label, seed: As for `train_alone`.
        folds: Into how many parts the people are split.
    """

    def __init__(
        self,
        records: Records,
        *,
        pool: np.ndarray | None = None,
        model: str = "linear",
        single_label: bool = False,
        folds: int = 5,
        seed: int = 0,
    ) -> None:
        check_count("folds", folds, least=2)
        check_count("seed", seed, least=0)
        people, person = np.unique(records.person, return_inverse=True)
        if len(people) < (least := max(MIN_JUDGES, folds)):
            raise InputError(f"a comparison needs {least} people or more, and has {len(people)}; add records")
        self._records, self._judged = records, _judged(records, single_label)
        self._people, self._folds, self._single_label = len(people), folds, single_label
        # Its own stream, so that these folds are unrelated to those that tune a student.
        self._fold = np.random.default_rng([seed, 1]).permutation(len(people))[person] % folds
        self._learner, self._pool = BayesLearner(model, single_label, seed), pool
        self._students: dict[int, Student] = {}

    def compare(
        self,
        queries: np.ndarray,
        answer: Answer | Sequence[Answer],
        *,
        shard_size: float | None = None,
        teacher_model: str | None = None,
        progress: Progress = silent,
        shared: SharedModel | None = None,
    ) -> Comparison:
        """Every fold learns from the same released labels, so this spends no privacy.

        Args:
            queries, answer, shard_size, teacher_model: As for `retrain`.
            progress: Called with the phase, the folds done and their total.
            shared: A model for each fold to adopt as well. With it, `answer` may be an empty list.
        """
        options: dict[str, Any] = {"shard_size": shard_size, "teacher_model": teacher_model}
        scores, ranks = np.zeros((2, 3, *self._records.y.shape))
        reasons = []
        for fold in range(self._folds):
            progress("cross-validation", fold, self._folds)
            alone, held_out = self._alone(fold), self._fold == fold
            taught = guessing = alone
            if shared is None or isinstance(answer, Answer) or answer:
                taught = self._learner.retrain(alone, queries, answer, **options)
                guessing = self._learner.retrain(alone, queries, answer, on_guesses=True, **options)
            after = taught if shared is None else self._learner.adopt(taught, shared)
            everyone = np.array([each.scores(self._records.x) for each in (alone, after, guessing)])
            # Each fold's model has a scale of its own. Pooled raw, that would pass for a gain or a loss.
            scores[:, held_out], ranks[:, held_out] = (
                everyone[:, held_out],
                rankdata(everyone, axis=1)[:, held_out],
            )
            reasons += [after.reason] if after.kept_old else []
        progress("cross-validation", self._folds, self._folds)
        old, new, guessed = ranks
        return Comparison(
            before=self._metrics(scores[0], old),
            after=self._metrics(scores[1], new),
            control=self._metrics(scores[2], guessed),
            gain=gain_interval(old, new, self._judged),
            over_control=gain_interval(guessed, new, self._judged),
            people=self._people,
            folds=self._folds,
            reasons=tuple(reasons),
            shared=None if shared is None else self._metrics(*[shared.scores(self._records.x)] * 2),
        )

    def _alone(self, fold: int) -> Student:
        if fold not in self._students:
            others = self._records[self._fold != fold]
            self._students[fold] = self._learner.alone(others, self._pool)
        return self._students[fold]

    def _metrics(self, scores: np.ndarray, ranks: np.ndarray) -> Metrics:
        """Decisions are judged by the scores, and orderings by the ranks."""
        decided, ranked = (
            evaluate(each, self._judged, single_label=self._single_label) for each in (scores, ranks)
        )
        pairs = zip(decided.per_label, ranked.per_label, strict=True)
        per_label = tuple(replace(own, auc=other.auc, map=other.map) for own, other in pairs)
        return replace(decided, auc=ranked.auc, map=ranked.map, per_label=per_label)


def _judged(records: Records, single_label: bool) -> Records:
    """The records, with all that cannot be judged marked as unknown."""
    y = targets_of(records)
    enough = people_on_each_side(records).min(axis=1) >= MIN_IN_CLASS
    if enough.sum() < (2 if single_label else 1):
        raise InputError(
            f"no label has {MIN_IN_CLASS} people with it and {MIN_IN_CLASS} without, so nothing can be "
            "judged; add records"
        )
    # Classes are judged together, so a rare one is left out by its rows.
    keep = records.y[:, enough].any(axis=1, keepdims=True) if single_label else enough
    known = ~np.isnan(y) & keep
    return replace(records, y=records.y & known, known=known)
