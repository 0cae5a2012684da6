"""Each layer in the clear, in floating point. A value is (teachers or 1, queries, *shape)."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import TypeVar, assert_never

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from capc.models import digits, layers
from capc.models.architecture import Architecture
from capc.models.layers import Layer
from capc.mpc.functions import SMOOTH

Value = TypeVar("Value")


def walk(architecture: Architecture, query: Value, step: Callable[[int, Layer, list[Value]], Value]) -> Value:
    """The last layer's value, where `step` gives each layer's from its position and its inputs."""
    values = {0: query}
    for at, layer in enumerate(architecture.layers):
        values[at + 1] = step(at, layer, [values[i] for i in layer.inputs])
        for i in architecture.spent_after[at]:
            del values[i]
    return values[len(architecture.layers)]


def apply(
    layer: Layer, inputs: list[np.ndarray], weight: np.ndarray | None = None, bias: np.ndarray | None = None
) -> np.ndarray:
    y = _unbiased(layer, inputs, np.empty(0) if weight is None else weight)
    return y if bias is None else y + _by_channel(bias, y)


def _unbiased(layer: Layer, inputs: list[np.ndarray], weight: np.ndarray) -> np.ndarray:
    x = inputs[0]
    match layer:
        case layers.Linear():
            return x.reshape(*x.shape[:2], weight.shape[2]) @ weight.transpose(0, 2, 1)
        case layers.Conv():
            return _convolve(layer, weight, x)
        case layers.Scale():
            return x * _by_channel(weight[:, :, 0], x)
        case layers.Sum():
            return reduce(np.add, (sign * each for sign, each in zip(layer.signs, inputs, strict=True)))
        case layers.Concat():
            return np.concatenate(inputs, 2)
        case layers.Relu():
            return np.maximum(x, 0)
        case layers.Reshape():
            return x.reshape(*x.shape[:2], *layer.shape)
        case layers.MaxPool():
            x = np.stack([x[..., slice(*span), :].max(-2) for span in layer.rows], -2)
            return np.stack([x[..., slice(*span)].max(-1) for span in layer.columns], -1)
        case layers.AveragePool():
            return layer.sums(x, 3) * layer.factors().astype(x.dtype)
        case layers.Slice() | layers.Transpose():
            return layer.of(x, 2)
        case layers.OneHot():
            ids = np.rint(x).reshape(*x.shape[:2], 1, 1, prod(x.shape[2:]))
            return (ids == np.arange(layer.vocabulary)[:, None, None]).astype(x.dtype)
        case layers.Digits():
            return digits.split(x.reshape(*x.shape[:2], prod(x.shape[2:])), layer.zero_is_empty)
        case layers.Step():
            return (x > 0).astype(x.dtype)
        case layers.Smooth():
            return SMOOTH[layer.function].exact(x)
        case layers.Product():
            return x * inputs[1]
        case layers.MatMul():
            return x @ inputs[1]
        case layers.Normalize():
            centred = x - x.mean(layer.axis + 2, keepdims=True)
            variance = np.square(centred).mean(layer.axis + 2, keepdims=True)
            return centred / np.sqrt(variance + max(layer.epsilon, 1e-30))
        case layers.Softmax():
            powers = np.exp(x - x.max(layer.axis + 2, keepdims=True))
            return powers / powers.sum(layer.axis + 2, keepdims=True)
    assert_never(layer)


def _by_channel(numbers: np.ndarray, like: np.ndarray) -> np.ndarray:
    return numbers.reshape(len(numbers), 1, -1, *[1] * (like.ndim - 3))


def _convolve(layer: layers.Conv, weight: np.ndarray, x: np.ndarray) -> np.ndarray:
    (step_y, step_x), (gap_y, gap_x) = layer.stride, layer.dilation
    window = [gap * (taps - 1) + 1 for gap, taps in zip(layer.dilation, layer.kernel, strict=True)]
    patches = sliding_window_view(np.pad(x, [(0, 0)] * 3 + [*layer.padding]), window, (3, 4))
    patches = patches[..., ::step_y, ::step_x, ::gap_y, ::gap_x].transpose(0, 1, 2, 5, 6, 3, 4)
    teachers, outputs, inner = weight.shape
    columns = patches.reshape(*x.shape[:2], layer.groups, inner, patches.shape[-2] * patches.shape[-1])
    y = weight.reshape(teachers, 1, layer.groups, -1, inner) @ columns
    return y.reshape(teachers, x.shape[1], outputs, *patches.shape[-2:])
