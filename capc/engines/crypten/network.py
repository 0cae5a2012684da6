"""A stack of teachers on CrypTen's shares. A value is (teachers or 1, queries, *shape), as in the clear."""

import warnings
from functools import partial
from typing import assert_never

import numpy as np

from capc.engines.crypten.adapter import FRACTION_BITS, CrypTenParty
from capc.errors import InputError
from capc.models import clear, layers
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.mpc.ring import WEIGHT_BITS, WEIGHT_ONE

_GELU = (8 / np.pi) ** 0.5


def check(architecture: Architecture) -> None:
    """Refuse what does not run here, and warn of what runs coarsely."""
    if architecture.encoding:
        raise InputError("the crypten engine runs neither trees nor models of tokens; use the secure engine")
    coarse = layers.Smooth | layers.Normalize | layers.Softmax
    if any(isinstance(layer, coarse) for layer in architecture.layers):
        warnings.warn(
            "CrypTen approximates smooth activations, normalisation and softmax to about 1%, and fails on "
            "activations beyond ±20 or variances outside 0.001 to 200, so votes may differ from the model's; "
            "the secure engine has no such limits",
            stacklevel=2,
        )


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
            case layers.Sum() | layers.Concat() | layers.Reshape() | layers.Slice() | layers.Transpose():
                return clear.apply(layer, inputs)
            case layers.Relu():
                return relu(party, x)
            case layers.MaxPool():
                largest = partial(_largest_in_windows, party)
                return largest(largest(x, layer.rows, 3), layer.columns, 4)
            case layers.AveragePool():
                factors = (layer.factors() * WEIGHT_ONE).astype(np.int64)
                return party.truncate(layer.sums(x, 3) * factors, WEIGHT_BITS)
            case layers.Step():
                return party.negative(-x) << FRACTION_BITS
            case layers.Product():
                return _Curves(party).times(x, inputs[1])
            case layers.MatMul():
                return party.truncate(party.matmul(x, inputs[1]))
            case layers.Smooth():
                return _Curves(party).smooth(layer.function, x)
            case layers.Normalize():
                return _Curves(party).normalize(x, layer.axis + 2, layer.epsilon)
            case layers.Softmax():
                return _Curves(party).softmax(x, layer.axis + 2)
            case layers.OneHot() | layers.Digits():
                raise AssertionError("`check` refuses these")
        assert_never(layer)


class _Curves:
    """CrypTen's own approximations and their default steps, less its copies and its changes of settings."""

    def __init__(self, party: CrypTenParty) -> None:
        self._party = party

    def times(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._party.truncate(self._party.multiply(x, y))

    def smooth(self, function: layers.Function, x: np.ndarray) -> np.ndarray:
        if function == "sigmoid":
            return self._sigmoid(x)
        if function == "tanh":
            return 2 * self._sigmoid(2 * x) - self._public(1)
        if function == "silu":
            return self.times(x, self._sigmoid(x))
        # CrypTen has no GELU, and its series for erf diverges beyond ±2.
        slope = self._scaled(self._square(x), 0.044715 * _GELU) + self._public(_GELU)
        return self.times(x, self._sigmoid(self.times(x, slope)))

    def normalize(self, x: np.ndarray, axis: int, epsilon: float) -> np.ndarray:
        def mean(values: np.ndarray) -> np.ndarray:
            return self._scaled(values.sum(axis, keepdims=True), 1 / x.shape[axis])

        centred = x - mean(x)
        variance = mean(self._square(centred)) + self._public(epsilon)
        y = self._scaled(self._exp(-self._scaled(variance, 0.5) - self._public(0.2)), 2.2)
        y += self._public(0.2) - self._scaled(variance, 1 / 1024)
        # CrypTen takes three steps, which is off by a tenth at a variance of 0.03.
        for _ in range(10):
            y = self._scaled(self.times(y, self._public(3) - self.times(variance, self._square(y))), 0.5)
        return self.times(centred, y)

    def softmax(self, x: np.ndarray, axis: int) -> np.ndarray:
        powers = self._exp(x - _largest_in_windows(self._party, x, ((0, x.shape[axis], 1),), axis))
        total = powers.sum(axis, keepdims=True)
        start = 3 * self._exp(self._public(1) - 2 * total) + self._public(0.003)
        return self.times(powers, self._reciprocal(total, start, 10))

    def _sigmoid(self, x: np.ndarray) -> np.ndarray:
        party, negative = self._party, self._party.negative(x)
        below = self._exp(2 * party.multiply(x, negative) - x, 9) + self._public(1)
        y = self._reciprocal(below, np.full_like(x, self._public(0.75)), 3)
        return y + party.multiply(self._public(1) - 2 * y, negative)

    def _exp(self, x: np.ndarray, steps: int = 8) -> np.ndarray:
        y = self._party.truncate(x.copy(), steps) + self._public(1)
        for _ in range(steps):
            y = self._square(y)
        return y

    def _reciprocal(self, x: np.ndarray, y: np.ndarray, steps: int) -> np.ndarray:
        for _ in range(steps):
            y = 2 * y - self.times(self._square(y), x)
        return y

    def _square(self, x: np.ndarray) -> np.ndarray:
        return self._party.truncate(self._party.square(x))

    def _scaled(self, x: np.ndarray, factor: float) -> np.ndarray:
        return self._party.truncate(x * round(factor * WEIGHT_ONE), WEIGHT_BITS)

    def _public(self, value: float) -> np.ndarray:
        return np.array(round(value * 2**FRACTION_BITS) * self._party.leads)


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
