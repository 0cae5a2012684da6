"""The public steps after the vote, for capc's own students and for torch modules alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from capc.data.records import Records
from capc.data.splitting.split import Split
from capc.errors import InputError
from capc.learn.bayes.predictor import Predictor
from capc.learn.bayes.student import Student, train_on_all
from capc.learn.gradients.shared_model import SharedModel
from capc.learn.learner import BayesLearner, NetworkStudent, fine_tuning
from capc.learn.metrics import is_module
from capc.learn.queries.choosing import Queries
from capc.mechanisms import Answer


def retrain(
    student: Any,
    queries: Queries | np.ndarray,
    answer: Answer | Sequence[Answer],
    *,
    shard_size: float | None = None,
    teacher_model: str | None = None,
    seed: int = 0,
) -> Any:
    """Learn from the released labels, and return a new model of the same kind as `student`.

    Args:
        student: From `train_alone` or a `Learner`, which learns from its own records too. Or a torch
            module from flat rows to logits, of which a copy is fine-tuned on the released labels alone.
        queries: What was asked, in all rounds: a student keeps no earlier answer.
        answer: The answer, or a list with each round's.
        shard_size: The teachers' declared rows each, if not their kind's default. A network ignores it.
        teacher_model: Their kind, if not the student's: linear, mlp, trees or mixed. A network ignores it.
        seed: Fixes the training. A `NetworkLearner`'s student keeps that learner's seed.
    """
    return _again(student, queries, answer, seed, shard_size=shard_size, teacher_model=teacher_model)


def control(
    student: Any,
    queries: Queries | np.ndarray,
    answer: Answer | Sequence[Answer],
    *,
    shard_size: float | None = None,
    teacher_model: str | None = None,
    seed: int = 0,
) -> Any:
    """Retrain on the student's own guesses at the released labels. Any gain here owes nothing to teachers.

    Args:
        student, queries, answer, shard_size, teacher_model, seed: Those that `retrain` was given.
    """
    return _again(
        student, queries, answer, seed, on_guesses=True, shard_size=shard_size, teacher_model=teacher_model
    )


def _again(student: Any, queries: Any, answer: Answer | Sequence[Answer], seed: int, **options: Any) -> Any:
    if isinstance(student, Student):
        return BayesLearner(seed=seed).retrain(student, queries, answer, **options)
    if isinstance(student, NetworkStudent):
        return student.learner.retrain(student, queries, answer, **options)
    if not is_module(student):
        raise InputError(f"cannot retrain a {type(student).__name__}; pass a student or a torch module")
    alone = fine_tuning(student, queries, answer, seed)
    return alone.learner.retrain(alone, queries, answer, **options).network.module.eval()


def adopt(student: Any, shared: SharedModel) -> Any:
    """Combine a shared model with what one site knows, and return a new student. Nothing leaves the site.

    The shared model is weighed by its known noise, and checked on the site's own people. If it is of no help,
    the result has the scores of `student`, with `kept_old` set and a `reason`. To learn from votes as well,
    `retrain` first: it starts from the site's own records, and keeps nothing that was adopted.

    Args:
        student: From `train_alone`, `retrain` or a `Learner`.
        shared: From `train_shared`.
    """
    if isinstance(student, Student):
        return BayesLearner().adopt(student, shared)
    if isinstance(student, NetworkStudent):
        return student.learner.adopt(student, shared)
    raise InputError(f"a {type(student).__name__} cannot adopt a model; pass a student from `train_alone`")


def train_pooled(split: Split, *, model: str = "linear", seed: int = 0) -> Predictor:
    """The ceiling for a simulation: one model on the querier's and all sites' records, with no privacy.

    Args:
        split: From `capc.split`.
        model: "linear" or "mlp".
        seed: Fixes the fifth of the people on whom it is tuned.
    """
    return train_on_all(Records.concatenate([split.querier, *split.sites]), model=model, seed=seed)
