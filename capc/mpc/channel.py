"""An ordered stream of arrays between two parties.

Both ends know every array's shape, so the stream holds raw words and no lengths. What a party sends
is held back until it has to wait: a protocol written as a series of exchanges then travels in half
as many frames.
"""

import asyncio
from abc import ABC, abstractmethod
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from capc.errors import ProtocolError
from capc.mpc import kernels
from capc.mpc.ring import BLOCK, blocks

FRAME_BYTES = 1 << 21
_ALIGN = 8


class Channel(ABC):
    def __init__(self) -> None:
        self.sent = self.received = self.round_trips = 0
        self._outbox: list[memoryview] = []
        self._inbox = memoryview(b"")
        self._writing: asyncio.Task[None] | None = None

    @abstractmethod
    async def write_frame(self, parts: list[memoryview]) -> None: ...

    @abstractmethod
    async def read_frame(self) -> memoryview | None:
        """The next frame, or None once the other side has finished."""

    def send(self, array: np.ndarray) -> None:
        """Queue an array. The caller must not change it afterwards."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self._outbox.append(data)
        if len(data) % _ALIGN:
            self._outbox.append(memoryview(bytes(-len(data) % _ALIGN)))

    async def receive(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        count = prod(shape)
        missing = count * np.dtype(dtype).itemsize
        missing += -missing % _ALIGN
        pieces = []
        while missing:
            if not self._inbox:
                await self._refill()
            pieces.append(self._inbox[:missing])
            self._inbox = self._inbox[missing:]
            missing -= len(pieces[-1])
        return np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), dtype, count).reshape(shape)

    def send_narrow(self, words: np.ndarray) -> None:
        """Send (blocks, 64) words of the narrow ring, at 28 bits each."""
        self.send(kernels.pack(words))

    async def receive_narrow(self, count: int) -> np.ndarray:
        return kernels.unpack(await self.receive((blocks(count), BLOCK * 7 // 8), np.uint32))

    def send_wide(self, words: np.ndarray) -> None:
        """Send words of the wide ring, at 48 bits each."""
        for part in kernels.split(words.reshape(-1)):
            self.send(part)

    async def receive_wide(self, shape: tuple[int, ...]) -> np.ndarray:
        low = await self.receive((prod(shape),), np.uint32)
        return kernels.join(low, await self.receive(low.shape, np.uint16)).reshape(shape)

    async def flush(self) -> None:
        self._start_writing()
        if self._writing:
            await self._writing

    async def flush_if_full(self) -> None:
        """For a party that only sends. Each frame has a cost, so small arrays wait for company."""
        if sum(map(len, self._outbox)) >= FRAME_BYTES // 2:
            await self.flush()

    async def finish(self) -> None:
        """Send what is queued, and refuse anything that the protocol did not read."""
        await self.flush()
        if self._inbox:
            raise ProtocolError("a message is longer than the protocol allows")

    def abandon(self) -> None:
        if self._writing:
            self._writing.cancel()

    async def _refill(self) -> None:
        self.round_trips += bool(self._outbox)
        # Writing goes on beside reading, or two full windows would wait for each other.
        self._start_writing()
        frame = await self.read_frame()
        if not frame:
            raise ProtocolError("a stream ended before the protocol did")
        if len(frame) % _ALIGN:
            raise ProtocolError("a frame ends in the middle of a word")
        self.received += len(frame)
        self._inbox = frame

    def _start_writing(self) -> None:
        if self._outbox:
            self._writing = asyncio.create_task(self._write(self._writing, self._outbox))
            # A failed write also fails the next read or flush, which reports it.
            self._writing.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._outbox = []

    async def _write(self, earlier: asyncio.Task[None] | None, parts: list[memoryview]) -> None:
        if earlier:
            await earlier
        frame: list[memoryview] = []
        room = FRAME_BYTES
        for part in parts:
            self.sent += len(part)
            for at in range(0, len(part), FRAME_BYTES):
                piece = part[at : at + FRAME_BYTES]
                # An array that fits in one frame is not split, so the reader need not copy it.
                if len(piece) > room:
                    await self.write_frame(frame)
                    frame, room = [], FRAME_BYTES
                frame.append(piece)
                room -= len(piece)
        if frame:
            await self.write_frame(frame)
