"""The querier's model: its best alone, and retrained on the teachers' noisy labels."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from capc.data.records import Records
from capc.errors import InputError
from capc.learn.axes import Axes, covariance_of
from capc.learn.evidence import DAMPINGS, Votes, weigh
from capc.learn.fitting import Prior, base_log_odds, fit_linear, relevance_of
from capc.learn.predictor import Predictor
from capc.learn.queries import Queries
from capc.learn.settings import ROWS_PER_TEACHER, as_cases, check_count, check_model, check_positive
from capc.learn.tuning import tune_hidden_layer, tune_linear
from capc.learn.validation import NO_FOLD, Candidate, Folds, blend, unless_beaten
from capc.mechanisms import Answer
from capc.models.ensemble import Ensemble

FEATURE_TRUST = 0.6  # how far the querier's own model is believed about which features matter
WEAK_VOTES, STRONG_VOTES = 0.15, 0.5  # shares of the scores' variance that the votes explain


@dataclass(frozen=True, eq=False, repr=False)
class OwnKnowledge:
    """What the querier has before it asks anything. Every retraining starts from here."""

    alone: Candidate
    cases: np.ndarray
    axes: Axes
    label_prior: np.ndarray


@dataclass(frozen=True, eq=False)
class Student:
    """The querier's model. `kept_old` says that retraining found no help, and changed nothing."""

    kind: str
    predictor: Predictor = field(repr=False)
    own: OwnKnowledge = field(repr=False)
    kept_old: bool = False

    def scores(self, x: np.ndarray) -> np.ndarray:
        """One score for each case and label. `score > 0` is the balanced decision."""
        return self.predictor.scores(x)

    @property
    def model(self) -> Ensemble:
        """The weights alone, with none of the querier's records."""
        return self.predictor.model


def train_alone(
    records: Records, *, pool: np.ndarray | None = None, model: str = "linear", seed: int = 0
) -> Student:
    """The best model that the querier can train by itself, tuned by cross-validation over its people."""
    check_model(model)
    check_count("seed", seed, least=0)
    if not len(records):
        raise InputError("the querier has no labelled records to train on; give it at least one")
    cases = as_cases("the querier's records", records.x)
    if pool is not None:
        cases = np.vstack([cases, as_cases("the pool", pool, cases.shape[1])])
    alone, label_prior = tune_linear(Folds(records, seed=seed), covariance_of(cases))
    if model == "mlp":
        alone = tune_hidden_layer(alone, seed=seed)
    return Student(model, alone.final, OwnKnowledge(alone, cases, Axes.of(cases), label_prior))


def retrain(
    student: Student,
    queries: Queries | np.ndarray,
    answer: Answer,
    *,
    shard_size: float | None = None,
    seed: int = 0,
) -> Student:
    """Learn from the querier's own records and the answered cells of `answer`.

    `shard_size` is the teachers' declared rows each, if not the default for the student's kind. To learn
    from several rounds, pass them joined: a student keeps no earlier answer.
    """
    return _learn(student, _votes(student, queries, answer, shard_size), seed)


def control(
    student: Student,
    queries: Queries | np.ndarray,
    answer: Answer,
    *,
    shard_size: float | None = None,
    seed: int = 0,
) -> Student:
    """Retrain on the querier's own guesses at the released labels. Any gain here owes nothing to teachers."""
    votes = _votes(student, queries, answer, shard_size)
    axes, alone = student.own.axes, student.own.alone.final
    guesses = axes.directions(votes.x) @ axes.whitened(alone.weights) > 0
    return _learn(student, replace(votes, labels=guesses), seed)


def _votes(
    student: Student, queries: Queries | np.ndarray, answer: Answer, shard_size: float | None
) -> Votes:
    features, labels = student.predictor.weights.shape
    x = as_cases("the queries", queries.x if isinstance(queries, Queries) else queries, features)
    if not np.shape(answer.labels) == np.shape(answer.answered) == (len(x), labels):
        raise InputError(
            f"the answer has the shape {np.shape(answer.labels)}, but there are {len(x)} queries and "
            f"{labels} labels; pass the queries that this answer is for"
        )
    if shard_size is None:
        shard_size = ROWS_PER_TEACHER[student.kind]
    check_positive("shard_size", shard_size)
    answered = np.asarray(answer.answered, bool)
    released = np.asarray(answer.labels, bool) & answered
    return Votes(x, released, answered, answer.teachers, float(answer.mechanism.count_noise), shard_size)


def _learn(student: Student, votes: Votes, seed: int) -> Student:
    check_count("seed", seed, least=0)
    own, old = student.own, student.own.alone
    unchanged = replace(student, predictor=old.final, kept_old=True)
    if not votes.answered.any() or not own.axes.variances.size:
        return unchanged
    evidence = weigh(votes, own.axes, base_log_odds(old.folds.records.y), own.label_prior)

    @cache
    def priors(fold: int) -> list[Prior]:
        return evidence.priors(relevance_of(old.without(fold).weights, FEATURE_TRUST))

    def informed(damping: int) -> Candidate:
        return Candidate(old.folds, lambda x, y, fold: fit_linear(x, y, priors(fold)[damping]))

    explained = evidence.explained(priors(NO_FOLD)[0])
    # Votes with no linear trend may still teach a hidden layer.
    if explained < WEAK_VOTES and student.kind == "linear":
        return unchanged

    default, *rivals = map(informed, range(len(DAMPINGS)))
    new = unless_beaten(default, rivals)
    if student.kind == "mlp":
        new = tune_hidden_layer(new, seed=seed, released=evidence.released)

    # The old model is shrunk harder, so it is brought to the same size before the two are mixed.
    new_size, old_size = (c.final.scores(own.cases).std(axis=0).mean() + 1e-12 for c in (new, old))
    halfway = blend([new, old], [0.5, 0.5 * new_size / old_size])
    # Cross-validation on few records sees only large differences, so the votes' strength sets the default.
    # It also flatters `new`, whose label prior saw every fold, so a linear student may only step back.
    choices = [new, halfway, old]
    favourite = 0 if explained >= STRONG_VOTES else 1 if explained >= WEAK_VOTES else 2
    chosen = unless_beaten(choices[favourite], choices if student.kind == "mlp" else choices[favourite:])
    return unchanged if chosen is old else replace(student, predictor=chosen.final, kept_old=False)
