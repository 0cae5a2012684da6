"""The querier's model: its best alone, and retrained on the teachers' noisy labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from capc.data.memory import check_room
from capc.data.records import Records
from capc.errors import InputError
from capc.learn.bayes.axes import Axes
from capc.learn.bayes.evidence import DAMPINGS, weigh
from capc.learn.bayes.fitting import Prior, base_log_odds, fit_linear
from capc.learn.bayes.predictor import Predictor
from capc.learn.bayes.tuning import Tuned, tune_hidden_layer, tune_linear
from capc.learn.bayes.validation import NO_FOLD, Candidate, Folds, blend, unless_beaten
from capc.learn.bayes.votes import Votes, read_rounds
from capc.learn.settings import (
    ROWS_PER_TEACHER,
    as_cases,
    check_choice,
    check_count,
    check_model,
    check_positive,
    size_problem,
)
from capc.mechanisms import Answer
from capc.models.ensemble import Ensemble

WEAK_VOTES = 0.15  # of the scores' variance explained
MAX_NEW = 0.85  # even strong votes measure the weights with some bias, which the old model offsets

_BYTES_PER_WEIGHT = 500  # the models of each fold and setting, and the optimiser's past steps

NO_ANSWERS = "The teachers answered no query."
NO_VARIETY = "The querier's cases do not vary, so it cannot tell what the answers measure."
TOO_NOISY = "The answers are too noisy to teach anything: this budget needs more teachers, or fewer labels."
TOO_FEW = "The answers are too few to teach anything: ask more queries than there are features."
ALL_NO = "Nearly every answer is no. If ballots are clipped or capped, raise `tau`."
NO_HELP = "Cross-validation on the querier's own records found no help in the answers."


@dataclass(frozen=True, eq=False, repr=False)
class OwnKnowledge:
    """What the querier has before it asks anything. Every retraining starts from here."""

    alone: Candidate
    cases: np.ndarray
    axes: Axes
    linear: Tuned


@dataclass(frozen=True, eq=False)
class Student:
    """The querier's model. Where retraining found no help and changed nothing, `reason` says why."""

    kind: str
    predictor: Predictor = field(repr=False)
    own: OwnKnowledge = field(repr=False)
    single_label: bool = False
    reason: str = ""
    taught: np.ndarray | None = field(default=None, repr=False)
    """The labels on which the teachers' answers went into this model."""
    fitted: Candidate | None = field(default=None, repr=False)
    """The way of fitting that gave `predictor`, if it is not the one alone."""
    explained: float = field(default=0.0, repr=False)
    """The share of the scores' variance that it has from others."""

    @property
    def candidate(self) -> Candidate:
        return self.fitted or self.own.alone

    @property
    def kept_old(self) -> bool:
        return bool(self.reason)

    @property
    def untaught(self) -> list[int]:
        """The labels that neither the querier's records nor the teachers told it anything about."""
        unseen = np.isnan(self.own.alone.folds.y).all(axis=0)
        return [
            int(label) for label in np.flatnonzero(unseen if self.taught is None else unseen & ~self.taught)
        ]

    def scores(self, x: np.ndarray) -> np.ndarray:
        """One score for each case and label. The balanced decision is `score > 0`, or the top class."""
        return self.predictor.scores(x)

    @property
    def model(self) -> Ensemble:
        """The weights alone, with none of the querier's records."""
        return self.predictor.model


def check_size(inputs: int, labels: int) -> None:
    """Refuse a student that is too large, before any work on it."""
    if problem := size_problem(inputs, labels):
        raise InputError(problem)
    check_room(
        _BYTES_PER_WEIGHT * inputs * labels,
        f"Training a model of {inputs:,} inputs and {labels:,} labels",
        "Keep fewer columns or labels, or train where there is more memory.",
    )


def train_alone(
    records: Records,
    *,
    pool: np.ndarray | None = None,
    model: str = "linear",
    single_label: bool = False,
    seed: int = 0,
) -> Student:
    """The best model that the querier can train by itself, tuned by cross-validation over its people.

    Args:
        records: The querier's labelled records.
        pool: Its unlabelled cases, which show how the features vary together.
        model: "linear" or "mlp".
        single_label: Whether the labels are classes, of which a row has one.
        seed: Fixes the folds, and an MLP's first weights.
    """
    check_model(model)
    check_count("seed", seed, least=0)
    if not records.known_cells.any():
        raise InputError("the querier has no labelled records to train on; give it at least one")
    cases = as_cases("the querier's records", records.x)
    check_size(cases.shape[1], records.y.shape[1])
    if pool is not None:
        cases = np.vstack([cases, as_cases("the pool", pool, cases.shape[1])])
    linear = tune_linear(Folds(records, seed=seed), cases)
    alone = tune_hidden_layer(linear.model, seed=seed) if model == "mlp" else linear.model
    return Student(model, alone.final, OwnKnowledge(alone, cases, Axes.of(cases), linear), single_label)


def train_on_all(records: Records, *, model: str, seed: int) -> Predictor:
    """For many records: it is tuned on one held-out fifth of their people, and not on every fold."""
    check_model(model)
    check_count("seed", seed, least=0)
    check_size(records.x.shape[1], records.y.shape[1])
    pooled = tune_linear(Folds(records, seed=seed, held_out=1), records.x, breadth=1).model
    return (tune_hidden_layer(pooled, seed=seed) if model == "mlp" else pooled).final


def taught_by(
    student: Student,
    queries: ArrayLike,
    answers: Sequence[Answer],
    *,
    on_guesses: bool,
    shard_size: float | None,
    teacher_model: str | None,
    seed: int,
) -> Student:
    """`capc.retrain`, or with `on_guesses` `capc.control`, for capc's own student."""
    features, labels = student.predictor.weights.shape
    x = as_cases("the queries", queries, features)
    teacher_model = teacher_model or student.kind
    check_choice("teacher_model", teacher_model, ROWS_PER_TEACHER)
    if shard_size is None:
        shard_size = ROWS_PER_TEACHER[teacher_model]
    check_positive("shard_size", shard_size)
    votes = read_rounds(x, answers, labels=labels, shard_size=shard_size, teacher_model=teacher_model)
    if on_guesses:
        axes, alone = student.own.axes, student.own.alone.final
        votes = replace(
            votes, labels=axes.directions(votes.x) @ axes.whitened(alone.weights) > 0, counts=None
        )
    return _learn(student, votes, seed)


def _learn(student: Student, votes: Votes, seed: int) -> Student:
    check_count("seed", seed, least=0)
    own, old = student.own, student.own.alone

    def unchanged(reason: str) -> Student:
        return replace(student, predictor=old.final, reason=reason, taught=None, fitted=None, explained=0.0)

    if not votes.answered.any():
        return unchanged(NO_ANSWERS)
    if not own.axes.variances.size:
        return unchanged(NO_VARIETY)
    evidence = weigh(votes, own.axes, base_log_odds(old.folds.y), own.linear.label_prior(NO_FOLD))
    along = own.axes.along(old.folds.records.x)

    @cache
    def priors(fold: int) -> list[Prior]:
        return evidence.priors(own.linear.relevance(old.without(fold).weights), own.linear.label_prior(fold))

    def informed(damping: int) -> Candidate:
        def fit(_: np.ndarray, y: np.ndarray, fold: int) -> Predictor:
            fitted = fit_linear(along[old.folds.fold != fold], y, priors(fold)[damping])
            return Predictor.linear(own.axes.vectors @ fitted.weights, fitted.bias)

        return Candidate(old.folds, fit)

    explained = evidence.explained(priors(NO_FOLD)[0])
    # Votes with no linear trend may still teach a hidden layer.
    if explained < WEAK_VOTES and student.kind == "linear":
        return unchanged(_why_weak(votes, own.axes))

    default, *rivals = map(informed, range(len(DAMPINGS)))
    new = unless_beaten(default, rivals)
    if student.kind == "mlp":
        new = tune_hidden_layer(new, seed=seed, released=evidence.released)

    # The old model is shrunk harder, so it is brought to the same size before the two are mixed.
    new_size, old_size = (c.final.scores(own.cases).std(axis=0).mean() + 1e-12 for c in (new, old))
    # Cross-validation on few records sees only large differences, so the votes' strength sets the mix.
    share = min(explained, MAX_NEW)
    shares = [share, share / 2, *([1.0] if student.kind == "mlp" else [])]
    mixes = [blend([new, old], [each, (1 - each) * new_size / old_size]) for each in shares]
    favourite = mixes[0] if explained >= WEAK_VOTES and votes.faithful else old
    chosen = unless_beaten(favourite, [*mixes, old])
    if chosen is old:
        return unchanged(_why_weak(votes, own.axes) if explained < WEAK_VOTES else NO_HELP)
    return replace(
        student, predictor=chosen.final, reason="", taught=evidence.asked, fitted=chosen, explained=explained
    )


def _why_weak(votes: Votes, axes: Axes) -> str:
    if votes.answered.any(axis=1).sum() <= len(axes.variances):
        return TOO_FEW
    # Balanced teachers say yes half the time, and so does pure noise.
    return ALL_NO if votes.labels[votes.answered].mean() < 0.02 else TOO_NOISY
