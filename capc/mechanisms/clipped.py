"""Clipped Binary voting: a ballot with many positives counts for less, so a query costs less."""

from dataclasses import dataclass
from fractions import Fraction
from math import floor, isqrt

import numpy as np

from capc.errors import InputError
from capc.mechanisms.ballots import all_patterns, as_number, look_up, top_positives
from capc.mechanisms.binary import PerLabel
from capc.mpc.shared import Operations, Shared

TABLE_LABELS = 8
"""Up to so many labels, the ballot comes from a table of all valid ones, which no querier can leave."""


@dataclass(frozen=True)
class ClippedBinary(PerLabel):
    """With `clip` "l2" a ballot is scaled down to L2 norm `tau`. With "top" it keeps its top tau yeses."""

    tau: float
    clip: str = "l2"

    name = "clipped"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("tau", least=0.01)
        if self.clip not in ("l2", "top"):
            raise InputError(f"clip must be 'l2' or 'top'; got {self.clip!r}")
        if self.clip == "top" and not self.tau.is_integer():
            raise InputError(f"tau counts labels when clip is 'top', so it must be whole; got {self.tau:g}")

    @property
    def vote_size(self) -> int:
        return 1024 if self.clip == "l2" else 1

    async def ballot(self, ops: Operations, logits: Shared) -> Shared:
        labels = len(logits)
        bits = await top_positives(ops, logits, int(self.tau) if self.clip == "top" else labels)
        sizes = np.array([self.yes_size(positives) for positives in range(labels + 1)])[:, None]
        if labels <= TABLE_LABELS:
            patterns = all_patterns(labels)
            return await look_up(ops, as_number(bits), patterns * sizes[patterns.sum(1)])
        if self.clip == "top":
            return bits
        return await ops.multiply(bits, await look_up(ops, bits.sum(), sizes))

    def yes_size(self, positives: int) -> int:
        """What each yes counts for, on a ballot with so many."""
        if self.clip == "top":
            return int(positives <= self.tau)
        # Rounded down: to the nearest could exceed the norm.
        return min(
            self.vote_size, isqrt(floor((self.vote_size * Fraction(self.tau)) ** 2 / max(positives, 1)))
        )

    def squared_sensitivity(self, labels: int) -> Fraction:
        # Ballots have no negative entry, so the squared distance of two is at most their squared norms' sum.
        squared_norm = Fraction(self.tau) ** (2 if self.clip == "l2" else 1)
        return min(2 * squared_norm, Fraction(labels)) * self.vote_size**2

    def squared_radius(self, labels: int, *, integral: bool) -> Fraction:
        # About zeros, or about halves.
        squared_norm = Fraction(self.tau) ** (2 if self.clip == "l2" else 1)
        return min(squared_norm, Fraction(labels, 1 if integral else 4)) * self.vote_size**2

    def effort(self, labels: int) -> int:
        return max(
            labels**2 // 2 if self.clip == "top" else 2 * labels, (labels <= TABLE_LABELS) << labels >> 2
        )

    def trusts_querier(self, labels: int) -> bool:
        return labels > TABLE_LABELS
