"""The standard gRPC health service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from capc.errors import InputError

READY = "ready"
"""The service to ask for whether rounds are taken. The empty name only says that the process is alive."""


class Health:
    def __init__(self) -> None:
        self._servicer = health.aio.HealthServicer()
        self._ready: bool | None = None
        self.handlers: list[Any] = []
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, self)

    # The generated code takes this object for a server, so that real ones can share the handlers.
    def add_generic_rpc_handlers(self, handlers: Any) -> None:
        self.handlers += handlers

    def add_registered_method_handlers(self, *_: Any) -> None:
        pass

    async def set_ready(self, ready: bool) -> None:
        if ready != self._ready:
            self._ready, states = ready, health_pb2.HealthCheckResponse
            await self._servicer.set(READY, states.SERVING if ready else states.NOT_SERVING)

    @asynccontextmanager
    async def in_plaintext(self, address: str) -> AsyncIterator[None]:
        """For Kubernetes, whose probes hold no certificate."""
        server = grpc.aio.server(
            handlers=self.handlers, options=[("grpc.so_reuseport", 0)], maximum_concurrent_rpcs=64
        )
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            raise InputError(f"cannot listen on {address}; free the port, or change `health`") from None
        await server.start()
        try:
            yield
        finally:
            await server.stop(None)
