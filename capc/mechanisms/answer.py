"""What a round gives the querier."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from capc.mechanisms.base import Mechanism


@dataclass(frozen=True)
class Cost:
    """What one phase took. Bytes count every party's payload, the dealer's included."""

    seconds: float = 0.0
    bytes: int = 0


@dataclass(frozen=True, eq=False)
class Answer:
    labels: np.ndarray = field(repr=False)
    """bool (queries, labels)."""
    answered: np.ndarray = field(repr=False)
    """The same shape: False where the teachers abstained."""
    scores: np.ndarray | None = field(repr=False)
    """The noisy counts, in votes; None unless released."""
    teachers: int
    mechanism: Mechanism
    clipped: int = 0
    """How many of the queries' values lay outside the schema's bounds."""
    costs: Mapping[str, Cost] = field(default_factory=dict)

    @classmethod
    def decode(
        cls, outputs: Mapping[str, np.ndarray], mechanism: Mechanism, teachers: int, costs: Mapping[str, Cost]
    ) -> Self:
        """From the outputs of `Mechanism.decide`."""
        labels = outputs["labels"].T
        return cls(labels, np.ones(labels.shape, bool), None, teachers, mechanism, costs=costs)
