"""A mechanism of one's own: an unsure teacher gives half a vote."""

from dataclasses import dataclass
from fractions import Fraction

from capc.mechanisms import PerLabel
from capc.mpc.shared import Operations, Shared


@dataclass(frozen=True)
class Ternary(PerLabel):
    name = "ternary"
    vote_size = 2

    async def ballot(self, ops: Operations, logits: Shared) -> Shared:
        one = 1 << 16  # logits have 16 fractional bits
        return await ops.positive(logits + one) + await ops.positive(logits - one)

    def squared_sensitivity(self, labels: int) -> Fraction:
        return Fraction(labels * 2**2)

    def trusts_querier(self, labels: int) -> bool:
        return False  # a sum of two bits lies from 0 to 2, whatever the querier sends
