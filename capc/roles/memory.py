"""A round frees and allocates megabytes every millisecond. Tell glibc to keep them until it is over."""

import ctypes
import gc
import platform
from functools import cache
from typing import Any

from capc.roles.rounds import OpenRounds

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed() -> None:
    """Fresh pages from the system would cost a sixth of a round's time."""
    if libc := _glibc():
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 256 << 20)


def release() -> None:
    gc.collect()
    if libc := _glibc():
        libc.malloc_trim(0)


def settle() -> None:
    """What a service has loaded by now stays for good, so the collector need not look at it again."""
    release()
    gc.freeze()
    keep_freed()


class IdleRelease:
    """Releases only after a whole tick with no round, so that rounds in a row keep their memory."""

    def __init__(self) -> None:
        self._released = self._seen = 0

    def tick(self, rounds: OpenRounds[Any]) -> None:
        if not rounds and self._released != self._seen == rounds.begun:
            self._released = self._seen
            release()
        self._seen = rounds.begun
