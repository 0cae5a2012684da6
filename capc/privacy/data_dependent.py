"""The data-dependent Rényi bounds of Papernot et al. 2018, "Scalable Private Learning with PATE".

A decision whose outcome is nearly certain costs less than the worst case. These functions need the true
counts, so they serve plaintext studies only. They are the paper's formulas, for continuous noise.

Probabilities are natural logarithms. Counts are (classes, ...), and a cost gains a last axis of orders.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, logsumexp

ORDERS = 1 + np.geomspace(1e-2, 1e4, 400)

# A larger chance of a miss only loosens the bounds, and this floor keeps their terms finite and accurate.
_MIN_LOG = -1e9


def gnmax_log_miss(counts: ArrayLike, sigma: float) -> np.ndarray:
    """A bound on the chance that GNMax, or Powerset over all its classes, misses the plurality."""
    return _any_of(log_ndtr(-_gaps(counts) / (math.sqrt(2) * sigma)))


def lnmax_log_miss(counts: ArrayLike, gamma: float) -> np.ndarray:
    """The same for Laplace noise of scale 1 / gamma (Papernot et al. 2017, Lemma 4)."""
    gaps = gamma * _gaps(counts)
    return _any_of(np.log((2 + gaps) / 4) - gaps)


def binary_log_miss(yes: ArrayLike, teachers: int, sigma: float) -> np.ndarray:
    """Each label is a GNMax between its yes and its no count."""
    yes = np.asarray(yes, float)
    return gnmax_log_miss(np.stack([yes, teachers - yes]), sigma)


def threshold_log_pass(largest: ArrayLike, threshold: float, sigma_threshold: float) -> np.ndarray:
    """The chance that the largest count, with its noise, reaches the threshold."""
    return log_ndtr((np.asarray(largest, float) - threshold) / sigma_threshold)


def gaussian_rdp(log_miss: ArrayLike, sigma: float, orders: np.ndarray = ORDERS) -> np.ndarray:
    """The cost of a decision whose worst case is order / sigma² (Theorem 6)."""
    log_q = np.maximum(log_miss, _MIN_LOG)[..., None]
    mu2 = sigma * np.sqrt(-log_q)
    mu1 = mu2 + 1
    eps1, eps2 = mu1 / sigma**2, mu2 / sigma**2
    # Where the theorem does not apply the terms may be undefined, and are not used.
    with np.errstate(all="ignore"):
        applies = (orders < mu1) & (mu2 > 1) & (log_q + eps2 < 0)
        applies &= log_q <= (mu2 - 1) * eps2 + mu2 * np.log((mu2 - 1) / mu1)
        log_a = _log_not(log_q) - _log_not((log_q + eps2) * (1 - 1 / mu2))
        bound = _mixture(log_q, log_a, eps1 - log_q / mu2, orders)
    return np.minimum(np.where(applies, bound, np.inf), orders / sigma**2)


def laplace_rdp(log_miss: ArrayLike, gamma: float, orders: np.ndarray = ORDERS) -> np.ndarray:
    """The cost of an LNMax decision, which is 2·gamma-DP (2017, Theorem 1) and gamma²-zCDP."""
    log_q, pure = np.maximum(log_miss, _MIN_LOG)[..., None], 2 * gamma
    with np.errstate(all="ignore"):
        bound = _mixture(log_q, _log_not(log_q) - _log_not(log_q + pure), pure, orders)
    applies = log_q <= -np.logaddexp(0, pure)
    return np.minimum(np.where(applies, bound, np.inf), np.minimum(orders * gamma**2, pure))


def threshold_rdp(log_pass: ArrayLike, sigma_threshold: float, orders: np.ndarray = ORDERS) -> np.ndarray:
    """The cost of the noisy test. One count moves, not two, which is as good as √2 times the noise."""
    log_pass = np.asarray(log_pass, float)
    # A pass so certain that its logarithm rounds to 0 still has some chance of failing.
    log_fail = _log_not(np.minimum(log_pass, -np.finfo(float).tiny))
    return gaussian_rdp(np.minimum(log_pass, log_fail), math.sqrt(2) * sigma_threshold, orders)


def epsilon_from_rdp(rdp: np.ndarray, delta: float, orders: np.ndarray = ORDERS) -> float:
    """The conversion of `accounting.epsilon_for`, at the best of these orders."""
    return max(0.0, float(np.min(rdp + np.log1p(-1 / orders) - np.log(orders * delta) / (orders - 1))))


def _gaps(counts: ArrayLike) -> np.ndarray:
    """How far each other class lies behind the plurality."""
    ranked = np.sort(np.asarray(counts, float), axis=0)
    return ranked[-1] - ranked[:-1]


def _any_of(log_overtakes: np.ndarray) -> np.ndarray:
    """The union bound. The plurality is never less likely than a class drawn at random."""
    return np.minimum(logsumexp(log_overtakes, axis=0), math.log1p(-1 / (len(log_overtakes) + 1)))


def _log_not(log_p: np.ndarray) -> np.ndarray:
    """log(1 - p), accurate at both ends."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(log_p < -math.log(2), np.log1p(-np.exp(log_p)), np.log(-np.expm1(log_p)))


def _mixture(
    log_q: np.ndarray, log_a: np.ndarray, log_b: np.ndarray | float, orders: np.ndarray
) -> np.ndarray:
    """log((1 - q)·A^(order - 1) + q·B^(order - 1)) / (order - 1)."""
    power = orders - 1
    return np.logaddexp(_log_not(log_q) + power * log_a, log_q + power * log_b) / power
