"""What every voting mechanism defines, once, for the secure and the plaintext engines alike."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from fractions import Fraction
from numbers import Real
from typing import Any, ClassVar

from capc.errors import InputError
from capc.mpc.ring import NARROW_BITS
from capc.mpc.shared import Operations, Shared
from capc.privacy.accounting import round_up
from capc.privacy.noise import Gaussian

Counts = Any
"""Noisy counts (cells, queries): a numpy array in the clear, or garbled integers with its operators."""


@dataclass(frozen=True)
class Mechanism(ABC):
    sigma: float
    """The noise, in votes, on each count."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        if not (isinstance(self.sigma, Real) and 1e-12 <= self.sigma < math.inf):
            raise InputError(f"sigma must be a positive, finite number (1e-12 or more); got {self.sigma!r}")
        object.__setattr__(self, "sigma", float(self.sigma))

    @abstractmethod
    async def ballot(self, ops: Operations, logits: Shared) -> Shared:
        """Each teacher's ballot (cells, teachers, queries), from its logits (labels, teachers, queries)."""

    @abstractmethod
    def squared_sensitivity(self, labels: int) -> Fraction:
        """The most that two ballots can differ, in squared L2 norm."""

    @property
    @abstractmethod
    def noise(self) -> Gaussian:
        """What is added to each cell."""

    @abstractmethod
    def decide(self, counts: Counts, teachers: int) -> dict[str, Any]:
        """What the querier is told."""

    def cells(self, labels: int) -> int:
        """How many counts one query has."""
        return labels

    @property
    def count_noise(self) -> float:
        """The standard deviation of the noise on one cell, in votes."""
        return self.noise.deviation

    def price(self, labels: int, queries: int, sites_per_person: int = 1) -> float:
        """The ρ of a round, for a person who may sway one teacher at each of so many sites."""
        return round_up(sites_per_person**2 * queries * self.noise.rho(self.squared_sensitivity(labels)))

    def count_bits(self, teachers: int) -> int:
        """How wide the tally's signed integers must be."""
        bits = (teachers + self.noise.reach).bit_length() + 1
        if bits > NARROW_BITS:
            raise InputError(
                f"sigma = {self.sigma:g} with {teachers} teachers overflows the {NARROW_BITS}-bit counts; "
                "use less noise and fewer queries"
            )
        return bits

    def parameters(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)
