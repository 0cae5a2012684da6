"""Any mechanism's answer, read as yes and no on each label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from capc.errors import InputError
from capc.mechanisms import Answer, Binary, ClippedBinary, GNMax, LNMax, Mechanism, Powerset

VOTE_NOISE = 1 / 4 - 1 / (2 * np.pi)
"""The part of a vote's variance that is not linear in the query."""


@dataclass(frozen=True, eq=False, repr=False)
class Votes:
    """What was released, as (queries, labels), and the public facts about how it came to be."""

    x: np.ndarray
    labels: np.ndarray
    answered: np.ndarray
    counts: np.ndarray | None
    """The noisy yes counts, up to a constant for each label, where scores were released.

    They are NaN where a round did not ask for a label."""
    teachers: int
    count_noise: float
    shard_size: float
    plain: bool
    """Whether this is a plain noisy majority of linear teachers, whose response to a query is known."""
    faithful: bool
    """Whether a label's count is known to follow that label's own risk."""
    clarity: np.ndarray | float = 1.0
    """Where rounds differ: each query's signal to noise (queries, 1), against that of the figures above."""


def read_rounds(
    x: np.ndarray, answers: Sequence[Answer], *, labels: int, shard_size: float, teacher_model: str
) -> Votes:
    """Several rounds as one, whatever their noise and their teachers. `x` has all their queries, in order."""
    if not answers:
        raise InputError("there is no answer to learn from; pass at least one")
    if any(answer.scores is None for answer in answers):
        answers = [replace(answer, scores=None) for answer in answers]
    parts = np.split(x, np.cumsum([len(answer.labels) for answer in answers[:-1]], dtype=int))
    rounds = [
        read_votes(part, answer, labels=labels, shard_size=shard_size, teacher_model=teacher_model)
        for part, answer in zip(parts, answers, strict=True)
    ]
    if len(rounds) == 1:
        return rounds[0]
    sizes = [len(each.x) for each in rounds]
    noises = np.sqrt([each.count_noise**2 + each.teachers * VOTE_NOISE for each in rounds])
    signals = np.array([each.teachers for each in rounds]) / noises
    main = int(np.argmax(sizes * signals**2))
    counts = [
        centred(each.counts) * noises[main] / noise
        for each, noise in zip(rounds, noises, strict=True)
        if each.counts is not None
    ]
    return replace(
        rounds[main],
        x=x,
        labels=np.concatenate([each.labels for each in rounds]),
        answered=np.concatenate([each.answered for each in rounds]),
        counts=np.concatenate(counts) if len(counts) == len(rounds) else None,
        plain=all(each.plain for each in rounds),
        faithful=all(each.faithful for each in rounds),
        clarity=np.repeat(signals / signals[main], sizes)[:, None],
    )


def centred(counts: np.ndarray) -> np.ndarray:
    """Less each label's mean over the queries that have a count."""
    return counts - np.nansum(counts, axis=0) / (~np.isnan(counts)).sum(axis=0).clip(1)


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
        counts = None  # a mechanism of the user's own, whose counts are not labels
    if counts is not None:
        answered = ~np.isnan(counts)  # a count is released even where its label is not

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
