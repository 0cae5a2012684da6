"""The ring in which a round's counts are shared, on the wire and on disk."""

from dataclasses import dataclass
from math import prod

import numpy as np

from capc.mpc.channel import Channel
from capc.mpc.ring import NARROW_BITS, from_blocks, to_blocks


@dataclass(frozen=True)
class Words:
    bits: int
    dtype: np.dtype

    def to_bytes(self, words: np.ndarray) -> bytes:
        """Without the spare high bits, which no mask covers."""
        return (words.astype(self.dtype) & self.dtype.type((1 << self.bits) - 1)).tobytes()

    def from_bytes(self, content: bytes, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(content, self.dtype).reshape(shape)

    def send(self, channel: Channel, words: np.ndarray) -> None:
        if self.bits == NARROW_BITS:
            channel.send_narrow(to_blocks(words))
        else:
            channel.send(words)

    async def receive(self, channel: Channel, shape: tuple[int, ...]) -> np.ndarray:
        if self.bits == NARROW_BITS:
            return from_blocks(await channel.receive_narrow(prod(shape)), shape)
        return await channel.receive(shape, self.dtype)


NARROW, WHOLE = Words(NARROW_BITS, np.dtype("<u4")), Words(64, np.dtype("<u8"))
