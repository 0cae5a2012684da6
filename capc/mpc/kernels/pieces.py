"""The kernels that read a table of cubics. Each wrapper checks its arrays' shapes before C sees them."""

from typing import Any

import numpy as np

from capc.mpc.kernels import _blockwise, _pointer
from capc.mpc.kernels._compiled import lib

read_share = _blockwise(lib.read_share)


def _rows(*arrays: np.ndarray) -> list[Any]:
    if len({len(array) for array in arrays}) > 1:
        raise ValueError("the arrays have different numbers of blocks")
    return [_pointer(array, rows=True) for array in arrays]


def _table(cubics: np.ndarray) -> Any:
    return _pointer(cubics.reshape(64, 4), rows=True)


def sum_cubics(cubics: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """(blocks, powers, 64), for marks (blocks, 64)."""
    sums = np.empty((len(marks), 4, 64), np.int32)
    lib.sum_cubics(len(marks), _table(cubics), *_rows(marks, sums))
    return sums


def add_terms(
    cubics: np.ndarray, shift: int, unit: float, c: np.ndarray, marks: np.ndarray, *masks: np.ndarray
) -> None:
    """To the narrow masks (blocks, 64) and the wide ones (blocks, 128), in place."""
    lib.read_terms(len(c), shift, unit, _table(cubics), *_rows(c, marks, *masks))


def deal_reading(shift: int, v: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sign and the powers. The querier's `marks` become the answerer's."""
    sign, powers = np.empty_like(v), np.empty((len(v), 128), np.uint64)
    lib.deal_reading(len(v), shift, *_rows(v, marks, sign, powers))
    return sign, powers
