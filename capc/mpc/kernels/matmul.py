"""Matrix products modulo 2^44, truncated to the narrow ring.

Write a word as low + 2^32 · high. Modulo 2^48, w · x = w.low · x.low + 2^32 · (w.high · x.low +
w.low · x.high), and the bracket needs only 16 bits of each factor. So a product costs one 32-bit and
two 16-bit multiplications, which every vector unit has. A 64-bit one needs AVX-512.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from capc.mpc.kernels import kernel, reads, writes

ROWS, COLUMNS = 3, 8
"""The tile of results that stays in registers."""
_STEP = 3 * COLUMNS
"""A panel's 32-bit words for each inner index: the low halves spread to 64 bits, then the pairs."""


@kernel(writes("uint64", 1))
def prepare(weights: np.ndarray) -> None:
    """Repeat each weight's low 16 bits in its unused top, which makes the pair (high, low)."""
    for i in range(len(weights)):
        weights[i] = weights[i] & np.uint64(0xFFFFFFFFFFFF) | weights[i] << np.uint64(48)


@intrinsic
def _tile(context: Any, first: Any, second: Any, third: Any, panel: Any, tile: Any) -> Any:
    """Multiply three rows of prepared weights by a panel, into bits 16 to 47 of each result."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *rows, panel, tile = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        i16, i32, i64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
        longs, words = ir.VectorType(i64, COLUMNS), ir.VectorType(i32, COLUMNS)
        shorts = ir.VectorType(i16, 2 * COLUMNS)

        def pointer(array: Any, index: Any, stride: int, offset: int, kind: Any) -> Any:
            at = builder.add(builder.mul(index, i64(stride)), i64(offset))
            word = builder.gep(builder.bitcast(array.data, i32.as_pointer()), [at])
            return builder.bitcast(word, kind.as_pointer())

        def load(*where: Any) -> Any:
            return builder.load(pointer(*where), align=4)

        def splat(value: Any, kind: Any) -> Any:
            lane = builder.insert_element(kind(ir.Undefined), value, i32(0))
            return builder.shuffle_vector(lane, lane, words([0] * COLUMNS))

        def add_to(total: Any, term: Any) -> None:
            builder.store(builder.add(builder.load(total), term), total)

        low_half = longs([0xFFFFFFFF] * COLUMNS)
        lows = [cgutils.alloca_once_value(builder, longs(None)) for _ in rows]
        crosses = [cgutils.alloca_once_value(builder, shorts(None)) for _ in rows]
        with cgutils.for_range(builder, rows[0].nitems) as loop:
            x_low = builder.and_(load(panel, loop.index, _STEP, 0, longs), low_half)
            x_pair = load(panel, loop.index, _STEP, 2 * COLUMNS, shorts)
            for row, low, cross in zip(rows, lows, crosses, strict=True):
                w_low = builder.and_(splat(load(row, loop.index, 2, 0, i64), longs), low_half)
                w_pair = builder.bitcast(splat(load(row, loop.index, 2, 1, i32), words), shorts)
                add_to(low, builder.mul(w_low, x_low))
                add_to(cross, builder.mul(w_pair, x_pair))
        sixteen = words([16] * COLUMNS)
        for index, (low, cross) in enumerate(zip(lows, crosses, strict=True)):
            pairs = builder.bitcast(builder.load(cross), words)
            bracket = builder.shl(builder.add(pairs, builder.lshr(pairs, sixteen)), sixteen)
            top = builder.trunc(builder.lshr(builder.load(low), longs([16] * COLUMNS)), words)
            builder.store(builder.add(top, bracket), pointer(tile, i64(index), COLUMNS, 0, words), align=4)

    return types.void(first, second, third, panel, tile), generate


@kernel(reads("uint64", 3), reads("uint64", 3))
def product(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """(batch, rows, inner) prepared weights times (batch, inner, columns), less the 16 low bits."""
    batch, rows, inner = weights.shape
    columns = x.shape[2]
    out = np.empty((batch, rows, columns), np.uint32)
    panel, tile = np.zeros((inner, _STEP), np.uint32), np.empty((ROWS, COLUMNS), np.uint32)
    for b in range(batch):
        w = weights[b]
        for left in range(0, columns, COLUMNS):
            width = min(COLUMNS, columns - left)
            for i in range(inner):
                for j in range(width):
                    word = x[b, i, np.uint64(left + j)]
                    panel[i, 2 * j] = word
                    panel[i, 2 * COLUMNS + j] = word & np.uint64(0xFFFF) | word >> np.uint64(32) << np.uint64(
                        16
                    )
            for top in range(0, rows, ROWS):
                _tile(w[top], w[min(top + 1, rows - 1)], w[min(top + 2, rows - 1)], panel, tile)
                for i in range(min(ROWS, rows - top)):
                    for j in range(width):
                        out[b, np.uint64(top + i), np.uint64(left + j)] = tile[i, j]
    return out
