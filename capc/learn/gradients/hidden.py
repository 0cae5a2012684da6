"""Add a hidden layer that learns what the shared linear model misses."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from capc.sums.asking import Sums
from capc.sums.gradient import Gradient

UNITS = 32
_LENGTH = 1.5
"""Of the hidden units together at the start, where that of the inputs is 1."""
_RATE, _LINEAR_RATE, _MOMENTUM = 0.3, 0.3, 0.7
_NOISE_MARGIN = 4.0
"""A layer takes a full step once its gradient is well above so many times the noise's length."""


def hidden_share(sums: Sums, rho: float) -> float:
    """Of the gradients' budget `rho`. A hidden layer gets none until there is enough for the linear part.

    The guardian sees each sum's price, so this follows from the declared sizes, and not from the survey.
    """
    noisiness = sums.deviation(rho) ** 2 * prod(sums.widths) / sums.people
    share = 0.75 / (1 + noisiness / 0.25)
    return share if share > 0.2 else 0.0


def add_hidden_layer(
    sums: Sums, linear: Gradient, rho: float, *, steps: int, seed: int, tick: Callable[[], None]
) -> Gradient:
    """Nesterov's method. Its steps go by each layer's natural size, as clipping hides the gradient's own."""
    width, labels = linear.weights.shape
    first = np.random.default_rng(seed).normal(size=(width, UNITS)) * _LENGTH * np.sqrt(2 / UNITS)
    # The layer starts silent, so the first model is the linear one.
    layers = {"weights": linear.weights, "hidden_in": first, "hidden_out": np.zeros((UNITS, labels))}
    sizes = _LINEAR_RATE * np.sqrt(width * labels), np.linalg.norm(first), np.sqrt(UNITS * labels) / _LENGTH
    velocities = [np.zeros(each.shape) for each in layers.values()]
    # Three layers' gradients are longer than one's, and hidden units would learn the bias of hard clipping.
    question = replace(linear, emphasis=linear.emphasis / 3, hidden_in=first, hidden_out=layers["hidden_out"])
    for step in range(steps):
        found = sums.ask(question, rho / steps)
        for name, size, velocity, gradient in zip(layers, sizes, velocities, found.parts[1:], strict=True):
            velocity += (1 - _MOMENTUM) * (gradient - velocity)
            ahead = _MOMENTUM * velocity + (1 - _MOMENTUM) * gradient
            noise = found.deviation * np.sqrt(ahead.size * (1 - _MOMENTUM) / (1 + _MOMENTUM))
            length = np.hypot(np.linalg.norm(ahead), _NOISE_MARGIN * noise)
            layers[name] = layers[name] - _RATE * (1 - step / steps) * size * ahead / length
        question = replace(question, **layers)
        tick()
    return question
