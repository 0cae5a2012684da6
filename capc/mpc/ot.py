"""Correlated oblivious transfer: for each of its bits b, the receiver gets the sender's label ^ b · Δ.

128 base transfers (Chou and Orlandi 2015, in the prime-order group of Ed25519) are extended as in
Ishai, Kilian, Nissim and Petrank 2003. A receiver that deviates may learn Δ, and with it the
garbler's input. The tally allows for that: that input is a noised share, and has been paid for.

See docs/protocol.md, "The tally".
"""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from capc.errors import ProtocolError
from capc.mpc.channel import Channel
from capc.mpc.kernels import transpose
from capc.mpc.prg import SEED_BYTES, Prg
from capc.mpc.ring import blocks

SECURITY = 128
POINT_BYTES = 32


class CheckFailed(ProtocolError):
    """The other party cheated in a transfer. If it may try again and again, it collects bits of a secret."""


def random_scalar() -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(secrets.token_bytes(64))


def multiply_point(scalar: bytes, point: bytes) -> bytes:
    try:
        return sodium.crypto_scalarmult_ed25519_noclamp(scalar, point)
    except CryptoError:
        raise ProtocolError("an oblivious transfer's point is not in the group") from None


def _seed(index: int, offer: bytes, reply: bytes, point: bytes) -> bytes:
    return hashlib.sha256(b"capc base OT" + bytes([index]) + offer + reply + point).digest()[:SEED_BYTES]


class _Columns:
    """One stream for each base transfer. Each batch takes their next bits."""

    def __init__(self, seeds: list[bytes]) -> None:
        self._streams = [Prg(seed, "extension") for seed in seeds]

    def next(self, count: int) -> np.ndarray:
        return np.stack([stream.draw((blocks(count),), np.uint64) for stream in self._streams], 1)


@dataclass(frozen=True, eq=False)
class Receiver:
    """The evaluator. It sends the base transfers, and so holds both seeds of each."""

    zeros: _Columns
    ones: _Columns
    zeros_again: _Columns
    """The choices run ahead of the labels, and need not be kept meanwhile."""

    @classmethod
    async def start(cls, channel: Channel) -> Self:
        secret = random_scalar()
        offer = sodium.crypto_scalarmult_ed25519_base_noclamp(secret)
        channel.send(np.frombuffer(offer, np.uint8))
        shift = multiply_point(secret, offer)
        zeros, ones = [], []
        for index, reply in enumerate(map(bytes, await channel.receive((SECURITY, POINT_BYTES), np.uint8))):
            point = multiply_point(secret, reply)
            zeros.append(_seed(index, offer, reply, point))
            ones.append(_seed(index, offer, reply, sodium.crypto_core_ed25519_sub(point, shift)))
        return cls(_Columns(zeros), _Columns(ones), _Columns(zeros))

    def choose(self, channel: Channel, bits: np.ndarray) -> None:
        packed = np.zeros(8 * blocks(bits.size), np.uint8)
        packed[: -(-bits.size // 8)] = np.packbits(bits.reshape(-1), bitorder="little")
        channel.send(self.zeros.next(bits.size) ^ self.ones.next(bits.size) ^ packed.view(np.uint64)[:, None])

    def labels(self, count: int) -> np.ndarray:
        """For each batch of choices, in their order."""
        return transpose(self.zeros_again.next(count)).reshape(-1, 2)[:count]


@dataclass(frozen=True, eq=False)
class Sender:
    """The garbler. The bits of Δ are its choices in the base transfers."""

    delta: np.ndarray = field(repr=False)
    columns: _Columns

    @classmethod
    async def start(cls, channel: Channel) -> Self:
        delta = new_delta()
        offer = bytes(await channel.receive((POINT_BYTES,), np.uint8))
        if not sodium.crypto_core_ed25519_is_valid_point(offer):
            raise ProtocolError("an oblivious transfer's point is not in the group")
        scalars, replies = [random_scalar() for _ in range(SECURITY)], []
        for scalar, choice in zip(scalars, bits_of(delta), strict=True):
            point = sodium.crypto_scalarmult_ed25519_base_noclamp(scalar)
            replies.append((point, sodium.crypto_core_ed25519_add(point, offer))[choice])
        channel.send(np.frombuffer(b"".join(replies), np.uint8))
        await channel.flush()
        seeds = [_seed(i, offer, replies[i], multiply_point(scalars[i], offer)) for i in range(SECURITY)]
        return cls(delta, _Columns(seeds))

    async def labels(self, channel: Channel, count: int) -> np.ndarray:
        """The label that stands for 0, for each of the receiver's bits."""
        choices = await channel.receive((blocks(count), SECURITY), np.uint64)
        columns = self.columns.next(count) ^ choices * bits_of(self.delta)
        return transpose(columns).reshape(-1, 2)[:count]


def new_delta() -> np.ndarray:
    delta = np.frombuffer(secrets.token_bytes(SECURITY // 8), np.uint64).copy()
    # Point and permute: a wire's two labels must differ in their last bit.
    delta[0] |= np.uint64(1)
    return delta


def bits_of(delta: np.ndarray) -> np.ndarray:
    return np.unpackbits(delta.view(np.uint8), bitorder="little")
