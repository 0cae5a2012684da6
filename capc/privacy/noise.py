"""Exact discrete noise, from OpenDP's samplers and their cryptographic random source."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from opendp.domains import atom_domain, vector_domain
from opendp.measurements import make_gaussian
from opendp.metrics import l2_distance
from opendp.mod import enable_features

enable_features("contrib")


@dataclass(frozen=True)
class Gaussian:
    """Integers with mass proportional to exp(-z² / (2 · variance))."""

    variance: Fraction

    @property
    def deviation(self) -> float:
        """Rounded up, so that the noise drawn is never less than the noise priced."""
        scale = math.sqrt(self.variance)
        while Fraction(scale) ** 2 < self.variance:
            scale = math.nextafter(scale, math.inf)
        return scale

    @property
    def reach(self) -> int:
        """One draw in 2^100 is larger. That would wrap the count: a wrong label, but no leak."""
        return math.ceil(12 * self.deviation)

    def rho(self, squared_sensitivity: Fraction) -> Fraction:
        """The cost on an integer vector (Canonne, Kamath and Steinke 2020, Theorem 14)."""
        return squared_sensitivity / (2 * self.variance)

    def sample(self, count: int) -> np.ndarray:
        add = make_gaussian(vector_domain(atom_domain(T="i64")), l2_distance(T="i64"), scale=self.deviation)
        return np.array(add([0] * count), np.int64)

    def mass(self) -> tuple[np.ndarray, np.ndarray]:
        """The values within reach, and their probabilities."""
        values = np.arange(-self.reach, self.reach + 1)
        weights = np.exp(-(values**2) / (2 * float(self.variance)))
        return values, weights / weights.sum()
