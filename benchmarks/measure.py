"""What a benchmark reports, and how it reads a party's use of the machine."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil


@dataclass(frozen=True, kw_only=True)
class Figures:
    engine: str
    """With its configuration."""
    seconds: float
    cpu_seconds: float
    """Over all parties."""
    bytes: int
    """In all directions, the dealer's included."""
    round_trips: int
    peak_bytes: int
    """The resident memory of the largest party."""
    decisions: np.ndarray | None = None
    """To compare with `Workload.decisions`."""
    noise: float = 0.0
    """The deviation of the noise on each count behind those decisions."""


class NotRun(Exception):
    """An engine is absent, or cannot run this workload. The text says which."""


def cpu_seconds(pids: Iterable[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def peak_bytes(pids: Iterable[int]) -> int:
    """The high-water mark on Linux, and the present size elsewhere."""

    def peak(pid: int) -> int:
        status = Path(f"/proc/{pid}/status")
        if not status.exists():
            return psutil.Process(pid).memory_info().rss
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) << 10

    return max(map(peak, pids))
