"""Exact discrete noise, from OpenDP's samplers and their cryptographic random source."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from opendp.domains import atom_domain, vector_domain
from opendp.measurements import make_gaussian, make_laplace
from opendp.metrics import l1_distance, l2_distance
from opendp.mod import enable_features

enable_features("contrib")

MIN_SMOOTH_VARIANCE = Fraction(4)
"""From here up, a discrete Gaussian behaves as a continuous one does: in sums, and about any centre."""
_NEGLIGIBLE_VARIANCE = Fraction(1, 4)


class Noise(ABC):
    """A distribution on the integers that is symmetric about 0."""

    @property
    @abstractmethod
    def deviation(self) -> float:
        """The standard deviation of its continuous twin."""

    @property
    @abstractmethod
    def reach(self) -> int:
        """One draw in 2^100 is larger. That would wrap the count: a wrong label, but no leak."""

    @abstractmethod
    def rho(self, squared_sensitivity: Fraction) -> Fraction:
        """The zCDP cost of adding one draw to each entry of an integer vector."""

    @abstractmethod
    def simulate(self, count: int, seeded: np.random.Generator) -> np.ndarray:
        """The same distribution from a seed, in floating point: for plaintext studies, and never a secret."""

    @abstractmethod
    def _measurement(self) -> Any: ...

    def sample(self, count: int) -> np.ndarray:
        return np.array(self._measurement()([0] * count), np.int64)


@dataclass(frozen=True)
class Gaussian(Noise):
    """Integers with mass proportional to exp(-z² / (2 · variance))."""

    variance: Fraction

    @property
    def deviation(self) -> float:
        # Rounded up, so that the noise drawn is never less than the noise priced.
        scale = math.sqrt(self.variance)
        while Fraction(scale) ** 2 < self.variance:
            scale = math.nextafter(scale, math.inf)
        return scale

    @property
    def reach(self) -> int:
        return math.ceil(12 * self.deviation)

    def rho(self, squared_sensitivity: Fraction) -> Fraction:
        """Canonne, Kamath and Steinke 2020, Theorem 14."""
        return squared_sensitivity / (2 * self.variance)

    def simulate(self, count: int, seeded: np.random.Generator) -> np.ndarray:
        # Their Algorithm 3: thin out Laplace draws.
        scale, variance = math.floor(self.deviation) + 1, float(self.variance)
        kept = np.empty(0, np.int64)
        while len(kept) < count:
            drawn = Laplace(scale).simulate(2 * (count - len(kept)), seeded)
            excess = (np.abs(drawn) - variance / scale) ** 2 / (2 * variance)
            kept = np.concatenate([kept, drawn[seeded.standard_exponential(len(drawn)) > excess]])
        return kept[:count]

    def _measurement(self) -> Any:
        return make_gaussian(vector_domain(atom_domain(T="i64")), l2_distance(T="i64"), scale=self.deviation)


@dataclass(frozen=True)
class Laplace(Noise):
    """Integers with mass proportional to exp(-|z| / scale)."""

    scale: float

    @property
    def deviation(self) -> float:
        return math.sqrt(2) * self.scale

    @property
    def reach(self) -> int:
        return math.ceil(70 * self.scale)

    def rho(self, squared_sensitivity: Fraction) -> Fraction:
        """A shift of d in one entry is (d / scale)-DP, hence (d / scale)² / 2-zCDP, and entries add."""
        return squared_sensitivity / (2 * Fraction(self.scale) ** 2)

    def simulate(self, count: int, seeded: np.random.Generator) -> np.ndarray:
        up, down = (self.scale * seeded.standard_exponential((2, count))).astype(np.int64)
        return up - down

    def _measurement(self) -> Any:
        return make_laplace(vector_domain(atom_domain(T="i64")), l1_distance(T="i64"), scale=self.scale)


@dataclass(frozen=True)
class NoiseShares:
    """The voters of a round each add a part of the noise. See docs/protocol.md, "Shared noise"."""

    voters: int
    colluders: int

    def each(self, noise: Noise) -> Noise:
        """What one voter adds, so that those who do not collude add at least `noise` between them."""
        # Only Gaussians divide. Noise that protects next to nothing stays as small as it was asked to be.
        if not isinstance(noise, Gaussian) or noise.variance < _NEGLIGIBLE_VARIANCE:
            return noise
        return Gaussian(max(MIN_SMOOTH_VARIANCE, noise.variance / max(1, self.voters - self.colluders)))
