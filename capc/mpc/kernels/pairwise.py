"""The pairwise vote's kernels. Each wrapper checks its arrays' types and shapes before C sees them."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from capc.errors import InputError
from capc.mpc.kernels._compiled import ffi, lib

DEGREE = 2048
DEPTH, LEAVES, STOCK = 9, 512, 1 << 16
"""Of a tree, and the blocks that its leaves draw on."""
PATHS = ("plain", "avx2", "avx2 with vaes", "avx512")[: lib.best_path()]
"""Those that this processor has. The plain one is AES-NI, or ARMv8's cryptography extension."""
_C_TYPES = {"float64": "double"}

lib.use_path(len(PATHS))


def require_aes() -> None:
    if not PATHS:
        raise InputError(
            "the pairwise protocol needs a processor with AES instructions; use another host, or the dealer"
        )


def use_path(name: str) -> None:
    """For tests and benchmarks. All paths give the same messages."""
    lib.use_path(PATHS.index(name) + 1)


def _c(array: np.ndarray | None, dtype: DTypeLike, *shape: int) -> Any:
    require_aes()
    if array is None:
        return ffi.NULL
    if array.dtype != dtype or array.shape != shape or not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError("an array has the wrong type, shape or layout")
    name = _C_TYPES.get(array.dtype.name, f"{array.dtype.name}_t")
    return ffi.from_buffer(f"{name}[]", array)


def _out(array: np.ndarray) -> Any:
    return _c(array, array.dtype, *array.shape)


def stretch(keys: np.ndarray, nonce: int, start: int, words: int) -> np.ndarray:
    """(keys, words): AES in counter mode under each key k, from the block (`start`, `nonce` + k)."""
    blocks = -(-words // 2)
    out = np.empty((len(keys), 2 * blocks), np.uint64)
    lib.stretch(len(keys), _c(keys, np.uint64, len(keys), 2), nonce, start, blocks, 2 * blocks, 1, _out(out))
    return out[:, :words]


def columns(keys: np.ndarray, nonce: int, start: int, blocks: int) -> np.ndarray:
    """(2 · blocks, 128): the same, with a column for each of 128 keys."""
    out = np.empty((2 * blocks, 128), np.uint64)
    lib.stretch(128, _c(keys, np.uint64, 128, 2), nonce, start, blocks, 1, 128, _out(out))
    return out


def subset_parities(subsets: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """(subsets, columns). Each of the two has 128 columns of bits, 64 rows to a word."""
    folded = np.empty((128, 128), np.uint64)
    pointers = (
        _c(subsets, np.uint64, len(matrix), 128),
        _c(matrix, np.uint64, len(matrix), 128),
        _out(folded),
    )
    lib.fold_subsets(len(matrix), *(ffi.cast("uint64_t(*)[128]", each) for each in pointers))
    return np.bitwise_count(folded) & np.uint8(1)


def hash_blocks(keys: np.ndarray, blocks: np.ndarray, delta: np.ndarray | None) -> np.ndarray:
    """Pads of 32 bits, under one key for each LEAVES blocks: two rows with `delta`, and else one."""
    groups = len(keys)
    pads = np.empty((1 if delta is None else 2, groups * LEAVES), np.uint32)
    given = _c(keys, np.uint64, groups, 2), _c(blocks, np.uint64, groups * LEAVES, 2), _c(delta, np.uint64, 2)
    lib.hash_blocks(groups, *given, _out(pads))
    return pads


def _pads(sides: int, trees: int, width: int) -> np.ndarray:
    if width not in (0, 1, 4):
        raise ValueError("a pad has one or four words")
    return np.empty((sides if width else 1, trees * LEAVES, width or 4), np.uint32)


def _tree_inputs(trees: int, spent: np.ndarray, stock: np.ndarray) -> tuple[Any, Any]:
    return _c(spent, np.uint64, trees * DEPTH, 2), _c(stock, np.uint64, STOCK, 2)


def grow(
    keys: np.ndarray, firsts: np.ndarray, delta: np.ndarray, spent: np.ndarray, stock: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sender's message, and its pads (2, leaves, `width` words). Width 0 gives the unhashed blocks."""
    trees = len(keys)
    sums, pads = np.empty((trees * DEPTH, 2), np.uint64), _pads(2, trees, width)
    secret = _c(firsts, np.uint64, trees, 2), _c(delta, np.uint64, 2), *_tree_inputs(trees, spent, stock)
    lib.grow(trees, _c(keys, np.uint64, trees, 6), *secret, width, _out(sums), _out(pads))
    return sums, pads


def regrow(
    keys: np.ndarray, sums: np.ndarray, spent: np.ndarray, stock: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The receiver's random choices, and the pads that they choose (1, leaves, `width` words)."""
    trees = len(keys)
    choices, pads = np.empty(trees * LEAVES, np.uint8), _pads(1, trees, width)
    given = _c(keys, np.uint64, trees, 6), _c(sums, np.uint64, trees * DEPTH, 2)
    lib.regrow(trees, *given, *_tree_inputs(trees, spent, stock), width, _out(choices), _out(pads))
    return choices, pads


def _digit(share: np.ndarray, shift: int, bits: int, carry: np.ndarray) -> tuple[Any, ...]:
    count = len(share)
    if count % 2 or bits not in (3, 4) or not 0 <= shift < 28:
        raise ValueError("no such digit")
    return count, _c(share, np.uint32, count), shift, bits, _c(carry, np.uint8, count)


def ask_carry(share: np.ndarray, shift: int, bits: int, carry: np.ndarray, choices: np.ndarray) -> np.ndarray:
    flips = np.empty(len(share) // 2, np.uint8)
    lib.ask_carry(*_digit(share, shift, bits, carry), _c(choices, np.uint8, 4 * len(share)), _out(flips))
    return flips


def answer_carry(
    share: np.ndarray,
    shift: int,
    bits: int,
    carry: np.ndarray,
    flips: np.ndarray,
    pads: np.ndarray,
    fresh: np.ndarray,
) -> np.ndarray:
    count = len(share)
    tables = np.empty(count, np.uint16)
    given = _c(flips, np.uint8, count // 2), _c(pads, np.uint32, 2, 4 * count), _c(fresh, np.uint8, count)
    lib.answer_carry(*_digit(share, shift, bits, carry), *given, _out(tables))
    return tables


def read_carry(
    share: np.ndarray, shift: int, bits: int, carry: np.ndarray, pads: np.ndarray, tables: np.ndarray
) -> np.ndarray:
    count = len(share)
    out = np.empty(count, np.uint8)
    given = _c(pads, np.uint32, 4 * count), _c(tables, np.uint16, count)
    lib.read_carry(*_digit(share, shift, bits, carry), *given, _out(out))
    return out


def _roots() -> np.ndarray:
    """The root that splits each node's modulus. The last three levels' are in their transposed order."""
    angles = [np.array([np.pi / 4])]
    while len(angles[-1]) < DEGREE // 4:
        angles.append(np.column_stack([angles[-1] / 2, (angles[-1] + np.pi) / 2]).ravel())
    ordered = np.concatenate([[0], *angles[:7], *(level.reshape(128, -1).T.ravel() for level in angles[7:])])
    return np.concatenate([np.cos(ordered), np.sin(ordered)])


_ROOTS = _roots()


def small_from(random: np.ndarray) -> np.ndarray:
    small = np.empty(random.shape, np.int8)
    lib.small_from(random.size, _c(random, np.uint64, *random.shape), _out(small))
    return small


def add_ring_products(sums: np.ndarray, small: np.ndarray, public: np.ndarray) -> None:
    """Add to sums (secrets, publics, used) the first coefficients of each product, exactly modulo 2^52."""
    secrets, publics, used = sums.shape
    if used > DEGREE:
        raise ValueError("a tile is too wide")
    factors = _c(small, np.int8, secrets, DEGREE), _c(public, np.uint64, publics, DEGREE)
    spectra = np.empty((secrets, DEGREE))
    lib.add_ring_products(
        secrets, publics, used, *factors, _out(_ROOTS), _out(spectra), _c(sums, np.uint64, *sums.shape)
    )


def finish_rows(
    large: np.ndarray, small: np.ndarray, used: int, sums: np.ndarray | None = None
) -> np.ndarray:
    """Narrow shares (batch, rows, used). Each row has its own `small` with `sums`, and else its `large`."""
    batch, rows, _ = (large if sums is None else small).shape
    if used > DEGREE:
        raise ValueError("a tile is too wide")
    for_rows, for_batch = (batch, rows, DEGREE), (batch, DEGREE)
    shapes = (for_rows, for_batch) if sums is None else (for_batch, for_rows)
    shares = np.empty((batch, rows, used), np.uint32)
    factors = _c(large, np.uint64, *shapes[0]), _c(small, np.int8, *shapes[1])
    lib.finish_rows(
        batch, rows, used, *factors, _c(sums, np.uint64, *shares.shape), _out(_ROOTS), _out(shares)
    )
    return shares


def add_products(sums: np.ndarray, weights: np.ndarray, x: np.ndarray) -> None:
    """sums += weights @ x, for a batch of matrices, modulo 2^52."""
    (batch, rows, width), inner = sums.shape, weights.shape[2]
    factors = _c(weights, np.uint64, batch, rows, inner), _c(x, np.uint64, batch, inner, width)
    lib.add_products(batch, rows, inner, width, *factors, _c(sums, np.uint64, *sums.shape))


def packed_size(count: int, bits: int) -> int:
    """With the spare bytes that the kernels need."""
    if not 8 <= bits <= 56:
        raise ValueError("no such width")
    return -(-count * bits // 8) + 8


def pack_bits(words: np.ndarray, bits: int) -> np.ndarray:
    packed = np.zeros(packed_size(words.size, bits), np.uint8)
    lib.pack_bits(words.size, bits, _c(words, np.uint64, *words.shape), _out(packed))
    return packed


def unpack_bits(packed: np.ndarray, bits: int, shape: tuple[int, ...]) -> np.ndarray:
    words = np.empty(shape, np.uint64)
    lib.unpack_bits(words.size, bits, _c(packed, np.uint8, packed_size(prod(shape), bits)), _out(words))
    return words
