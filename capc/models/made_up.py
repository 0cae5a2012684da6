"""Inputs for calibrating a model where no real ones are at hand."""

import numpy as np

from capc.models.architecture import Architecture
from capc.models.layers import OneHot

_MULTIPLICATIONS = 1 << 34
_MIN_INPUTS, _MAX_INPUTS = 6, 60


def made_up_inputs(architecture: Architecture, input_bound: float) -> np.ndarray:
    """Noise, smooth waves, corners and constants within the bound. A large network gets few."""
    shape, rng = architecture.input_shape, np.random.default_rng(0)

    def smooth() -> np.ndarray:
        angle = sum(
            axis * rng.uniform(0, 20) / side for axis, side in zip(np.indices(shape), shape, strict=True)
        )
        return np.sin(angle + rng.uniform(0, 2 * np.pi))

    kinds = (
        lambda: rng.uniform(-1, 1, shape),
        smooth,
        lambda: rng.choice([-1.0, 1.0], shape),
        lambda: np.ones(shape),
        lambda: -np.ones(shape),
        lambda: rng.uniform(-1, 1, shape) / 4,
    )
    count = np.clip(_MULTIPLICATIONS // architecture.multiplications, _MIN_INPUTS, _MAX_INPUTS)
    rows = [kinds[i % len(kinds)]() * (1, 1, 1 / 4, 1 / 16)[i // len(kinds) % 4] for i in range(count)]
    return suited(architecture, np.stack(rows) * input_bound, input_bound)


def suited(architecture: Architecture, x: np.ndarray, input_bound: float) -> np.ndarray:
    """Made-up values within the bound, as ids from all over the vocabulary if the model reads tokens."""
    if isinstance(architecture.encoding, OneHot):
        x = np.rint(np.abs(x) / input_bound * (architecture.encoding.vocabulary - 1))
    return x.astype(np.float32)
