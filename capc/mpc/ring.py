"""The fixed-point format, and the two rings that shares live in."""

from math import prod

import numpy as np

FRACTION_BITS = 16
ONE = 1 << FRACTION_BITS

NARROW_BITS = 28
"""Activations, ballots and counts are shared modulo 2^28, in uint32 words."""
NARROW_MASK = (1 << NARROW_BITS) - 1

WEIGHT_BITS = 20
"""Weights are small, so they get more fractional bits. With 16, a ResNet's logits move by nearly 0.01."""
WEIGHT_ONE = 1 << WEIGHT_BITS

# A linear layer's products are taken modulo 2^(NARROW_BITS + WEIGHT_BITS) = 2^48, in uint64 words.

LIMIT = 1 << (NARROW_BITS - FRACTION_BITS - 2)
"""Activations stay below this in size, so that the difference of two still has the right sign."""

BLOCK = 64
"""Bit-sliced kernels take values in blocks of this many: one for each bit of a word."""


def encode(values: np.ndarray, fraction_bits: int = FRACTION_BITS) -> np.ndarray:
    """Real numbers as fixed-point words of the wide ring."""
    return np.rint(np.asarray(values, np.float64) * 2.0**fraction_bits).astype(np.int64).view(np.uint64)


def signed(words: np.ndarray, bits: int = NARROW_BITS) -> np.ndarray:
    """The two's complement value of each word's low bits."""
    half = 1 << (bits - 1)
    return ((words.astype(np.int64) + half) & (2 * half - 1)) - half


def blocks(count: int) -> int:
    return -(-count // BLOCK)


def to_blocks(words: np.ndarray) -> np.ndarray:
    """Any array as (blocks, 64), padded with zeros."""
    flat = np.ascontiguousarray(words).reshape(-1)
    if flat.size % BLOCK:
        flat = np.concatenate([flat, np.zeros(-flat.size % BLOCK, flat.dtype)])
    return flat.reshape(-1, BLOCK)


def from_blocks(words: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return words.reshape(-1)[: prod(shape)].reshape(shape)
