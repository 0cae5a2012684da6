"""For an answerer that lets nothing in: the guardian carries a querier's connection to it, byte for byte.

What it carries is the ordinary TLS connection between the two pinned certificates. So the guardian can
neither read it nor stand in for either end, and there is no handshake of our own.

See docs/protocol.md, "Links".
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from capc.errors import CapcError, PeerFailed, Refused
from capc.mpc.channel import Channel
from capc.net.client import Peer
from capc.net.loop import until_first
from capc.net.server import Call, Routes

MAX_TUNNELS = 16
"""From one querier to one answerer."""
_PIECE_BYTES = 1 << 20
_ANSWER_SECONDS, _REDIAL_SECONDS, _HEARTBEAT_SECONDS = 5, 0.5, 10
_HEARTBEAT = "-"


@dataclass(frozen=True)
class _Tunnel:
    querier: str
    answerer: str
    far_end: asyncio.Future[Channel]
    closed: asyncio.Event


class Switchboard:
    """The guardian's part."""

    def __init__(self) -> None:
        self._lines: dict[str, asyncio.Queue[str]] = {}
        self._tunnels: dict[str, _Tunnel] = {}
        self.routes: Routes = {
            "Listen": ("answerer", self.listen),
            "Dial": ("querier", self.dial),
            "Accept": ("answerer", self.accept),
        }

    async def listen(self, call: Call) -> None:
        name, line = call.caller.name, asyncio.Queue[str]()
        self._lines[name] = line
        for key, tunnel in self._tunnels.items():
            if tunnel.answerer == name and not tunnel.far_end.done():
                line.put_nowait(key)
        try:
            # A newer line of the same answerer ends this one.
            while self._lines.get(name) is line:
                key = _HEARTBEAT
                with suppress(TimeoutError):
                    key = await asyncio.wait_for(line.get(), _HEARTBEAT_SECONDS)
                await call.channel.write_frame([memoryview(key.encode())])
        finally:
            if self._lines.get(name) is line:
                del self._lines[name]

    async def dial(self, call: Call) -> None:
        pair = querier, answerer = call.caller.name, call.round_id
        mine = [tunnel for tunnel in self._tunnels.values() if (tunnel.querier, tunnel.answerer) == pair]
        if len(mine) >= MAX_TUNNELS:
            raise Refused(f"{querier} has {MAX_TUNNELS} connections to that answerer already")
        key, far_end = secrets.token_hex(16), asyncio.get_running_loop().create_future()
        tunnel = self._tunnels[key] = _Tunnel(querier, answerer, far_end, asyncio.Event())
        try:
            if answerer in self._lines:
                self._lines[answerer].put_nowait(key)
            # For one that is connected but frozen, the querier's own deadline holds.
            while not (await asyncio.wait([far_end], timeout=_ANSWER_SECONDS))[0]:
                if answerer not in self._lines:
                    raise PeerFailed("that answerer is not connected to the guardian")
            far = far_end.result()
            await until_first(_carry(call.channel, far), _carry(far, call.channel), tunnel.closed.wait())
        finally:
            del self._tunnels[key]
            tunnel.closed.set()

    async def accept(self, call: Call) -> None:
        tunnel = self._tunnels.get(call.round_id)
        if tunnel is None or tunnel.answerer != call.caller.name or tunnel.far_end.done():
            raise Refused("nobody is dialling you under that key")
        tunnel.far_end.set_result(call.channel)
        try:
            await tunnel.closed.wait()
        finally:
            tunnel.closed.set()


async def _carry(source: Channel, sink: Channel) -> None:
    while frame := await source.read_frame():
        await sink.write_frame([frame])


async def _splice(
    guardian: Peer, method: str, key: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def outwards(channel: Channel) -> None:
        while data := await reader.read(_PIECE_BYTES):
            await channel.write_frame([memoryview(data)])

    async def inwards(channel: Channel) -> None:
        while frame := await channel.read_frame():
            writer.write(frame)
            await writer.drain()

    # The connection inside notices the break, and its calls report it.
    try:
        with suppress(CapcError, OSError, RuntimeError):
            async with guardian.pipe(method, key) as channel:
                await until_first(outwards(channel), inwards(channel))
    finally:
        writer.close()


async def entrance(guardian: Callable[[], Peer], answerer: str, socket: Path) -> asyncio.Server:
    """The querier's part: whatever connects to this Unix socket reaches the answerer."""

    def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Awaitable[None]:
        return _splice(guardian(), "Dial", answerer, reader, writer)

    return await asyncio.start_unix_server(connected, str(socket), limit=_PIECE_BYTES)


async def answer_dials(guardian: Callable[[], Peer], socket: Path) -> None:
    """The answerer's part, for ever: join each relayed connection to its own server's Unix socket."""

    async def accept(key: str) -> None:
        with suppress(OSError):
            streams = await asyncio.open_unix_connection(str(socket), limit=_PIECE_BYTES)
            await _splice(guardian(), "Accept", key, *streams)

    async with asyncio.TaskGroup() as tunnels:
        while True:
            with suppress(CapcError):
                async with guardian().pipe("Listen") as line:
                    while frame := await line.read_frame():
                        if (key := bytes(frame).decode("ascii", "replace")).isalnum():
                            tunnels.create_task(accept(key))
            await asyncio.sleep(_REDIAL_SECONDS)
