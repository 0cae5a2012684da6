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
from capc.learn.learner import BayesLearner, held_out
from capc.learn.metrics import (
    MIN_PEOPLE,
    Gain,
    Metrics,
    evaluate,
    evaluate_apart,
    gain_interval,
    people_on_each_side,
)
from capc.learn.settings import check_count
from capc.learn.stacking import Baseline, Stack
from capc.mechanisms import Answer
from capc.progress import Progress, silent

MIN_IN_CLASS = MIN_PEOPLE
"""People. A label with fewer on either side has too few to tell, and is not judged."""

Verdict = Literal["better", "worse", "cannot tell"]


@dataclass(frozen=True)
class Versus:
    """A model against the site's existing one, on the rows and labels that both score."""

    existing: Metrics
    """Only its AUC and mAP mean anything, since capc does not know that model's threshold."""
    model: Metrics
    gain: Gain
    turned: tuple[int, ...]
    """The labels for which the existing score falls with the risk, and so was turned round."""

    @property
    def verdict(self) -> Verdict:
        return "better" if self.gain.low > 0 else "worse" if self.gain.high < 0 else "cannot tell"


def versus(baseline: Baseline, scores: np.ndarray, records: Records) -> Versus:
    known = records.known_cells & ~np.isnan(baseline.values)
    both = _judged(
        replace(records, y=records.y & known, known=known), False, " among those with an existing score"
    )
    # Ranks, since another tool's scores may be beyond a float32.
    theirs = rankdata(np.nan_to_num(baseline.values), axis=0)
    turned = np.flatnonzero([each.auc < 0.5 for each in evaluate(theirs, both).per_label])
    theirs[:, turned] *= -1
    gain = gain_interval(theirs, scores, both)
    return Versus(evaluate(theirs, both), evaluate(scores, both), gain, tuple(turned.tolist()))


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
    against: Versus | None = None
    """Of `after`, where the site has a model already."""
    built_on: Versus | None = None
    """Of `after` combined with that model."""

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
        test: Other people to score, by models of all the records. There are then no folds.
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
        test: Records | None = None,
    ) -> None:
        check_count("folds", folds, least=2)
        check_count("seed", seed, least=0)
        self._training, self._apart = records, test is not None
        records, folds = (records, folds) if test is None else (test, 1)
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
        baseline: Baseline | None = None,
        test_baseline: Baseline | None = None,
    ) -> Comparison:
        """Every fold learns from the same released labels, so this spends no privacy.

        Args:
            queries, answer, shard_size, teacher_model: As for `retrain`.
            progress: Called with the phase, the folds done and their total.
            shared: A model for each fold to adopt as well. With it, `answer` may be an empty list.
            baseline: An existing model's scores of the records. With it too, `answer` may be empty.
            test_baseline: Those of the test people.
        """
        options: dict[str, Any] = {"shard_size": shard_size, "teacher_model": teacher_model}
        existing = test_baseline if self._apart else baseline
        scores, ranks = np.zeros((2, 3 + bool(baseline and existing), *self._records.y.shape))
        reasons = []
        for fold in range(self._folds):
            progress("cross-validation", fold, self._folds)
            alone, left_out = self._alone(fold), self._fold == fold
            taught = guessing = alone
            if isinstance(answer, Answer) or answer or not (shared or existing or self._apart):
                taught = self._learner.retrain(alone, queries, answer, **options)
                guessing = self._learner.retrain(alone, queries, answer, on_guesses=True, **options)
            after = taught if shared is None else self._learner.adopt(taught, shared)
            found = [each.scores(self._records.x) for each in (alone, after, guessing)]
            if baseline and existing:
                own, unseen = held_out(after)
                stack = Stack.fit(unseen, baseline[self._trains(fold)], own)
                found.append(stack.scores(found[1], existing) if stack else found[1])
            everyone = np.array(found)
            # Each fold's model has a scale of its own. Pooled raw, that would pass for a gain or a loss.
            scores[:, left_out] = everyone[:, left_out]
            ranks[:, left_out] = rankdata(everyone, axis=1)[:, left_out]
            reasons += [after.reason] if after.kept_old else []
        progress("cross-validation", self._folds, self._folds)
        old, new, guessed, *built = ranks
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
            against=versus(existing, new, self._records) if existing else None,
            built_on=versus(existing, built[0], self._records) if existing and built else None,
        )

    def _trains(self, fold: int) -> np.ndarray:
        return np.ones(len(self._training), bool) if self._apart else self._fold != fold

    def _alone(self, fold: int) -> Student:
        if fold not in self._students:
            others = self._training[self._trains(fold)]
            self._students[fold] = self._learner.alone(others, self._pool)
        return self._students[fold]

    def _metrics(self, scores: np.ndarray, ranks: np.ndarray) -> Metrics:
        return evaluate_apart(scores, ranks, self._judged, single_label=self._single_label)


def _judged(records: Records, single_label: bool, among: str = "") -> Records:
    """The records, with all that cannot be judged marked as unknown."""
    y = targets_of(records)
    enough = people_on_each_side(records).min(axis=1) >= MIN_IN_CLASS
    if enough.sum() < (2 if single_label else 1):
        raise InputError(
            f"no label has {MIN_IN_CLASS} people with it and {MIN_IN_CLASS} without{among}, so nothing can "
            "be judged; add records"
        )
    # Classes are judged together, so a rare one is left out by its rows.
    keep = records.y[:, enough].any(axis=1, keepdims=True) if single_label else enough
    known = ~np.isnan(y) & keep
    return replace(records, y=records.y & known, known=known)
