"""What lies between two parties, on loopback: a link that is slow or freezes, and an HTTP proxy."""

import asyncio
import base64
import socket
import time
from contextlib import AsyncExitStack, suppress

_PIECE = 1 << 14


async def _dial(address):
    host, _, port = address.rpartition(":")
    return await asyncio.open_connection(host, port, limit=_PIECE)


class Link(AsyncExitStack):
    """Forwards ports. All of its connections share `rate`, in bytes a second, in each direction."""

    def __init__(self, rate=float("inf"), buffer=None):
        """A small `buffer` stands for a real slow link's, where loopback's takes megabytes."""
        super().__init__()
        self.rate, self.carried, self.thawed = rate, 0, asyncio.Event()
        self._buffer, self._free, self._tasks = buffer, [0.0, 0.0], set()
        self.thawed.set()
        self.callback(lambda: [task.cancel() for task in self._tasks])

    async def to(self, address):
        """Gives the address that leads there. Frozen, it takes connections as a stopped process does."""

        async def destination(reader, writer):
            return await _dial(address)

        return await self._listen(destination)

    async def _listen(self, destination):
        async def connected(reader, writer):
            self._tasks.add(asyncio.current_task())
            with suppress(OSError, EOFError, asyncio.CancelledError):
                async with AsyncExitStack() as stack:
                    stack.callback(writer.close)
                    if far := await destination(reader, writer):
                        far_reader, far_writer = far
                        stack.callback(far_writer.close)
                        await asyncio.gather(
                            self._carry(reader, far_writer, 0), self._carry(far_reader, writer, 1)
                        )

        server = await asyncio.start_server(connected, "127.0.0.1", 0, limit=_PIECE)
        self.callback(server.close)
        if self._buffer:
            server.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._buffer)
        return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _carry(self, reader, writer, way):
        try:
            while data := await reader.read(_PIECE):
                self._free[way] = max(self._free[way], time.monotonic() - 0.02) + len(data) / self.rate
                await asyncio.sleep(self._free[way] - time.monotonic())
                await self.thawed.wait()
                self.carried += len(data)
                writer.write(data)
                await writer.drain()
        finally:
            writer.close()


class HttpProxy(Link):
    """It alone knows where `hosts` lead, so nobody reaches them without it. It refuses all others."""

    def __init__(self, hosts, login=None):
        super().__init__()
        self.hosts, self.login, self.asked = hosts, login, []

    async def start(self):
        async def destination(reader, writer):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            method, address, _ = first.split()
            headers = {name.lower(): value.strip() for name, value in (line.split(":", 1) for line in lines)}
            given = base64.b64decode(headers.get("proxy-authorization", "").removeprefix("Basic ")).decode()
            self.asked.append(address)
            status = 200 if method == "CONNECT" and address in self.hosts else 403
            status = status if given == (self.login or "") else 407
            try:
                far = await _dial(self.hosts[address]) if status == 200 else None
            except OSError:
                far, status = None, 502
            writer.write(f"HTTP/1.1 {status} Said the proxy\r\n\r\n".encode())
            return far

        return await self._listen(destination)
