"""From the records' vectors to integers whose size is proven. All of a sum's ε rests on this file.

See docs/protocol.md, "Sum rounds".
"""

from math import isqrt

import numpy as np

from capc.mechanisms.sums import UNIT
from capc.sums.question import Parts

_SIDE = isqrt(UNIT)
_MARGIN = 1 - 2.0**-20
"""So that floating point's errors never make a vector fail the exact check."""
_COARSE = 64
_MOST = UNIT // _COARSE


def clip(parts: Parts, rows_of_person: np.ndarray, form: str) -> Parts:
    """Whole numbers, such that each record's vector has a norm of at most UNIT / `rows_of_person`.

    So a person's records together have at most UNIT. A record that is not finite gives zeros.
    """
    parts = [(np.asarray(left, np.float64), np.asarray(right, np.float64)) for left, right in parts]
    if form == "nonnegative":
        parts = [(np.maximum(left, 0), np.maximum(right, 0)) for left, right in parts]
    if form == "square":
        parts = [(left, left) for left, _ in parts]
    whole = _rounded(parts, rows_of_person)
    wrong = ~within_bound(whole, rows_of_person)
    for left, right in whole:
        left[wrong] = right[wrong] = 0
    return whole


def _squares(factor: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", factor, factor)


def _rounded(parts: Parts, rows_of_person: np.ndarray) -> Parts:
    norms = np.sqrt([[_squares(left), _squares(right)] for left, right in parts])
    sizes = norms.prod(axis=1)
    shares = sizes / np.maximum(1, np.sqrt(np.square(sizes).sum(axis=0))) / rows_of_person
    # A part's two factors get the same length, which keeps the most digits.
    lengths = _MARGIN * _SIDE * np.sqrt(shares)[:, None]
    scales = np.where(norms == 0, 0, lengths / norms)[..., None]
    return [
        (np.trunc(left * to_left), np.trunc(right * to_right))
        for (left, right), (to_left, to_right) in zip(parts, scales, strict=True)
    ]


def within_bound(whole: Parts, rows_of_person: np.ndarray) -> np.ndarray:
    """For each record, whether Σ n‖left‖² · n‖right‖² ≤ UNIT², in integers that are only ever rounded up."""
    fits, used = np.ones(len(rows_of_person), bool), np.zeros(len(rows_of_person), np.int64)
    for pair in whole:
        # Doubles hold whole numbers exactly below 2^53, and anything larger fails here, as NaN does.
        squares = np.array([_squares(factor) * rows_of_person for factor in pair])
        fits &= (squares <= UNIT).all(axis=0)
        coarse = -(-np.where(fits, squares, 0).astype(np.int64) // _COARSE)
        used += coarse[0] * coarse[1]
        fits &= used <= _MOST**2
    return fits
