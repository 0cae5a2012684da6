"""Any mechanism's answer, read as yes and no on each label."""

from dataclasses import dataclass

import numpy as np

from capc.errors import InputError
from capc.mechanisms import Answer, Binary, ClippedBinary, GNMax, LNMax, Mechanism, Powerset


@dataclass(frozen=True, eq=False, repr=False)
class Votes:
    """What was released, as (queries, labels), and the public facts about how it came to be."""

    x: np.ndarray
    labels: np.ndarray
    answered: np.ndarray
    counts: np.ndarray | None
    """The noisy yes counts, up to a constant for each label, where scores were released."""
    teachers: int
    count_noise: float
    shard_size: float
    plain: bool
    """Whether this is a plain noisy majority of linear teachers, whose response to a query is known."""
    faithful: bool
    """Whether a label's count is known to follow that label's own risk."""


def read_votes(x: np.ndarray, answer: Answer, *, labels: int, shard_size: float, teacher_model: str) -> Votes:
    mechanism = answer.mechanism
    shape = (len(x),) if mechanism.single_label else (len(x), labels)
    if not np.shape(answer.labels) == np.shape(answer.answered) == shape:
        raise InputError(
            f"the answer has the shape {np.shape(answer.labels)}, but there are {len(x)} queries and "
            f"{labels} labels; pass the queries that this answer is for"
        )
    released, answered = np.asarray(answer.labels), np.asarray(answer.answered, bool)
    if mechanism.single_label:
        released, answered = released[:, None] == np.arange(labels), np.repeat(answered[:, None], labels, 1)

    counts, noise = answer.scores, float(mechanism.count_noise)
    if counts is not None and isinstance(mechanism, Powerset):
        # The total is known, so centring the classes loses nothing and cancels some noise.
        members = mechanism.classes(labels) - mechanism.classes(labels).mean(axis=0)
        counts, noise = counts @ members, noise * float(np.linalg.norm(members[:, 0]))
    if counts is not None and counts.shape != answered.shape:
        counts = None  # a mechanism of the user's own, whose cells are not labels
    if counts is not None:
        answered = np.ones_like(answered)  # a count is released even where its label is not

    plain = (
        type(mechanism) is Binary
        and teacher_model == "linear"
        and (counts is not None or not mechanism.threshold)
    )
    return Votes(
        x=x,
        labels=released.astype(bool) & answered,
        answered=answered,
        counts=counts,
        teachers=answer.teachers,
        count_noise=noise,
        shard_size=shard_size,
        plain=plain,
        faithful=_faithful(mechanism, labels),
    )


def _faithful(mechanism: Mechanism, labels: int) -> bool:
    """Under a cap, labels compete for a ballot's places, and a risk that they share cancels out."""
    if isinstance(mechanism, Powerset):
        return (mechanism.tau or labels) >= labels
    if isinstance(mechanism, ClippedBinary):
        return mechanism.clip == "l2" or mechanism.tau >= labels
    return isinstance(mechanism, Binary | GNMax | LNMax)
