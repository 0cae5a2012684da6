"""A smooth function as a public table of cubics, which two parties read at a secret place.

Each party's share of x has a *slot*, six bits, and below it an *offset*. The slots add up to the number of a
cubic, and the offsets to its argument. Nobody computes the carry between the two, so a cubic spans two steps.

The parties hold XOR shares of the 64-bit word that marks the cubic. Each sums the cubics that its own bits
mark, and the two sums differ by that one cubic, up to a sign. See docs/protocol.md, "Curves and products".
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import frexp
from typing import Self

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from capc.mpc.kernels.pieces import sum_cubics
from capc.mpc.ring import to_blocks

SLOT_BITS, DEGREE = 6, 3
SLOTS = 1 << SLOT_BITS


@dataclass(frozen=True, eq=False)
class Pieces:
    """A function on the words from `low` to `high`. Any other word gives some wrong value."""

    low: int
    shift: int
    """A step is 2^shift words. At most 20."""
    cubics: np.ndarray
    """(slots, powers), of 24 bits, so that sums fit a word. The argument runs from -1 to 1."""
    unit: float
    """What a 1 in `cubics` stands for, in last places of the result. Whole last places would bias it."""

    @classmethod
    def fit(cls, function: Callable[[np.ndarray], np.ndarray], low: int, shift: int) -> Self:
        """`function` maps words to words, and must be smooth up to a step beyond both ends."""
        nodes = chebyshev.chebpts1(DEGREE + 1)
        values = function(low + (np.arange(SLOTS) + nodes[:, None]) * 2**shift)
        cubics = polynomial.polyfit(nodes, values, DEGREE).T
        unit = 2.0 ** (frexp(1.01 * np.abs(cubics).max())[1] - 24)
        # Whole numbers, so that both parties have the same table whatever their libraries round.
        return cls(low, shift, np.rint(cubics / unit).astype(np.int32, order="C"), unit)

    @property
    def high(self) -> int:
        return self.low + ((SLOTS - 1) << self.shift) - 1

    @property
    def origin(self) -> int:
        """What is taken off x before its shares are split."""
        return self.low - (1 << self.shift)

    def split(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each word's slot, and its offset from -1/2 to 1/2."""
        offsets = (words & np.uint32((1 << self.shift) - 1)) * 2.0**-self.shift
        offsets -= 0.5
        return words >> np.uint32(self.shift) & np.uint32(SLOTS - 1), offsets

    def expand(self, marks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """(powers, values): the sum of the marked cubics, as a cubic in the other offset."""
        sums = sum_cubics(self.cubics, to_blocks(marks)).swapaxes(0, 1).reshape(DEGREE + 1, -1)
        return shifted(sums[:, : len(marks)] * self.unit, offsets)


def shifted(cubics: np.ndarray, by: np.ndarray | float) -> np.ndarray:
    """The coefficients (powers, ...) of p(t + by), from those of p(t), in place."""
    for lowest in range(DEGREE):
        for power in range(DEGREE - 1, lowest - 1, -1):
            cubics[power] += by * cubics[power + 1]
    return cubics


def rotated(marks: np.ndarray, by: int) -> np.ndarray:
    """Each mark moved up by so many slots, round the word."""
    return marks << np.uint64(by) | marks >> np.uint64(SLOTS - by)
