"""Products of two secrets, and tables of cubics: what `functions.py` needs of a party, and how the three
roles of the dealer's vote provide it. See docs/protocol.md, "Curves and products".
"""

from typing import NamedTuple, Protocol

import numpy as np

from capc.mpc import kernels
from capc.mpc.channel import Channel
from capc.mpc.correlations import Correlations
from capc.mpc.linear import truncated
from capc.mpc.pieces import Pieces, rotated
from capc.mpc.prg import Prg
from capc.mpc.ring import BLOCK, FRACTION_BITS, WEIGHT_BITS, encode, from_blocks, to_blocks
from capc.mpc.shared import Shared

LIFT = np.uint64(WEIGHT_BITS - FRACTION_BITS)
"""Truncation drops a weight's fraction, so a product of two values is first shifted to meet it."""


class Factor(NamedTuple):
    """A masked value that can be multiplied by others, any number of times."""

    masked: np.ndarray
    stand_in: np.ndarray
    """With the dealer, the answerer's words take the place of weights: this is what a role holds of them."""


class Arithmetic(Protocol):
    async def factor(self, masked: np.ndarray) -> Factor: ...

    async def times(self, x: Factor, y: Factor) -> np.ndarray:
        """Shares modulo 2^48 of x · y, with numpy's broadcasting. Nothing is rounded away."""

    async def matrix_times(self, x: Factor, y: Factor) -> np.ndarray:
        """Narrow shares of the fixed-point product of (batch, rows, inner) and (batch, inner, columns)."""

    async def read(self, pieces: Pieces, x: Shared) -> Shared:
        """The table's function of x."""


def _sum_of_products(lefts: list[np.ndarray], rights: list[np.ndarray]) -> np.ndarray:
    """As one product, so that it is rounded once."""
    left, right = np.concatenate(lefts, 2), np.concatenate(rights, 1)
    return kernels.product(np.left_shift(left, LIFT, order="C"), np.ascontiguousarray(right))


class _Reading:
    leads: bool
    _link: Channel
    _correlations: Correlations

    async def read(self, pieces: Pieces, x: Shared) -> Shared:
        """The opened c and the dealer's v = x - c are the two shares that `pieces.py` speaks of."""
        link, given = self._link, self._correlations
        c = to_blocks((x - pieces.origin).words)
        c = await self._opened(c + given.opening_mask(len(c)))
        marks, sign, powers = await given.reading(len(c))
        slots, offsets = pieces.split(c.reshape(-1))
        cubic = pieces.expand(rotated(marks, slots), offsets)
        # For the dealer's offset v, 3v/16 is within 1/32 of v³. That saves dealing a third power.
        cubic[1] += 3 / 16 * cubic[3]
        terms = encode(cubic[:3] if self.leads else -cubic[:3], 0)
        constant = terms[0].astype(np.uint32).reshape(c.shape) + given.opening_mask(len(c))
        higher = terms[1:] + given.input_mask(powers.shape)
        link.send_narrow(constant)
        link.send_wide(higher)
        constant = (constant + await link.receive_narrow(c.size)) * sign
        higher = (higher + await link.receive_wide(powers.shape)) * powers
        return x.holding(from_blocks(constant.reshape(-1) + truncated(higher[0] + higher[1]), x.shape))

    async def _opened(self, own: np.ndarray) -> np.ndarray:
        self._link.send_narrow(own)
        return own + await self._link.receive_narrow(own.size)


class AnswererArithmetic(_Reading):
    """It holds X = x + a and Y = y + b, and xy = XY - Xb - aY + ab. The first term is its share.

    The querier, given -(X + B), and the dealer, who has B, share -Xb as they would a linear layer.
    """

    async def factor(self, masked: np.ndarray) -> Factor:
        self._link.send_wide(-(masked + self._correlations.input_mask(masked.shape)))
        return Factor(masked, masked)

    async def times(self, x: Factor, y: Factor) -> np.ndarray:
        return x.masked * y.masked

    async def matrix_times(self, x: Factor, y: Factor) -> np.ndarray:
        await self._link.flush()  # so that the querier need not wait for this work
        return _sum_of_products([x.masked], [y.masked])


class QuerierArithmetic(_Reading):
    async def factor(self, masked: np.ndarray) -> Factor:
        return Factor(masked, await self._link.receive_wide(masked.shape))

    async def times(self, x: Factor, y: Factor) -> np.ndarray:
        return x.stand_in * y.masked + x.masked * y.stand_in

    async def matrix_times(self, x: Factor, y: Factor) -> np.ndarray:
        return _sum_of_products([x.stand_in, x.masked], [y.masked, y.stand_in])


class DealerArithmetic:
    _querier: Prg
    _answerer: Prg
    _corrections: Channel

    async def factor(self, masked: np.ndarray) -> Factor:
        return Factor(masked, self._answerer.draw(masked.shape, np.uint64))

    async def times(self, x: Factor, y: Factor) -> np.ndarray:
        return (x.stand_in + x.masked) * y.masked + x.masked * y.stand_in

    async def matrix_times(self, x: Factor, y: Factor) -> np.ndarray:
        await self._corrections.flush()
        return _sum_of_products([x.stand_in + x.masked, x.masked], [y.masked, y.stand_in])

    async def read(self, pieces: Pieces, x: Shared) -> Shared:
        share, link = to_blocks(x.words), self._corrections
        slots, offsets = pieces.split((share - self._both(share.shape, np.uint32)).reshape(-1))
        marks = self._querier.draw(slots.shape, np.uint64)
        # The answerer's sum is the greater where the querier lacks the mark.
        sign = 1 - 2 * (marks >> slots & np.uint64(1)).view(np.int64)
        powers = encode(np.stack([sign * offsets, sign * offsets**2]), WEIGHT_BITS)
        signs = sign.astype(np.uint32).reshape(-1, BLOCK)
        link.send(marks ^ np.uint64(1) << slots)
        link.send_narrow(signs - self._querier.draw(signs.shape, np.uint32))
        link.send_wide(powers - self._querier.draw(powers.shape, np.uint64))
        await link.flush_if_full()
        constant = self._both(signs.shape, np.uint32) * signs
        higher = self._both(powers.shape, np.uint64) * powers
        return x.holding(from_blocks(truncated(-higher[0] - higher[1]) - constant.reshape(-1), x.shape))

    def _both(self, shape: tuple[int, ...], dtype: type[np.unsignedinteger]) -> np.ndarray:
        """The sum of the masks with which the two open a value."""
        return self._querier.draw(shape, dtype) + self._answerer.draw(shape, dtype)
