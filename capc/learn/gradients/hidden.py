"""Add a hidden layer that learns what the linear model misses."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from capc.sums.asking import Sums
from capc.sums.gradient import Gradient

UNITS = 32
HSTEPS = 32
LR = 0.25
LIN = 0.3
MOM = 0.7
INIT = 2.0
EMPH = 0.5
OUT = 1.0
MARGIN = 4.0


def hidden_share(noisiness: float) -> float:
    """Of the gradients' budget. A hidden layer gets none until there is enough for the linear part."""
    share = 0.75 / (1 + noisiness / 0.25)
    return share if share > 0.2 else 0.0


def add_hidden_layer(
    sums: Sums, linear: Gradient, rho: float, *, steps: int, seed: int, tick: Callable[[], None]
) -> Gradient:
    width, labels = linear.weights.shape
    first = np.random.default_rng(seed).normal(size=(width, UNITS)) * INIT * np.sqrt(2 / UNITS)
    layers = [linear.weights, first, np.zeros((UNITS, labels))]
    sizes = [LIN * np.sqrt(width * labels), np.linalg.norm(first), OUT * np.sqrt(UNITS * labels) / INIT]
    velocities = [np.zeros(each.shape) for each in layers]
    question = replace(linear, emphasis=linear.emphasis * EMPH)
    for step in range(steps):
        question = replace(question, weights=layers[0], hidden_in=layers[1], hidden_out=layers[2])
        found = sums.ask(question, rho / steps)
        rate = LR * (1 - step / steps)
        for at, gradient in enumerate(found.parts[1:]):
            velocities[at] += (1 - MOM) * (gradient - velocities[at])
            ahead = MOM * velocities[at] + (1 - MOM) * gradient
            noise = found.deviation * np.sqrt(ahead.size * (1 - MOM) / (1 + MOM))
            layers[at] = layers[at] - rate * sizes[at] * ahead / (
                np.hypot(np.linalg.norm(ahead), MARGIN * noise)
            )
        tick()
    return replace(question, weights=layers[0], hidden_in=layers[1], hidden_out=layers[2])
