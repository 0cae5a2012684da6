"""Refuse what cannot fit in memory, before the system kills the process without a word."""

import ctypes
import os
import platform
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

from capc.errors import InputError

_ARENA_MAX = -8  # an option of glibc's mallopt


def check_room(needed: int, what: str, fix: str) -> None:
    if needed > (memory := _memory()):
        raise InputError(
            f"{what} would take {needed / 2**30:,.1f} GiB of memory, and this machine has "
            f"{memory / 2**30:,.1f} GiB. {fix}"
        )


def out_of_memory() -> str:
    """What to say where the system has refused memory that no check foresaw."""
    return (
        f"capc ran out of memory, of which it may use {_memory() / 2**30:,.1f} GiB here. Use fewer rows, "
        "columns, labels or queries, or give it more: raise `ulimit -v` or the container's limit."
    )


def spare_address_space() -> None:
    """`ulimit -v` counts what allocators only reserve: 1 GiB for Arrow's, and 64 MiB a thread for glibc's."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        return
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # The variable reaches the parties' processes. This one has read its own already.
    if "MALLOC_ARENA_MAX" not in os.environ and platform.libc_ver()[0] == "glibc":
        os.environ["MALLOC_ARENA_MAX"] = "2"
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 2)


@cache
def _memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's limit, or "max"
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return memory if limit == resource.RLIM_INFINITY else min(memory, limit)
