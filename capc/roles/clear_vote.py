"""Teachers' ballots in the clear: for public queries, and for the plaintext engine."""

from collections.abc import Iterator, Sequence

import numpy as np

from capc.mechanisms import Mechanism, Tokens
from capc.mechanisms.tokens import TokenTeachers
from capc.models.callables import CallableTeacher
from capc.models.ensemble import Ensemble
from capc.mpc.clear import ClearOperations, run_now
from capc.mpc.ring import ONE
from capc.mpc.shared import Shared

Teachers = Ensemble | CallableTeacher | TokenTeachers

_BATCH_VALUES = 1 << 20
_LARGEST_LOGIT = 2.0**40


def clear_ballots(mechanism: Mechanism, logits: np.ndarray) -> np.ndarray:
    """Ballots (cells, teachers, queries), from float logits (teachers, queries, labels)."""
    bounded = np.nan_to_num(logits.transpose(2, 0, 1)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    # Rounding up keeps every sign.
    words = np.ceil(bounded * ONE).astype(np.int64)
    return run_now(mechanism.ballot(ClearOperations(), Shared(words, leads=True))).words


def clear_counts(
    mechanism: Mechanism, teachers: Sequence[Teachers], x: np.ndarray, labels: int
) -> Iterator[tuple[np.ndarray, int]]:
    """The running counts (cells, queries) after each batch of teachers, and how many have voted."""
    if isinstance(mechanism, Tokens):
        writers = [some for some in teachers if isinstance(some, TokenTeachers)]
        yield mechanism.counts(writers, x), sum(map(len, writers))
        return
    counts, voted = np.zeros((mechanism.cells(labels), len(x)), np.int64), 0
    for some in (each for each in teachers if not isinstance(each, TokenTeachers)):
        widest = max(
            mechanism.effort(labels), *some.architecture.sizes[1:] if isinstance(some, Ensemble) else [1]
        )
        rows = max(1, min(len(x), _BATCH_VALUES // widest))
        step = max(1, _BATCH_VALUES // (widest * rows))
        for at in range(0, len(some), step):
            batch = some[at : at + step] if isinstance(some, Ensemble) else some
            for row in range(0, len(x), rows):
                counts[:, row : row + rows] += clear_ballots(
                    mechanism, batch.logits(x[row : row + rows])
                ).sum(1)
            voted += len(batch)
            yield counts, voted
