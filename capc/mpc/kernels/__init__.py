"""Compiled loops over ring words and bit planes. Each is compiled on first import, and cached."""

from collections.abc import Callable
from typing import Any

from numba import njit, types


def reads(dtype: str, axes: int) -> Any:
    """The type of an argument that a kernel only reads, such as a received message."""
    return types.Array(getattr(types, dtype), axes, "C", readonly=True)


def writes(dtype: str, axes: int) -> Any:
    return types.Array(getattr(types, dtype), axes, "C")


FLAG = types.boolean
VALUES = reads("uint32", 2)
"""(blocks, 64) words of the narrow ring."""
BITS = reads("uint64", 1)
"""(blocks,): one bit for each value."""
PLANES = reads("uint64", 2)
"""(blocks, planes): several bits for each value."""


def kernel(*arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return njit(arguments, cache=True, nogil=True, error_model="numpy")


inline = njit(inline="always", error_model="numpy")
