"""Serve a guardian or an answerer, for a simulation and a deployment alike."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from capc.net import relay
from capc.net.identity import Identity
from capc.net.roster import Roster
from capc.net.server import Observer, serve
from capc.roles.answerer import Answerer
from capc.roles.guardian import Guardian


@asynccontextmanager
async def hosting(
    role: Guardian | Answerer,
    identity: Identity,
    roster: Roster,
    listen: str | None,
    *,
    handlers: Sequence[Any] = (),
    observe: Observer | None = None,
    grace: float | None = None,
) -> AsyncIterator[int]:
    """Gives the port. With no `listen`, the answerer is reached through the guardian, and the port is 0.

    `handlers` are further gRPC handlers. At the end, calls under way get `grace` seconds.
    """
    async with AsyncExitStack() as stack:
        tasks, address, upstream = [], listen, None
        if isinstance(role, Answerer):
            upstream = role.directory.guardian
            stack.push_async_callback(role.directory.close)
            stack.push_async_callback(role.contributor.close)
            tasks.append(asyncio.create_task(role.reconciler.keep_in_step()))
            if listen is None:
                socket = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="capc-")), "socket")
                tasks.append(asyncio.create_task(relay.answer_dials(role.directory.guardian, socket)))
                address = f"unix:{socket}"
        stack.push_async_callback(_cancel, tasks)
        assert address is not None
        server, port = await serve(
            role.service, role.routes, identity, roster, address, handlers, observe, upstream
        )
        stack.push_async_callback(server.stop, grace)
        yield port if listen else 0


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
