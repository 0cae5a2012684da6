"""Tensor operations as torch and ONNX mean them, on top of the builder.

Shapes, axes and constants include the batch here, as they do there. No step lets one row affect another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from capc.errors import InputError
from capc.models import builder
from capc.models.builder import Node, Padding

Head = Literal["sigmoid", "softmax", "log_softmax"]
MIXES_ROWS = "it moves or mixes the rows of a batch"
_MAX_PICKED = 1 << 22


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor that depends on the query. Views stay pending, since most cost nothing in the next layer."""

    base: Node
    shape: tuple[int, ...]
    order: np.ndarray | None = None
    """Where each number of a row lies in the base, unless they all lie in order."""
    head: Head | None = None
    """What has been applied to these logits."""
    unpadded: tuple["Value", Padding] | None = None

    @classmethod
    def query(cls, shape: Sequence[int]) -> "Value":
        return cls(Node(tuple(shape[1:]) or (1,)), tuple(shape))

    def holding(self, node: Node) -> "Value":
        return Value(node, (self.shape[0], *node.shape))

    def node(self, shape: Sequence[int] | None = None) -> Node:
        return builder.reshape(_in_order(self), shape or self.shape[1:] or (1,))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if tuple(shape[:1]) != x.shape[:1]:
        raise InputError(MIXES_ROWS)
    return x if tuple(shape) == x.shape else Value(x.base, tuple(shape), x.order, x.head)


def permute(x: Value, axes: Sequence[int]) -> Value:
    if axes[0] % len(x.shape):
        raise InputError(MIXES_ROWS)
    return _view(x, lambda places: places.transpose(axes))


def take(x: Value, axis: int, indices: Any) -> Value:
    """Along one axis: an index, an array of them, or a slice."""
    axis %= len(x.shape)
    kept = np.arange(x.shape[axis])[indices]
    if np.array_equal(kept, np.arange(x.shape[axis])):
        return x
    if axis == 0:
        raise InputError(MIXES_ROWS)
    if x.head == "softmax" and x.shape[1:] == (2,) and kept.size == 1:
        margin = linear(replace(x, head=None), [[-1.0, 1.0] if kept.item() else [1.0, -1.0]])
        return Value(margin.base, (x.shape[0], *kept.shape), head="sigmoid")
    if x.head not in (None, "sigmoid"):
        raise InputError(f"it takes a part of a {x.head}; return all classes")
    return _view(x, lambda places: places.take(kept, axis))


def head(x: Value, kind: Head, axis: int = 1) -> Value:
    if kind != "sigmoid" and not (axis % len(x.shape) and 1 < x.shape[axis] == prod(x.shape[1:])):
        raise InputError(f"a {kind} must run over all classes of one row, and those must be two or more")
    return Value(x.base, x.shape, x.order, kind)


def linear(x: Value, weight: ArrayLike, bias: ArrayLike | None = None) -> Value:
    """A weight (outputs, inputs)."""
    if not isinstance(x, Value) or isinstance(weight, Value) or isinstance(bias, Value):
        raise InputError("a matrix product must be of the rows by a constant")
    weight = np.asarray(weight, np.float64)
    if weight.ndim != 2 or x.shape[-1] != prod(x.shape[1:]) or len(x.shape) < 2:
        raise InputError("a linear layer needs one vector for each row; flatten its input first")
    if weight.shape[1] != x.shape[-1]:
        raise InputError(f"it takes {weight.shape[1]} inputs, and gets {x.shape[-1]}")
    shape = (*x.shape[:-1], len(weight))
    if x.order is not None:
        spread = np.zeros((prod(x.base.shape), len(weight)))
        np.add.at(spread, x.order, weight.T)
        weight = spread.T
    biases = None if bias is None else np.broadcast_to(_for_each_row(bias, shape).ravel(), len(weight))
    return Value(builder.linear(x.base, weight, biases), shape)


def affine(x: Value, factor: ArrayLike | None, bias: ArrayLike = 0.0) -> Value:
    """x · factor + bias. With no factor, no multiplication is spent."""
    constants = [_for_each_row(each, x.shape) for each in (1.0 if factor is None else factor, bias)]
    shape = x.shape[1:] or (1,)
    # Under a pending view that keeps the channels, the step can still fold into the layer before.
    if x.order is None and x.base.shape[0] == shape[0] and all(c.size == len(c) for c in constants):
        shape = x.base.shape
        constants = [c.reshape(-1, *[1] * (len(shape) - 1)) for c in constants]
    node = x.node(shape)
    node = builder.add([node], bias=constants[1]) if factor is None else builder.scale(node, *constants)
    return Value(node, x.shape)


def add(a: Any, b: Any, factor: float = 1) -> Value:
    """a + factor · b, where either may be a constant."""
    if not isinstance(b, Value):
        return affine(a, None, factor * np.asarray(b, np.float64))
    if not isinstance(a, Value):
        return affine(b, None if factor == 1 else factor, a)
    if a.shape != b.shape:
        raise InputError("a sum of two computed values needs them in one shape")
    if factor not in (1, -1):
        b, factor = affine(b, factor), 1
    return Value(builder.add([a.node(), b.node()], [1, int(factor)]), a.shape)


def multiply(a: Any, b: Any) -> Value:
    if isinstance(a, Value) and isinstance(b, Value):
        raise InputError("it multiplies two computed values")
    return affine(a, b) if isinstance(a, Value) else affine(b, a)


def divide(a: Any, b: Any) -> Value:
    if isinstance(b, Value):
        raise InputError("it divides by a computed value")
    if not np.all(b):
        raise InputError("it divides by zero")
    return affine(a, 1 / np.asarray(b, np.float64))


def batch_norm(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Value:
    factor = (1.0 if weight is None else weight) / np.sqrt(np.asarray(variance, np.float64) + epsilon)
    shift = (0.0 if bias is None else bias) - mean * factor
    return affine(x, *(each.reshape(-1, *[1] * (len(x.shape) - 2)) for each in (factor, shift)))


def relu(x: Value) -> Value:
    return Value(builder.relu(x.base), x.shape, x.order)


def clip(x: Value, low: Any = None, high: Any = None) -> Value:
    if any(isinstance(each, Value) or np.size(each) != 1 for each in (low, high)):
        raise InputError("its limits must be single constants")
    # Exporters write the largest float where there is no limit.
    low, high = (
        None if b is None or abs(np.asarray(b).item()) > 1e38 else np.asarray(b).item() for b in (low, high)
    )
    return Value(builder.clip(x.base, low, high), x.shape, x.order)


def leaky_relu(x: Value, slope: ArrayLike) -> Value:
    return Value(builder.leaky_relu(x.node(), _for_each_row(slope, x.shape)), x.shape)


def concat(parts: Sequence[Any], axis: int) -> Value:
    if not all(isinstance(part, Value) for part in parts):
        raise InputError("it joins a constant to a computed value")
    if (axis := axis % len(parts[0].shape)) != 1:
        raise InputError("only channels can be concatenated" if axis else MIXES_ROWS)
    return parts[0].holding(builder.concat([part.node() for part in parts]))


def pad(x: Value, zeros: Padding) -> Value:
    """Before and after, for every axis."""
    if not np.any(zeros):
        return x
    if np.any(zeros[:2]) or np.min(zeros) < 0:
        raise InputError("padding can only add zeros around the rows and columns")
    channels = x.shape[1]
    copy = np.ones((channels, 1, *[1] * (len(x.shape) - 2)))
    return replace(conv(x, copy, padding=zeros[2:], groups=channels), unpadded=(x, zeros[2:]))


def conv(
    x: Value,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sequence[int] = (1,),
    padding: Padding = ((0, 0),),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    if not isinstance(x, Value) or isinstance(weight, Value) or isinstance(bias, Value):
        raise InputError("a convolution's weights must be constants")
    if weight.ndim != len(x.shape):
        raise InputError("a convolution needs a batch of (channels, columns) or (channels, rows, columns)")
    if x.unpadded:
        x, zeros = x.unpadded
        padding = np.add(padding, zeros).tolist()
    node = builder.conv(
        _image(x),
        weight if weight.ndim == 4 else weight[:, :, None],
        bias,
        stride=_both(x, stride, 1),
        padding=_both(x, padding, (0, 0)),
        dilation=_both(x, dilation, 1),
        groups=groups,
    )
    return _like(x, node)


def max_pool(
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
    ceil: bool,
) -> Value:
    window = _both(x, kernel, 1), _both(x, stride, 1), _both(x, padding, (0, 0)), _both(x, dilation, 1)
    return _like(x, builder.max_pool(_image(x), *window, ceil=ceil))


def average_pool(
    x: Value, kernel: Sequence[int], stride: Sequence[int], padding: Padding, ceil: bool, count_padding: bool
) -> Value:
    window = _both(x, kernel, 1), _both(x, stride, 1), _both(x, padding, (0, 0))
    return _like(x, builder.average_pool(_image(x), *window, ceil=ceil, count_padding=count_padding))


def adaptive_pool(x: Value, size: Sequence[int], *, largest: bool) -> Value:
    pool = builder.adaptive_max_pool if largest else builder.adaptive_average_pool
    return _like(x, pool(_image(x), _both(x, size, 1)))


def reduce(x: Value, axes: Sequence[int] | None, keep: bool, how: Literal["mean", "sum", "max"]) -> Value:
    axes = sorted({axis % len(x.shape) for axis in axes or [0]})
    if axes[0] == 0:
        raise InputError(MIXES_ROWS)
    first, end = axes[0], axes[-1] + 1
    if len(axes) != end - first:
        raise InputError("it must run over neighbouring axes")
    before, count, after = prod(x.shape[1:first]), prod(x.shape[first:end]), prod(x.shape[end:])
    pool = builder.adaptive_max_pool if how == "max" else builder.adaptive_average_pool
    if (first, end) == (2, 4) and len(x.shape) == 4:
        node = pool(x.node(), (1, 1))
    else:
        node = pool(x.node((before, count, after)), (1, after))
    reduced = Value(node, (*x.shape[:first], *[1] * (len(axes) * keep), *x.shape[end:]))
    return affine(reduced, count) if how == "sum" else reduced


def _for_each_row(constant: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A constant that broadcasts to the shape, with the batch's axis taken away."""
    if isinstance(constant, Value):
        raise InputError("it takes a computed value where only a constant can stand")
    values = np.asarray(constant, np.float64)
    if values.ndim > len(shape) or any(
        own not in (1, size) for own, size in zip(values.shape[::-1], shape[::-1], strict=False)
    ):
        raise InputError(f"a constant of the shape {values.shape} does not fit rows of the shape {shape[1:]}")
    values = values.reshape((1,) * (len(shape) - values.ndim) + values.shape)
    if len(values) > 1 and (values != values[0]).any():
        raise InputError("it treats the rows of a batch differently")
    return np.atleast_1d(values[0])


def _view(x: Value, change: Callable[[np.ndarray], np.ndarray]) -> Value:
    order = np.arange(prod(x.shape[1:])) if x.order is None else x.order
    places = change(order.reshape(1, *x.shape[1:]))
    unmoved = np.array_equal(places.ravel(), np.arange(prod(x.base.shape)))
    return Value(x.base, (x.shape[0], *places.shape[1:]), None if unmoved else places.ravel(), x.head)


def _in_order(x: Value) -> Node:
    """Carry out a pending view, with weights of zero and one."""
    if x.order is None:
        return x.base
    size, channels = prod(x.base.shape), (*x.shape, 1)[1]
    if size % channels == 0 and np.array_equal(x.order, np.arange(size).reshape(-1, channels).T.ravel()):
        # From channels last to channels first, as Keras' graphs begin.
        pixels = builder.reshape(x.base, (1, size // channels, channels))
        return builder.conv(pixels, np.eye(channels)[:, None, None])
    if size * len(x.order) > _MAX_PICKED:
        raise InputError("its input is a slice or a permutation of too many values")
    return builder.linear(x.base, x.order[:, None] == np.arange(size))


def _image(x: Value) -> Node:
    """A sequence is an image of one row."""
    if len(x.shape) not in (3, 4):
        raise InputError("it needs a batch of (channels, columns) or (channels, rows, columns)")
    return x.node((x.shape[1], *[1] * (4 - len(x.shape)), *x.shape[2:]))


def _like(x: Value, image: Node) -> Value:
    return Value(image, (x.shape[0], image.shape[0], *image.shape[5 - len(x.shape) :]))


def _both(x: Value, setting: Sequence[Any], neutral: Any) -> list[Any]:
    """A setting for the rows and for the columns, from one for each of x's sides or one for all."""
    sides = len(x.shape) - 2
    return [neutral, *(list(setting) * sides if len(setting) == 1 else setting)][-2:]
