"""A stack of teachers on CrypTen's shares. A value is (teachers or 1, queries, *shape), as in the clear."""

from functools import partial
from typing import assert_never

import numpy as np

from capc.engines.crypten.adapter import CrypTenParty
from capc.models import clear, layers
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.mpc.ring import WEIGHT_BITS, WEIGHT_ONE


class SharedTeachers:
    def __init__(
        self, party: CrypTenParty, architecture: Architecture, count: int, own: Ensemble | None
    ) -> None:
        """`own` holds the weights at the party that has them, and is None at the other."""
        self._party, self._architecture = party, architecture
        self._weights = {
            at: party.share_reals((count, *shape), None if own is None else own.weights[at])
            for at, shape in architecture.weight_shapes.items()
        }
        self._biases = {
            at: party.share_reals((count, size), None if own is None else own.biases[at])
            for at, size in architecture.bias_sizes.items()
        }

    def logits(self, x: np.ndarray) -> np.ndarray:
        """Shares (teachers, queries, labels), from shares of the queries."""
        queries = x.reshape(1, len(x), *self._architecture.input_shape)
        return clear.walk(self._architecture, queries, self._step)

    def _step(self, at: int, layer: layers.Layer, inputs: list[np.ndarray]) -> np.ndarray:
        y = self._unbiased(at, layer, inputs)
        return y + _by_channel(self._biases[at], y) if at in self._biases else y

    def _unbiased(self, at: int, layer: layers.Layer, inputs: list[np.ndarray]) -> np.ndarray:
        party, x = self._party, inputs[0]
        match layer:
            case layers.Linear():
                rows = x.reshape(*x.shape[:2], -1)
                return party.truncate(party.matmul(rows, self._weights[at].transpose(0, 2, 1)))
            case layers.Conv():
                return party.truncate(_convolve(party, layer, self._weights[at], x))
            case layers.Scale():
                return party.truncate(party.multiply(x, _by_channel(self._weights[at], x)))
            case layers.Sum() | layers.Concat() | layers.Reshape():
                return clear.apply(layer, inputs)
            case layers.Relu():
                return relu(party, x)
            case layers.MaxPool():
                largest = partial(_largest_in_windows, party)
                return largest(largest(x, layer.rows, 3), layer.columns, 4)
            case layers.AveragePool():
                factors = (layer.factors() * WEIGHT_ONE).astype(np.int64)
                return party.truncate(layer.sums(x, 3) * factors, WEIGHT_BITS)
        assert_never(layer)


def relu(party: CrypTenParty, x: np.ndarray) -> np.ndarray:
    return x - party.multiply(x, party.negative(x))


def _by_channel(numbers: np.ndarray, like: np.ndarray) -> np.ndarray:
    return numbers.reshape(len(numbers), 1, -1, *[1] * (like.ndim - 3))


def _convolve(party: CrypTenParty, layer: layers.Conv, weight: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The teachers become groups of one convolution, or further outputs where they all have one input."""
    teachers, queries = len(weight), x.shape[1]
    if layer.groups > 1:
        x = np.broadcast_to(x, (teachers, *x.shape[1:]))
    images = x.swapaxes(0, 1).reshape(queries, -1, *x.shape[3:])
    # torch pads both sides alike. Its zeros are never masked and sent, so it adds as many as it can.
    even = tuple(map(min, layer.padding))
    rest = [(before - both, after - both) for (before, after), both in zip(layer.padding, even, strict=True)]
    y = party.convolve(
        np.pad(images, [(0, 0), (0, 0), *rest]),
        weight.reshape(teachers * layer.outputs, -1, *layer.kernel),
        stride=layer.stride,
        padding=even,
        dilation=layer.dilation,
        groups=len(x) * layer.groups,
    )
    return y.reshape(queries, teachers, layer.outputs, *y.shape[2:]).swapaxes(0, 1)


def _largest_in_windows(
    party: CrypTenParty, x: np.ndarray, spans: tuple[layers.Span, ...], axis: int
) -> np.ndarray:
    windows = [np.arange(*span) for span in spans]
    # A short window repeats its values, which leaves its largest as it is.
    places = np.stack([np.resize(window, max(map(len, windows))) for window in windows], 1)
    best = np.stack([x.take(each, axis) for each in places])
    while half := len(best) // 2:
        left, right, bye = np.split(best, [half, 2 * half])
        best = np.concatenate([left + relu(party, right - left), bye])
    return best[0]
