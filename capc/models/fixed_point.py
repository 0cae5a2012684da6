"""Compile an ensemble to fixed point, with a proof that no value leaves the ring."""

import math
from dataclasses import dataclass, field

import numpy as np

from capc.errors import InputError
from capc.models.architecture import Architecture, Linear
from capc.models.ensemble import Ensemble
from capc.mpc import ring

TOLERANCE = 1e-2
"""The most that rounding may move a logit, on the probes."""

_LAST_PLACE = 1 / ring.ONE


@dataclass(frozen=True, eq=False)
class FixedPoint:
    architecture: Architecture
    weights: dict[int, np.ndarray] = field(repr=False)
    biases: dict[int, np.ndarray] = field(repr=False)
    """In the narrow ring, since they are added after the truncation."""
    scale: np.ndarray = field(repr=False)
    """What each teacher's logits have been multiplied by. It changes no sign and no order."""


def input_scale(input_bound: float) -> float:
    """The public power of two that the querier multiplies by, so that the bound lies between 2 and 4."""
    return 2.0 ** (2 - math.ceil(math.log2(input_bound)))


def probes(input_shape: tuple[int, ...], input_bound: float) -> np.ndarray:
    """Made-up inputs that fill the bounds."""
    return np.random.default_rng(0).uniform(-input_bound, input_bound, (16, *input_shape)).astype(np.float32)


def compile_ensemble(ensemble: Ensemble, input_bound: float) -> FixedPoint:
    """Halve each teacher until it provably fits the ring, and refuse it if too little precision is left."""
    unit = input_scale(input_bound)
    reach = _reach(_rounded(ensemble, unit, np.ones(len(ensemble))), input_bound * unit)
    scale = 0.5 ** np.ceil(np.log2(np.maximum(reach * 1.01 / ring.LIMIT, 1)))
    rounded, x = _rounded(ensemble, unit, scale), probes(ensemble.architecture.input_shape, input_bound)
    error = np.abs(rounded.logits(x * unit) / scale[:, None, None] - ensemble.logits(x)).max((1, 2))
    unfit = ~(error + 2 * _LAST_PLACE / scale < TOLERANCE) | ~(
        _reach(rounded, input_bound * unit) < ring.LIMIT
    )
    if unfit.any():
        raise InputError(
            f"{unfit.sum()} of {len(ensemble)} teachers could reach {reach[unfit].max():.3g} on inputs "
            f"within ±{input_bound:g}, too far for fixed point to keep logits within {TOLERANCE:g}; "
            "lower the input bound, standardise the inputs, or train with weight decay"
        )
    return FixedPoint(
        ensemble.architecture,
        {at: ring.encode(weight) for at, weight in rounded.weights.items()},
        # The three parties' truncations lose up to two last places, so one is added back.
        {at: ring.encode(bias).astype(np.uint32) + np.uint32(1) for at, bias in rounded.biases.items()},
        scale,
    )


def _rounded(ensemble: Ensemble, unit: float, scale: np.ndarray) -> Ensemble:
    """A ReLU commutes with a positive factor, so the first weights and all biases carry it."""
    first = min(ensemble.weights)
    weights = ensemble.weights | {first: ensemble.weights[first] * scale[:, None, None] / unit}
    biases = {at: bias * scale[:, None] for at, bias in ensemble.biases.items()}
    return Ensemble(
        ensemble.architecture,
        *(
            {at: np.rint(values.astype(np.float64) * ring.ONE) / ring.ONE for at, values in arrays.items()}
            for arrays in (weights, biases)
        ),
    )


def _reach(ensemble: Ensemble, input_bound: float) -> np.ndarray:
    """For each teacher, a bound on every layer's output, by interval arithmetic with rounding included."""
    high = np.full((len(ensemble), ensemble.architecture.sizes[0], 1), input_bound + _LAST_PLACE)
    low, reach = -high, np.zeros(len(ensemble))
    for at, layer in enumerate(ensemble.architecture.layers):
        if isinstance(layer, Linear):
            weight = ensemble.weights[at]
            centre = weight @ ((high + low) / 2) + ensemble.biases[at][:, :, None]
            radius = np.abs(weight) @ ((high - low) / 2) + 3 * _LAST_PLACE
            low, high = centre - radius, centre + radius
            reach = np.maximum(reach, np.maximum(high, -low).max((1, 2)))
        else:
            low, high = np.maximum(low, 0), np.maximum(high, 0)
    return reach
