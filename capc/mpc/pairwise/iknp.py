"""Extend the base transfers (Ishai, Kilian, Nissim and Petrank 2003), with SoftSpokenOT's check (Roy 2022).

The receiver's block of a row is the sender's, XOR Δ where it chose 1. A receiver that cheats can test bits
of Δ, at even odds for each, so a failed check must end the use of that Δ.
See docs/pairwise.md, "Transfers".
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from capc.mpc.channel import Channel
from capc.mpc.kernels import pairwise as kernels
from capc.mpc.kernels import transpose
from capc.mpc.ot import SECURITY, CheckFailed, bits_of, new_delta
from capc.mpc.pairwise import base_ot
from capc.mpc.prg import SEED_BYTES, Prg, new_seed

_SPARE = 2
"""Words of 64 rows. Their random choices hide what the check would tell of the others."""


class _Streams:
    """One stream for each key and lane. No stretch of it is given twice."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys, self._used = keys, Counter[int]()

    def next(self, lane: int, words: int) -> np.ndarray:
        start, blocks = self._used[lane], -(-words // 2)
        self._used[lane] += blocks
        return kernels.columns(self._keys, lane * SECURITY, start, blocks)[:words]


def _subsets(seed: bytes, words: int) -> np.ndarray:
    """128 random subsets of the rows. Of the spare rows, subset k has row k alone."""
    subsets = Prg(seed, "subsets").draw((words + _SPARE, SECURITY), np.uint64)
    subsets[words:] = np.packbits(np.eye(SECURITY, dtype=bool), axis=1, bitorder="little").view(np.uint64).T
    return subsets


@dataclass(frozen=True, eq=False)
class Sender:
    delta: np.ndarray = field(repr=False)
    streams: _Streams

    @classmethod
    async def start(cls, link: Channel, session: bytes) -> Self:
        delta = new_delta()
        return cls(delta, _Streams(await base_ot.receive(link, session, bits_of(delta))))

    async def extend(self, link: Channel, lane: int, words: int) -> np.ndarray:
        """Its blocks (64 · words, 2), once the receiver has shown that each row has one choice."""
        matrix, delta = self.streams.next(lane, words + _SPARE), bits_of(self.delta)
        matrix ^= await link.receive(matrix.shape, np.uint64) * delta
        # Only now, when the receiver is bound to its matrix.
        seed = new_seed()
        link.send(np.frombuffer(seed, np.uint8))
        await link.flush()
        own = kernels.subset_parities(_subsets(seed, words), matrix)
        told = await link.receive((SECURITY + 1, SECURITY // 8), np.uint8)
        *of_columns, of_choices = np.unpackbits(told, axis=1)
        if (own ^ of_columns ^ np.outer(of_choices, delta)).any():
            raise CheckFailed("the oblivious transfers fail their consistency check")
        return transpose(matrix[:words]).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class Receiver:
    zeros: _Streams
    ones: _Streams

    @classmethod
    async def start(cls, link: Channel, session: bytes) -> Self:
        return cls(*map(_Streams, await base_ot.send(link, session)))

    async def extend(self, link: Channel, lane: int, choices: np.ndarray) -> np.ndarray:
        """Its blocks (64 · words, 2), for choices that are packed into words."""
        words, spare = len(choices), Prg(new_seed(), "spare").draw((_SPARE,), np.uint64)
        choices = np.concatenate([choices, spare])[:, None]
        matrix, message = self.zeros.next(lane, len(choices)), self.ones.next(lane, len(choices))
        message ^= matrix
        message ^= choices
        link.send(message)
        subsets = _subsets(bytes(await link.receive((SEED_BYTES,), np.uint8)), words)
        of_choices = np.bitwise_count(np.bitwise_xor.reduce(subsets & choices)) & np.uint8(1)
        link.send(np.packbits(np.vstack([kernels.subset_parities(subsets, matrix), of_choices]), axis=1))
        return transpose(matrix[:words]).reshape(-1, 2)
