"""An answer as ordinary labelled records, for students that take labels as they come."""

import numpy as np

from capc.data.records import Records
from capc.mechanisms import Answer


def as_cells(answer: Answer, labels: int) -> tuple[np.ndarray, np.ndarray]:
    """The released labels and which were answered, both bool (queries, labels)."""
    if answer.labels.ndim == 2:
        return answer.labels.astype(bool), answer.answered
    return answer.labels[:, None] == np.arange(labels), np.repeat(answer.answered[:, None], labels, axis=1)


def with_released(
    own: Records, x: np.ndarray, *answers: Answer, guesses: np.ndarray | None = None
) -> Records:
    """`x` holds the queries of all `answers`. `guesses` stand in for the released labels, as a control."""
    if not answers:
        return own
    rounds = [as_cells(answer, own.y.shape[1]) for answer in answers]
    y, known = (np.concatenate(part) for part in zip(*rounds, strict=True))
    released = Records(x, y if guesses is None else guesses, np.zeros(len(y), np.uint64), known)
    return Records.concatenate([own, released])


def decisions(scores: np.ndarray, *, single_label: bool) -> np.ndarray:
    return np.eye(scores.shape[1], dtype=bool)[scores.argmax(axis=1)] if single_label else scores > 0
