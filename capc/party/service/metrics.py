"""Prometheus metrics. They hold only what the consortium's members may know."""

from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client as prometheus

from capc.errors import InputError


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
