"""Correlated randomness: all that the querier and the answerer need from outside their own link.

`Correlations` is the interface. `FromDealer` takes it from the guardian, and `dealer.py` is the
other end: the two draw from the same seeds in the same order.

See docs/protocol.md, "The dealer's vote".
"""

from dataclasses import dataclass
from math import prod
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from capc.mpc.channel import Channel
from capc.mpc.kernels import DEALT_BITS, HIGH_WORDS, MASK_BITS
from capc.mpc.prg import Prg
from capc.mpc.ring import BLOCK, blocks, from_blocks


@dataclass(frozen=True, eq=False, repr=False)
class ComparisonMasks:
    """For comparing the opened c with r, where the secret is c - r."""

    masks: np.ndarray
    """XOR shares of the masks of the wires that will be opened."""
    dealt: np.ndarray
    """XOR shares of the tables of r's digits, and of the masks' products."""
    m: np.ndarray
    """Additive shares of the bit that hides the sign."""


class Correlations(Protocol):
    """Each call gives fresh values. Sizes count blocks of 64."""

    def input_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """The querier's mask for the input of a linear layer."""

    def opening_mask(self, blocks: int) -> np.ndarray:
        """What this party adds to its share to open it. The two masks, less the third share, are r."""

    async def comparison(self, blocks: int) -> ComparisonMasks:
        """For the value that was opened last."""

    async def selection(self, blocks: int) -> tuple[np.ndarray, np.ndarray]:
        """Additive shares of that comparison's r, and of m · r."""

    async def third_share(self, blocks: int) -> np.ndarray:
        """Additive shares of what a linear layer's masks leave over."""

    async def rotation(self, count: int, size: int) -> np.ndarray:
        """Additive shares (count, size) of the one-hot vectors of -r, for the values opened last."""

    async def triple(self, *shapes: tuple[int, ...]) -> list[np.ndarray]:
        """Additive shares of the r of each of the two arrays that were opened last, and of their product."""

    def wrap_mask(self, blocks: int) -> np.ndarray:
        """The answerer's bits s."""

    async def wrap(self, blocks: int) -> np.ndarray:
        """Packed 20-bit shares of s times bit 27 of the latest input mask."""

    async def reading(self, blocks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """To read a table at the value opened last: shares of its mark, a sign, and its offset's powers."""

    def own(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Words that only this party and the dealer know."""

    async def share(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """This party's share of whatever the dealer deals next."""


class FromDealer:
    """The querier expands all of its shares from its seed. The answerer receives the corrections."""

    def __init__(self, prg: Prg, corrections: Channel | None) -> None:
        self._prg, self._corrections = prg, corrections

    def input_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._prg.draw(shape, np.uint64)

    def opening_mask(self, blocks: int) -> np.ndarray:
        return self._prg.draw((blocks, BLOCK), np.uint32)

    async def comparison(self, blocks: int) -> ComparisonMasks:
        masks = self._prg.draw((blocks, MASK_BITS), np.uint64)
        return ComparisonMasks(
            masks, await self.share((blocks, DEALT_BITS), np.uint64), await self._narrow(blocks)
        )

    async def selection(self, blocks: int) -> tuple[np.ndarray, np.ndarray]:
        return await self._narrow(blocks), await self._narrow(blocks)

    async def third_share(self, blocks: int) -> np.ndarray:
        return await self._narrow(blocks)

    async def rotation(self, count: int, size: int) -> np.ndarray:
        return from_blocks(await self._narrow(blocks(count * size)), (count, size))

    async def triple(self, *shapes: tuple[int, ...]) -> list[np.ndarray]:
        all_three = (*shapes, np.broadcast_shapes(*shapes))
        return [from_blocks(await self._narrow(blocks(prod(shape))), shape) for shape in all_three]

    def wrap_mask(self, blocks: int) -> np.ndarray:
        return self._prg.draw((blocks,), np.uint64)

    async def wrap(self, blocks: int) -> np.ndarray:
        return await self.share((blocks, HIGH_WORDS), np.uint32)

    async def reading(self, blocks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        marks, sign = await self.share((blocks * BLOCK,), np.uint64), await self._narrow(blocks)
        if self._corrections is None:
            return marks, sign, self._prg.draw((2, blocks * BLOCK), np.uint64)
        return marks, sign, await self._corrections.receive_wide((2, blocks * BLOCK))

    def own(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self._prg.draw(shape, dtype)

    async def share(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        if self._corrections is None:
            return self._prg.draw(shape, dtype)
        return await self._corrections.receive(shape, dtype)

    async def _narrow(self, blocks: int) -> np.ndarray:
        if self._corrections is None:
            return self._prg.draw((blocks, BLOCK), np.uint32)
        return await self._corrections.receive_narrow(blocks * BLOCK)
