"""Binary voting: a noisy majority on each label by itself."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from capc.mechanisms.base import Counts, Mechanism
from capc.mpc.shared import Operations, Shared
from capc.privacy.noise import Gaussian, Noise


@dataclass(frozen=True)
class PerLabel(Mechanism):
    """A label is 1 where its noisy yes count beats its no count, which is the teachers less the yes count."""

    @property
    def noise(self) -> Noise:
        # The papers put sigma on the yes count and on the no count. This is that, as one draw.
        return Gaussian((Fraction(self.sigma) * self.vote_size) ** 2 / 2)

    def decide(self, counts: Counts, teachers: int) -> dict[str, Any]:
        total = teachers * self.vote_size
        if not self.threshold:
            return {"labels": counts > total // 2}
        lead = math.ceil(self.threshold * self.vote_size)
        yes, no = counts >= -(-(total + lead) // 2), counts <= (total - lead) // 2
        return {"labels": yes, "answered": yes ^ no}


@dataclass(frozen=True)
class Binary(PerLabel):
    """A teacher votes yes on each label whose logit is positive. Each label costs ρ = 1 / sigma²."""

    name = "binary"

    async def ballot(self, ops: Operations, logits: Shared) -> Shared:
        return await ops.positive(logits)

    def squared_sensitivity(self, labels: int) -> Fraction:
        return Fraction(labels)

    def squared_radius(self, labels: int, *, integral: bool) -> Fraction:
        # About zeros, or about halves.
        return Fraction(labels, 1 if integral else 4)

    def trusts_querier(self, labels: int) -> bool:
        return False
