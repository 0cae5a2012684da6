"""Ring words in no more bits than the wire needs."""

import numpy as np

from capc.mpc.kernels import VALUES, kernel, reads


@kernel(VALUES)
def pack(values: np.ndarray) -> np.ndarray:
    """64 values in 56 words: the last eight travel in the spare top nibbles of the others."""
    packed = np.empty((len(values), 56), np.uint32)
    for block in range(len(values)):
        source, target = values[block], packed[block]
        for i in range(56):
            target[i] = source[i] & 0xFFFFFFF
        for nibble in range(7):
            for lane in range(8):
                target[8 * nibble + lane] |= np.uint32(source[56 + lane] >> np.uint32(4 * nibble) << 28)
    return packed


@kernel(VALUES)
def unpack(packed: np.ndarray) -> np.ndarray:
    values = np.empty((len(packed), 64), np.uint32)
    for block in range(len(packed)):
        source, target = packed[block], values[block]
        for i in range(56):
            target[i] = source[i] & 0xFFFFFFF
        for lane in range(8):
            value = 0
            for nibble in range(7):
                value |= source[8 * nibble + lane] >> 28 << 4 * nibble
            target[56 + lane] = value
    return values


@kernel(reads("uint64", 1))
def split(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.empty(len(words), np.uint32), np.empty(len(words), np.uint16)
    for i in range(len(words)):
        low[i], high[i] = words[i], words[i] >> np.uint64(32)
    return low, high


@kernel(reads("uint32", 1), reads("uint16", 1))
def join(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    words = np.empty(len(low), np.uint64)
    for i in range(len(low)):
        words[i] = np.uint64(low[i]) | np.uint64(high[i]) << np.uint64(32)
    return words
