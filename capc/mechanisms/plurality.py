"""Single-label voting: each teacher picks one class, and the largest noisy count wins."""

import math
from dataclasses import InitVar, dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from capc.errors import InputError
from capc.mechanisms.ballots import argmax
from capc.mechanisms.base import Counts, Mechanism
from capc.mpc.circuit import constant_like, join, where
from capc.mpc.shared import Operations, Shared
from capc.privacy.noise import Gaussian, Laplace, Noise

ABSTAINED = -1
MAX_CLASSES = 4096


@dataclass(frozen=True)
class Plurality(Mechanism):
    single_label = True

    async def ballot(self, ops: Operations, logits: Shared) -> Shared:
        return await ops.one_hot(await argmax(ops, logits), len(logits))

    def cells(self, labels: int) -> int:
        if not 2 <= labels <= MAX_CLASSES:
            raise InputError(f"{self.name} takes 2 to {MAX_CLASSES:,} classes; got {labels:,}")
        return labels

    def squared_sensitivity(self, labels: int) -> Fraction:
        # One vote leaves a class and joins another.
        return Fraction(2)

    def squared_radius(self, labels: int, *, integral: bool) -> Fraction:
        # About zeros, or about 1/N in each of N classes. A ballot of all zeros lies within both.
        return Fraction(1) if integral else 1 - Fraction(1, self.cells(labels))

    def trusts_querier(self, labels: int) -> bool:
        return False

    @property
    def noise(self) -> Noise:
        return Gaussian((Fraction(self.sigma) * self.vote_size) ** 2)

    def decide(self, counts: Counts, teachers: int) -> dict[str, Any]:
        winner, _, lead = knockout(counts, with_lead=self.threshold > 0)
        if lead is None:
            return {"labels": winner}
        answered = lead >= math.ceil(self.threshold * self.vote_size)
        return {"labels": where(answered, winner, ABSTAINED), "answered": answered}


def knockout(best: Counts, *, with_lead: bool) -> tuple[Any, Any, Any]:
    """The index of the largest count (the lowest, in a tie), that count, and its lead over the next."""
    index = constant_like(best, np.arange(len(best))[:, None])
    # Below every count that the tally can hold.
    second = constant_like(best, np.array(-(1 << 27))) if with_lead else None
    while len(best) > 1:
        paired = len(best) // 2 * 2
        left, right, bye = slice(0, paired, 2), slice(1, paired, 2), slice(paired, None)
        wins = best[right] > best[left]
        if second is not None:
            loser, behind = where(wins, best[left], best[right]), where(wins, second[right], second[left])
            second = join(where(loser > behind, loser, behind), second[bye])
        best, index = (join(where(wins, each[right], each[left]), each[bye]) for each in (best, index))
    return index[0], best[0], None if second is None else best[0] - second[0]


@dataclass(frozen=True)
class GNMax(Plurality):
    """Gaussian noise of deviation sigma on each class's count. A query costs ρ = 1 / sigma²."""

    name = "gnmax"


@dataclass(frozen=True)
class LNMax(Plurality):
    """Laplace noise of scale `sigma`, or 1 / `gamma`, on each class's count. A query costs ρ = gamma²."""

    sigma: float = math.nan
    gamma: InitVar[float | None] = None

    name = "lnmax"

    def __post_init__(self, gamma: float | None) -> None:
        if gamma is not None:
            if self.sigma is not math.nan or not (isinstance(gamma, Real) and gamma > 0):
                raise InputError(
                    "give LNMax either sigma, the noise's scale, or a positive gamma = 1 / sigma"
                )
            object.__setattr__(self, "sigma", 1 / gamma)
        super().__post_init__()

    @property
    def noise(self) -> Noise:
        return Laplace(self.sigma * self.vote_size)
