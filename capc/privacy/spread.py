"""A noise's distribution as a table, for working out how often it changes a decision."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from capc.privacy.noise import Gaussian, Laplace, Noise

_DEVIATIONS, _POINTS_EACH = 20, 100


@dataclass(frozen=True, eq=False)
class Spread:
    """Exact up to a deviation of 100. Wider noise is tabled on a coarser grid, to about four digits."""

    values: np.ndarray
    masses: np.ndarray

    def at_most(self, bound: ArrayLike) -> np.ndarray:
        """The chance that the noise does not exceed an integer."""
        step = self.values[1] - self.values[0]
        return np.interp(np.add(bound, 0.5), self.values + step / 2, np.cumsum(self.masses), 0, 1).clip(0, 1)

    def at_least(self, bound: ArrayLike) -> np.ndarray:
        # By symmetry, which keeps a small tail accurate.
        return self.at_most(np.negative(bound))


@lru_cache(maxsize=8)
def spread(noise: Noise, draws: int = 1) -> Spread:
    """Of the sum of so many independent draws."""
    step, reach = max(1.0, noise.deviation / _POINTS_EACH), _DEVIATIONS * _POINTS_EACH
    if draws > 2:
        reach *= math.ceil(math.sqrt(draws))
    values = step * np.arange(-reach, reach + 1)
    if isinstance(noise, Laplace):
        one = np.exp(-np.abs(values) / noise.scale)
    elif isinstance(noise, Gaussian):
        one = np.exp(-((values / noise.deviation) ** 2) / 2)
    else:
        raise NotImplementedError(f"there is no table for {type(noise).__name__} noise")
    masses = one = one / one.sum()
    if draws == 2:  # directly, which keeps a small tail accurate
        masses = np.convolve(one, one, "same")
    elif draws > 2:
        spectrum = np.fft.rfft(np.fft.ifftshift(one)).real ** draws
        masses = np.fft.fftshift(np.fft.irfft(spectrum, len(one))).clip(0)
    return Spread(values, masses)
