"""The bit-matrix transposition of OT extension."""

import numpy as np

from capc.mpc.kernels import kernel, reads


@kernel(reads("uint64", 2))
def transpose(rows: np.ndarray) -> np.ndarray:
    """128 rows of 64 · n bits, as 64 · n labels of 128 bits."""
    labels, square = np.empty((64 * rows.shape[1], 2), np.uint64), np.empty(64, np.uint64)
    for block in range(rows.shape[1]):
        for half in range(2):
            for i in range(64):
                square[i] = rows[64 * half + i, block]
            step, mask = 32, np.uint64(0xFFFFFFFF)
            while step:
                for group in range(0, 64, 2 * step):
                    for i in range(group, group + step):
                        moved = (square[i] >> np.uint64(step) ^ square[i + step]) & mask
                        square[i + step] ^= moved
                        square[i] ^= moved << np.uint64(step)
                step //= 2
                mask ^= mask << np.uint64(step)
            for i in range(64):
                labels[64 * block + i, half] = square[i]
    return labels
