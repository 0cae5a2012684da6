"""Announce each phase of a simulation, and time it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from capc.mechanisms import Cost
from capc.progress import Progress


class Clock:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._started = progress, time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase may recur, and its times add up."""
        self._progress(name, 0, 1)
        started = self.elapsed()
        yield
        self._seconds[name] += self.elapsed() - started
        self._progress(name, 1, 1)

    def share(self, name: str, index: int, count: int) -> Progress:
        """Report one of `count` equal steps as its part of the phase."""
        return lambda _, done, total: self._progress(name, index * total + done, count * total)

    def cost(self, name: str) -> Cost:
        return Cost(self._seconds[name])

    def elapsed(self) -> float:
        return time.perf_counter() - self._started
