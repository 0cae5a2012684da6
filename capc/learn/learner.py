"""How the querier's model is trained, in a simulation, a study and a deployment alike.

    learner = learner_for(schema, model="linear", student=None, seed=0)  # or a NetworkLearner of your own
    alone = learner.alone(records, pool)
    after = learner.retrain(alone, queries, answer, shard_size=16, teacher_model="linear")
    joined = learner.adopt(after, shared)  # or `alone`; with a model from gradients
    control = learner.retrain(alone, queries, answer, on_guesses=True)
    deployed = learner.taught(records, pool, queries.x, [answer])  # `after`, in one step
    ceiling = learner.pooled(Records.concatenate([*queriers_records, *sites]), pool)

Every kind of student has `scores(x)`, `single_label`, `model`, `untaught`, `kept_old` and `reason`.
Only a `NetworkLearner` imports torch, and only once it trains.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from scipy.special import log_softmax

from capc.data.records import Records
from capc.errors import InputError
from capc.learn.bayes import student as bayes
from capc.learn.bayes.student import Student
from capc.learn.bayes.validation import Folds
from capc.learn.calibration import Calibration
from capc.learn.gradients.adopting import adopted, check_fit
from capc.learn.gradients.mixing import NO_HELP, Mixture, mixed
from capc.learn.gradients.shared_model import SharedModel
from capc.learn.metrics import Scorer
from capc.learn.networks.released import decisions, with_released
from capc.learn.registry import NETWORKS, STUDENTS, TRAININGS
from capc.learn.saved import Use
from capc.learn.settings import as_cases, check_choice, check_count
from capc.learn.stacking import Baseline, Stack
from capc.mechanisms import Answer
from capc.models.ensemble import Ensemble
from capc.schema import Schema

if TYPE_CHECKING:
    from torch import nn

    from capc.learn.networks.network import Network
    from capc.learn.queries.choosing import Queries

_SEMI_SUPERVISED_STEPS = 600
_NETWORK_FOLDS = 3


class Learner(Protocol):
    def alone(self, records: Records, pool: np.ndarray) -> Student | NetworkStudent:
        """The querier's best model from its labelled `records` and its unlabelled `pool`."""

    def retrain(
        self,
        alone: Any,
        queries: Queries | np.ndarray,
        answer: Answer | Sequence[Answer],
        *,
        on_guesses: bool = False,
        shard_size: float | None = None,
        teacher_model: str | None = None,
    ) -> Student | NetworkStudent:
        """As `capc.retrain`, or with `on_guesses` as `capc.control`. `alone` is this learner's own."""

    def taught(
        self,
        records: Records,
        pool: np.ndarray,
        x: np.ndarray,
        answers: Sequence[Answer],
        **teachers: Any,
    ) -> Student | NetworkStudent:
        """`alone`, and then `retrain` if there are `answers`: for a caller that keeps no model alone."""

    def adopt(self, student: Any, shared: SharedModel) -> Any:
        """As `capc.adopt`. `student` is this learner's own, from any of the steps above."""

    def pooled(self, everyone: Records, pool: np.ndarray) -> Scorer:
        """The ceiling, with no privacy: one model on the queriers' records and then the sites'."""


def learner_for(
    schema: Schema, *, model: str = "linear", student: str | None = None, seed: int = 0
) -> Learner:
    """The learner that `simulate` and `capc retrain` use.

    Args:
        schema: What a record is.
        model: capc's own student, one of `registry.MODELS`.
        student: In its place, one of `registry.STUDENTS`: a small network that learns from the pool too.
        seed: Fixes the folds, or the first weights and the batches.
    """
    check_count("seed", seed, least=0)
    if student is None:
        return BayesLearner(model, schema.single_label, seed)
    check_choice("student", student, STUDENTS)
    build = resolve_name(NETWORKS["strided" if schema.image_shape else "dense"])
    train = partial(resolve_name(STUDENTS[student]), steps=_SEMI_SUPERVISED_STEPS)
    shape, labels = schema.image_shape or schema.input_shape, len(schema.labels)
    return NetworkLearner(build, train, shape, labels, schema.single_label, seed % 2**63, deployable=True)


def fine_tuning(
    module: nn.Module, queries: Queries | np.ndarray, answer: Answer | Sequence[Answer], seed: int
) -> NetworkStudent:
    """A plain module as a student with no records, whose every retraining starts from its present weights."""
    from capc.learn.networks.network import Network

    check_count("seed", seed, least=0)
    x, answers = as_cases("the queries", queries), _each(answer)
    network = Network.around(module, x.shape[1], single_label=any(each.labels.ndim == 1 for each in answers))
    labels = network.outputs
    for each in answers:
        if not (
            each.labels.max(initial=0) < labels if each.labels.ndim == 1 else each.labels.shape[1] == labels
        ):
            raise InputError(f"the model gives {labels} logit(s) a case, and needs one for each label")
    train = resolve_name(TRAININGS["supervised"])
    learner = NetworkLearner(
        lambda *_: module, train, x.shape[1:], labels, network.single_label, seed % 2**63
    )
    return learner.alone(Records(x[:0], np.zeros((0, labels), bool), np.zeros(0, np.uint64)), x[:0])


def held_out(student: Student | NetworkStudent | Mixture) -> tuple[Records, np.ndarray]:
    """The querier's own records, and each one's logits from a fit that did not see that person."""
    if isinstance(student, Student):
        return student.candidate.folds.records, student.candidate.held_out
    return student.records, student.held_out


def use_of(
    student: Student | NetworkStudent | Mixture, schema: Schema, baseline: Baseline | None = None
) -> Use:
    """The student's calibration, and with a `baseline` for its records, how it builds on that."""
    records, scores = held_out(student)
    if not records.known_cells.any():
        return Use()
    stack = Stack.fit(scores, baseline, records) if baseline else None
    if baseline and stack:
        scores = stack.scores(scores, baseline)
    return Use(stack=stack, calibration=Calibration.fit(scores, records, schema))


def _each(answer: Answer | Sequence[Answer]) -> Sequence[Answer]:
    return [answer] if isinstance(answer, Answer) else answer


@dataclass(frozen=True)
class BayesLearner:
    """capc's own students, which weigh the released labels by their known noise."""

    model: str = "linear"
    single_label: bool = False
    seed: int = 0

    def alone(self, records: Records, pool: np.ndarray | None) -> Student:
        return bayes.train_alone(
            records, pool=pool, model=self.model, single_label=self.single_label, seed=self.seed
        )

    def retrain(
        self,
        alone: Student,
        queries: Queries | np.ndarray,
        answer: Answer | Sequence[Answer],
        *,
        on_guesses: bool = False,
        shard_size: float | None = None,
        teacher_model: str | None = None,
    ) -> Student:
        return bayes.taught_by(
            alone,
            queries,
            _each(answer),
            on_guesses=on_guesses,
            shard_size=shard_size,
            teacher_model=teacher_model,
            seed=self.seed,
        )

    def taught(
        self, records: Records, pool: np.ndarray, x: np.ndarray, answers: Sequence[Answer], **teachers: Any
    ) -> Student:
        alone = self.alone(records, pool)
        return self.retrain(alone, x, answers, **teachers) if answers else alone

    def adopt(self, student: Student, shared: SharedModel) -> Student | Mixture:
        return adopted(student, shared, seed=self.seed)

    def pooled(self, everyone: Records, pool: np.ndarray) -> Scorer:
        return bayes.train_on_all(everyone, model=self.model, seed=self.seed)


@dataclass(frozen=True, eq=False)
class NetworkLearner:
    """A torch module. Every model starts from the same weights, so that only the labels make a difference."""

    build: Callable[[tuple[int, ...], int], nn.Module]
    """From `(input_shape, outputs)` to a new module, such as one of `registry.NETWORKS`."""
    train: Callable[..., Any]
    """Takes `(module, x, y)`, and `pool=` if it names that. It trains in place, or returns a module."""
    input_shape: tuple[int, ...]
    outputs: int
    single_label: bool = False
    seed: int = 0
    deployable: bool = False
    """The student needs labels, makes balanced decisions, and scores with the model that would be saved."""

    def fit(self, records: Records, pool: np.ndarray) -> Network:
        """A new network, trained on `records`: a student, or a study's teacher."""
        from capc.learn.networks.network import Network
        from capc.learn.networks.supervised import seeded

        with seeded(self.seed):
            module = self.build(self.input_shape, self.outputs)
            network = Network.of(module, self.input_shape, self.outputs, self.single_label, self.seed)
            # The seeds are those of stored results: a study's training has a stream of its own.
            with nullcontext() if self.deployable else seeded(self.seed + 1):
                return network.trained(self.train, records, pool)

    def alone(self, records: Records, pool: np.ndarray) -> NetworkStudent:
        return self._student(records, as_cases("the pool", pool, records.x.shape[1]), records)

    def retrain(
        self,
        alone: NetworkStudent,
        queries: Queries | np.ndarray,
        answer: Answer | Sequence[Answer],
        *,
        on_guesses: bool = False,
        shard_size: float | None = None,
        teacher_model: str | None = None,
    ) -> NetworkStudent:
        """A network takes the labels as they come, so it has no use for the last two arguments."""
        x = as_cases("the queries", queries, alone.records.x.shape[1])
        answers = _each(answer)
        if sum(len(each.labels) for each in answers) != len(x):
            raise InputError(f"the answers are not those of these {len(x)} queries; pass both of each round")
        guesses = decisions(alone.scores(x), single_label=self.single_label) if on_guesses else None
        return self._student(
            alone.records, alone.pool, with_released(alone.records, x, *answers, guesses=guesses)
        )

    def taught(
        self, records: Records, pool: np.ndarray, x: np.ndarray, answers: Sequence[Answer], **teachers: Any
    ) -> NetworkStudent:
        return self._student(records, pool, with_released(records, x, *answers))

    def adopt(self, student: NetworkStudent, shared: SharedModel) -> NetworkStudent | Mixture:
        own = student.records
        check_fit(shared, own.x.shape[1], self.outputs, self.single_label)
        folds, held_out = Folds(own, seed=self.seed), student.held_out
        cases, balanced = np.vstack([own.x, student.pool]), self.deployable and not self.single_label
        return mixed(student, shared, folds, held_out, cases, balanced=balanced) or replace(
            student, reason=NO_HELP
        )

    def pooled(self, everyone: Records, pool: np.ndarray) -> NetworkStudent:
        return self.alone(everyone, pool)

    def _student(self, own: Records, pool: np.ndarray, labelled: Records) -> NetworkStudent:
        usable = labelled.y & labelled.known_cells if self.single_label else labelled.known_cells
        if self.deployable and not usable.any():
            raise InputError("the querier has no labelled records to train on; give it at least one")
        network = self.fit(labelled, pool)
        if self.deployable and not self.single_label:
            network.balance(pool if len(pool) else labelled.x[usable.any(axis=1)])
        untaught = [] if self.single_label else np.flatnonzero(~usable.any(axis=0)).tolist()
        return NetworkStudent(self, network, own, pool, untaught, labelled)


@dataclass(frozen=True, eq=False, repr=False)
class NetworkStudent:
    learner: NetworkLearner
    network: Network
    records: Records
    """The querier's own, from which every retraining starts."""
    pool: np.ndarray
    untaught: list[int]
    """The labels of which it saw no example."""
    labelled: Records
    """`records`, and then any released labels."""
    reason: str = ""
    """Why it took nothing from a shared model. With votes it never falls back, as `Student` may."""

    @property
    def kept_old(self) -> bool:
        return bool(self.reason)

    @cached_property
    def model(self) -> Ensemble:
        """The weights alone, with none of the querier's records."""
        return self.network.exported()

    @cached_property
    def held_out(self) -> np.ndarray:
        """The logits of `records`. A network fits its own too well, so it is trained again on parts."""
        own, released = self.records, self.labelled[len(self.records) :]
        folds, logits = Folds(own, seed=self.learner.seed), np.zeros(own.y.shape)
        for rows in (folds.fold % _NETWORK_FOLDS == fold for fold in range(_NETWORK_FOLDS)):
            rest = Records.concatenate([own[~rows], released])
            if rows.any() and (rest.y if self.single_label else rest.known_cells).any():
                logits[rows] = self.learner._student(own, self.pool, rest).network.logits(own.x[rows])
        return logits

    @property
    def single_label(self) -> bool:
        return self.learner.single_label

    def scores(self, x: np.ndarray) -> np.ndarray:
        """One score for each case and label. The decision is `score > 0`, or the top class."""
        x = as_cases("the cases", x, self.records.x.shape[1])
        if not self.learner.deployable:
            return self.network.scores(x)
        logits = self.model.logits(x)[0]
        return log_softmax(logits, axis=1) if self.single_label else logits
