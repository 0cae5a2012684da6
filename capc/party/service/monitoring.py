"""The standard gRPC health service, and Prometheus metrics that hold only what all members may know."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
import prometheus_client as prometheus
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


class ServiceMetrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"capc_{name}", meaning, labels, registry=registry)

        self.ready = gauge("ready", "1 while this party takes rounds.")
        self.cap = gauge("epsilon_cap", "The consortium's cap.")
        self.spent = gauge("epsilon_spent", "What an answerer's people have lost so far.", "answerer")
        self._members: set[str] = set()
        self._expiry = gauge("certificate_expiry_timestamp_seconds", "When a certificate expires.", "member")
        self._calls = prometheus.Counter(
            "capc_calls", "Calls answered.", ["method", "caller", "outcome"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "capc_call_seconds",
            "How long calls took.",
            ["method"],
            buckets=(0.01, 0.1, 1, 10, 60, 600),
            registry=registry,
        )

    def observe(self, method: str, caller: str, outcome: str, seconds: float) -> None:
        self._calls.labels(method, caller, outcome).inc()
        self._seconds.labels(method).observe(seconds)

    def set_expiries(self, expiries: dict[str, float]) -> None:
        # A member that has left must not set off an alert.
        for gone in self._members - expiries.keys():
            self._expiry.remove(gone)
        self._members = set(expiries)
        for member, expiry in expiries.items():
            self._expiry.labels(member).set(expiry)

    @contextmanager
    def exposed(self, address: str) -> Iterator[None]:
        host, _, port = address.rpartition(":")
        try:
            server, _ = prometheus.start_http_server(int(port), host.strip("[]"), self._registry)
        except OSError as error:
            raise InputError(f"cannot listen on {address}: {error.strerror}; change `metrics`") from None
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()
