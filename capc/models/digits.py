"""A float32 as two fixed-point digits that keep its order, so that a secret comparison with it is exact.

One word cannot do that. A tree's threshold is often a value of the data, or lies a last place from one.
"""

import numpy as np

LOW_BITS = 22
LOW_UNIT = 2.0**-13
"""Eight last places of the ring, so that a layer's rounding and noise cannot turn one digit into the next."""
LARGEST = 256
"""Neither digit is larger in size."""

_SMALLEST = int(np.float32(2.0**-64).view(np.int32))
_LAST_RANK = (LARGEST << LOW_BITS) - 1


def digits(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The high digit, a whole number, and the low one, of each value's rank among the float32s.

    Sizes below 2^-64 share a rank, though not with zero, and so do those above 2^64.
    """
    with np.errstate(over="ignore"):
        x = np.asarray(x, np.float32)
    rank = (np.abs(x).view(np.int32) - _SMALLEST).clip(1, _LAST_RANK) * np.sign(x).astype(np.int32)
    high, low = np.divmod(rank, 1 << LOW_BITS)
    return high.astype(np.float32), (low * LOW_UNIT - LARGEST).astype(np.float32)


def split(x: np.ndarray, zero_is_empty: bool) -> np.ndarray:
    """Along the last axis: the flags of the empty values, the high digits, and the low ones."""
    empty = np.isnan(x) | (zero_is_empty & (x == 0))
    return np.concatenate([empty, *digits(np.where(empty, 0, x))], -1, dtype=np.float32)


def bounds(inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that `split` can give."""
    return np.repeat([0.0, -LARGEST, -LARGEST], inputs), np.repeat([1.0, LARGEST, LARGEST], inputs)
