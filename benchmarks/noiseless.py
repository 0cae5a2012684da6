"""Mechanisms with no noise, for the rows in which the peers draw none either. They protect nothing."""

from dataclasses import dataclass

import numpy as np

import capc
from capc.privacy.noise import Gaussian, Noise


class Zeros(Gaussian):
    """As wide in the tally as the real noise."""

    def sample(self, count: int) -> np.ndarray:
        return np.zeros(count, np.int64)


@dataclass(frozen=True)
class Signs(capc.Binary):
    name = "noiseless-signs"

    @property
    def noise(self) -> Noise:
        return Zeros(super().noise.variance)


@dataclass(frozen=True)
class Top(capc.GNMax):
    name = "noiseless-top"

    @property
    def noise(self) -> Noise:
        return Zeros(super().noise.variance)
