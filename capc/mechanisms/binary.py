"""Binary voting: a noisy majority on each label by itself."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from capc.mechanisms.base import Counts, Mechanism
from capc.mpc.shared import Operations, Shared
from capc.privacy.noise import Gaussian


@dataclass(frozen=True)
class Binary(Mechanism):
    """A teacher votes yes on each label whose logit is positive. A cell costs ρ = 1 / sigma²."""

    name = "binary"

    async def ballot(self, ops: Operations, logits: Shared) -> Shared:
        return await ops.positive(logits)

    def squared_sensitivity(self, labels: int) -> Fraction:
        return Fraction(labels)

    @property
    def noise(self) -> Gaussian:
        # The papers put sigma on the yes count and on the no count. This is that, as one draw.
        return Gaussian(Fraction(self.sigma) ** 2 / 2)

    def decide(self, counts: Counts, teachers: int) -> dict[str, Any]:
        return {"labels": counts > teachers // 2}
