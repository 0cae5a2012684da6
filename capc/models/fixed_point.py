"""Compile an ensemble to fixed point, with a proof that no value leaves the ring."""

from dataclasses import dataclass, field

import numpy as np

from capc.errors import InputError
from capc.models.architecture import Architecture, Linear
from capc.models.ensemble import Ensemble
from capc.mpc import ring

MOST_HALVINGS = 4
"""A teacher whose range is too wide is halved until it fits. Each halving costs one bit of precision."""

_LAST_PLACE = 1 / ring.ONE


@dataclass(frozen=True, eq=False)
class FixedPoint:
    architecture: Architecture
    weights: dict[int, np.ndarray] = field(repr=False)
    biases: dict[int, np.ndarray] = field(repr=False)
    """In the narrow ring, since they are added after the truncation."""
    scale: np.ndarray = field(repr=False)
    """What each teacher's logits have been multiplied by. It changes no sign and no order."""


def compile_ensemble(ensemble: Ensemble, input_bound: float) -> FixedPoint:
    reach = _reach(ensemble, input_bound, np.ones(len(ensemble)))
    scale = 0.5 ** np.ceil(np.log2(np.maximum(reach * 1.01 / ring.LIMIT, 1)))
    unfit = (scale < 0.5**MOST_HALVINGS) | ~(_reach(ensemble, input_bound, scale) < ring.LIMIT)
    if unfit.any():
        raise InputError(
            f"{unfit.sum()} of {len(ensemble)} teachers could reach {reach.max():.3g} on inputs within "
            f"±{input_bound:g}, and fixed point ends at {ring.LIMIT << MOST_HALVINGS}; lower the input "
            "bound, or train with weight decay"
        )
    weights, biases = _scaled(ensemble, scale)
    return FixedPoint(
        ensemble.architecture,
        {at: ring.encode(weight) for at, weight in weights.items()},
        # Each of three parties rounds its share down, which loses 1.5 last places on average.
        {at: ring.encode(bias + 1.5 * _LAST_PLACE).astype(np.uint32) for at, bias in biases.items()},
        scale,
    )


def _scaled(ensemble: Ensemble, scale: np.ndarray) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
    """A ReLU commutes with a positive factor, so the first weights and all biases carry it."""
    first = min(ensemble.weights)
    weights = ensemble.weights | {first: ensemble.weights[first] * scale[:, None, None]}
    return weights, {at: bias * scale[:, None] for at, bias in ensemble.biases.items()}


def _reach(ensemble: Ensemble, input_bound: float, scale: np.ndarray) -> np.ndarray:
    """For each teacher, a bound on every layer's output, by interval arithmetic with rounding included."""
    weights, biases = _scaled(ensemble, scale)
    high = np.full((len(ensemble), ensemble.architecture.sizes[0], 1), input_bound + _LAST_PLACE)
    low, reach = -high, np.zeros(len(ensemble))
    for at, layer in enumerate(ensemble.architecture.layers):
        if isinstance(layer, Linear):
            weight = np.rint(weights[at].astype(np.float64) * ring.ONE) / ring.ONE
            centre = weight @ ((high + low) / 2) + biases[at][:, :, None]
            radius = np.abs(weight) @ ((high - low) / 2) + 3 * _LAST_PLACE
            low, high = centre - radius, centre + radius
            reach = np.maximum(reach, np.maximum(high, -low).max((1, 2)))
        else:
            low, high = np.maximum(low, 0), np.maximum(high, 0)
    return reach
