"""Run a block of teachers on secret queries. The three roles run this same code, each on what it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from capc.models.architecture import Architecture, Linear
from capc.mpc import kernels
from capc.mpc.party import Party
from capc.mpc.shared import Shared


@dataclass(frozen=True, eq=False)
class Weights:
    """One role's factors for the linear layers.

    The answerer holds W, the dealer a mask B, and the querier -(W + B). With the input masked as
    x + a, their three products sum to W(x + a) + Ba - (W + B)a = Wx.
    """

    factors: Mapping[int, np.ndarray] = field(repr=False)
    biases: Mapping[int, np.ndarray] | None = field(default=None, repr=False)


async def logits(party: Party, architecture: Architecture, weights: Weights, masked: np.ndarray) -> Shared:
    """Shared logits (labels, teachers, queries), from masked inputs (1, features, queries)."""
    value: np.ndarray | Shared = masked
    for at, layer in enumerate(architecture.layers):
        if isinstance(layer, Linear):
            inputs = await party.mask(value) if isinstance(value, Shared) else value
            value = _linear(party, weights, at, inputs)
        else:
            value = await party.relu(value if isinstance(value, Shared) else _unmask(party, value))
    assert isinstance(value, Shared)
    return value.holding(value.words.swapaxes(0, 1))


def _linear(party: Party, weights: Weights, at: int, inputs: np.ndarray) -> Shared:
    factor = weights.factors[at]
    teachers, outputs, inner = factor.shape
    # Teachers that share their input are one tall matrix.
    words = kernels.product(factor.reshape(len(inputs), -1, inner), inputs).reshape(teachers, outputs, -1)
    if weights.biases:
        words += weights.biases[at][:, :, None]
    return Shared(words, party.leads)


def _unmask(party: Party, masked: np.ndarray) -> Shared:
    return Shared(masked.astype(np.uint32) * np.uint32(party.mask_sign % 2**32), party.leads)
