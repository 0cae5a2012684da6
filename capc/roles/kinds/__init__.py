"""The kinds of round. Each has a shape, a price, a policy check, a contribution and a release."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from capc.mechanisms import Mechanism
from capc.roles.kinds.base import RoundKind, Teachers
from capc.roles.kinds.labels import LabelRound
from capc.roles.kinds.sums import SumRound
from capc.roles.kinds.tokens import TokenRound

__all__ = ["RoundKind", "Teachers", "clear_counts", "kind_of"]

KINDS: tuple[type[RoundKind[Any]], ...] = (SumRound, TokenRound, LabelRound)
"""The first that serves a mechanism is its kind, so the most general comes last."""


def kind_of(mechanism: Mechanism, labels: int) -> RoundKind[Any]:
    return next(kind for kind in KINDS if isinstance(mechanism, kind.serves))(mechanism, labels)


def clear_counts(
    mechanism: Mechanism, teachers: Sequence[Teachers], x: np.ndarray, labels: int
) -> Iterator[tuple[np.ndarray, int]]:
    """The running counts, with a column for each query, after each batch of teachers; and how many voted."""
    return kind_of(mechanism, labels).contribution(teachers, x)
