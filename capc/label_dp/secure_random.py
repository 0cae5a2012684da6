"""Every random choice that a guarantee rests on."""

import hashlib

import numpy as np
from scipy.special import ndtri

from capc.mpc.prg import SEED_BYTES, Prg, new_seed
from capc.privacy.noise import Noise

# Coarse enough to erase the low bits that attacks on floating-point noise read. It adds 0.03% of variance.
_STEPS_PER_DEVIATION = 16


class SecureRandom:
    """AES keyed from the operating system. With a `seed` it repeats, for studies, and protects nobody."""

    def __init__(self, seed: int | None = None) -> None:
        key = new_seed() if seed is None else hashlib.sha256(str(seed).encode()).digest()[:SEED_BYTES]
        self._stream = Prg(key, "label-dp")
        self.seeded = None if seed is None else np.random.default_rng(seed)

    def uniform(self, *shape: int) -> np.ndarray:
        """Multiples of 2⁻⁵³ in [0, 1)."""
        return (self._stream.draw(shape, np.uint64) >> np.uint64(11)) * 2.0**-53

    def below(self, bounds: np.ndarray) -> np.ndarray:
        """A whole number from 0 to just below each bound."""
        return (self.uniform(*bounds.shape) * bounds).astype(np.int64)

    def permutation(self, count: int) -> np.ndarray:
        return self._stream.draw((count,), np.uint64).argsort()

    def integers(self, noise: Noise, *shape: int) -> np.ndarray:
        count = int(np.prod(shape))
        drawn = noise.sample(count) if self.seeded is None else noise.simulate(count, self.seeded)
        return drawn.reshape(shape)

    def noised(self, values: np.ndarray, deviation: float) -> np.ndarray:
        """The Gaussian mechanism, rounded to a grid that does not depend on the values."""
        bits = self._stream.draw(values.shape, np.uint64)
        # A sign and one tail, since floats near 1 are too sparse for the other. It reaches 9 deviations.
        tail = ndtri(((bits >> np.uint64(1)) + 0.5) * 2.0**-64)
        step = deviation / _STEPS_PER_DEVIATION
        noise = np.where(bits & np.uint64(1), tail, -tail) * _STEPS_PER_DEVIATION
        # Adding 0 turns -0, which would tell on which side of 0 the sum fell, into 0.
        return np.rint(values.astype(np.float64) / step + noise) * step + 0.0
