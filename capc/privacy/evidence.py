"""What observed answers prove about the noise behind them. Each bound has a stated false-alarm rate."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import betaincinv, ndtri


def rate_bounds(hits: int, false_hits: int, trials: int, false_alarm: float) -> tuple[float, float]:
    """Clopper-Pearson bounds, below a test's true positive rate and above its false positive rate."""

    def lower(count: int) -> float:
        return float(betaincinv(count, trials - count + 1, false_alarm / 2)) if count else 0.0

    return lower(hits), 1 - lower(trials - false_hits)


def separation(true_rate: float, false_rate: float) -> float:
    """Φ⁻¹(TPR) − Φ⁻¹(FPR). Gaussian noise keeps it within Δ/σ for every test (Dong, Roth and Su 2022)."""
    return float(ndtri(true_rate) - ndtri(false_rate)) if true_rate > false_rate else 0.0


def log_ratio(true_rate: float, false_rate: float) -> float:
    """ln(TPR / FPR). A mechanism that is ε-DP keeps it within ε for every test."""
    if true_rate <= false_rate:
        return 0.0
    return math.log(true_rate / false_rate) if false_rate else math.inf


def discrete_allowance(variance: float) -> float:
    """A factor on Δ/σ for Gaussian noise on the integers, of variance 2 or more.

    To a test with a cut-off, such noise looks like continuous noise with 1/12 less variance. We allow 1/6.
    """
    return math.sqrt(variance / (variance - 1 / 6))


def dependence_within(rounds: Sequence[np.ndarray], false_alarm: float) -> tuple[float, float]:
    """The strongest likeness of a round's noise to itself at any offset, and the most that chance allows."""
    return _strongest((_likeness(noise, noise)[noise.size :] for noise in rounds), false_alarm)


def dependence_between(rounds: Sequence[np.ndarray], false_alarm: float) -> tuple[float, float]:
    """The same for the noise of any two rounds."""
    return _strongest((_likeness(one, other) for one, other in combinations(rounds, 2)), false_alarm)


def _likeness(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """At each offset: the sum of the products of the signs that overlap, over the root of their number."""
    length = one.size + other.size - 1
    padded = next_fast_len(length, real=True)
    spectrum = rfft(np.sign(one).ravel(), padded) * rfft(np.sign(other).ravel()[::-1], padded)
    at = np.arange(length)
    overlap = np.minimum(np.minimum(at + 1, length - at), min(one.size, other.size))
    return irfft(spectrum, padded)[:length] / np.sqrt(overlap)


def _strongest(likenesses: Iterable[np.ndarray], false_alarm: float) -> tuple[float, float]:
    # The signs of independent, symmetric noise have products that are fair coins, or 0. So Hoeffding's
    # inequality holds at each offset, whatever the distribution, and a union bound covers them all.
    strongest, offsets = 0.0, 0
    for likeness in likenesses:
        strongest, offsets = max(strongest, float(np.abs(likeness).max())), offsets + len(likeness)
    return strongest, math.sqrt(2 * math.log(2 * offsets / false_alarm))
