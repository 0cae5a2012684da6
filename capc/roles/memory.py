"""Give a finished round's memory back to the system. glibc would keep it."""

import ctypes
import gc
import platform


def release() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
