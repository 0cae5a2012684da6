"""The papers' two-noise Confident mechanisms, for plaintext studies.

They test the true counts under one noise and answer under another. In a secure run, `threshold=` on any
other mechanism abstains for free.
"""

from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from capc.errors import InputError
from capc.mechanisms.base import Mechanism
from capc.mechanisms.binary import Binary
from capc.mechanisms.plurality import ABSTAINED, GNMax
from capc.privacy.noise import Gaussian


@dataclass(frozen=True)
class Confident(Mechanism):
    """Answers where the largest count, plus noise of deviation `sigma_threshold`, reaches `threshold`."""

    sigma_threshold: float = field(kw_only=True)

    plaintext_only = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("sigma_threshold", least=1e-12)
        if self.release == "scores":
            raise InputError(f"{self.name} releases labels only; for scores, use its one-noise twin")

    @property
    def test_noise(self) -> Gaussian:
        return Gaussian(Fraction(self.sigma_threshold) ** 2)

    def rho(self, labels: int) -> Fraction:
        """As if every query were answered: the number that are is not known in advance."""
        return super().rho(labels) + self.test_noise.rho(Fraction(1 if self.single_label else labels))

    def largest(self, counts: np.ndarray, teachers: int) -> np.ndarray:
        return counts.max(0) if self.single_label else np.maximum(counts, teachers - counts)

    def in_the_clear(
        self, counts: np.ndarray, teachers: int, seeded: np.random.Generator | None = None
    ) -> dict[str, np.ndarray]:
        largest = self.largest(counts, teachers)
        answered = largest + self._draw(self.test_noise, largest.shape, seeded) >= self.threshold
        plain = (GNMax if self.single_label else Binary)(self.sigma, publish=self.publish)
        plain = plain.with_shares(self.noise_shares)
        labels = plain.in_the_clear(counts, teachers, seeded)["labels"]
        return {
            "labels": np.where(answered, labels, ABSTAINED if self.single_label else False),
            "answered": answered,
        }


@dataclass(frozen=True)
class ConfidentGNMax(Confident, GNMax):
    """GNMax where the top count, plus noise of deviation `sigma_threshold`, reaches `threshold`."""

    name = "confident-gnmax"


@dataclass(frozen=True)
class ConfidentBinary(Confident, Binary):
    """Binary where the larger count, plus noise of deviation `sigma_threshold`, reaches `threshold`."""

    name = "confident-binary"
