"""torch's aten operators as steps. Each takes aten's arguments, with constants as numpy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from capc.errors import InputError
from capc.models.importers import steps
from capc.models.importers.steps import Value

RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
"""Their result's shape says all."""
COPIES = {"alias", "clone", "detach", "lift_fresh", "_to_copy"}
VIEWS = {*RESHAPES, *COPIES, "permute", "transpose", "t", "select", "slice"}
SHAPE_ONLY = {
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
}


def _convolution(
    x: Value,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Value:
    if transposed:
        raise InputError("transposed convolutions are not supported")
    return steps.conv(
        x, weight, bias, stride=stride, padding=_around(padding), dilation=dilation, groups=groups
    )


def _batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, epsilon: float
) -> Value:
    if training:
        raise InputError("it normalises by the input's own statistics; it needs running ones")
    return steps.batch_norm(x, weight, bias, mean, variance, epsilon)


def _max_pool(
    x: Value, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> Value:
    return steps.max_pool(_images(x), kernel, stride or kernel, _around(padding), dilation, ceil)


def _average_pool(
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor is not None:
        raise InputError("divisor_override is not supported")
    return steps.average_pool(_images(x), kernel, stride or kernel, _around(padding), ceil, count_padding)


def _pad(x: Value, amounts: Sequence[int], value: float = 0) -> Value:
    if value != 0:
        raise InputError("only zeros can pad")
    # torch lists the last axis first.
    pairs = np.reshape([*amounts, *[0] * (2 * len(x.shape) - len(amounts))], (-1, 2))
    return steps.pad(x, pairs[::-1].tolist())


def _addmm(bias: Any, x: Any, weight: Any, beta: float = 1, alpha: float = 1) -> Value:
    if isinstance(weight, Value) or isinstance(bias, Value):
        raise InputError("a matrix product must be of the rows by a constant")
    return steps.linear(x, alpha * weight.T, beta * bias)


def _transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    axes = list(range(len(x.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return steps.permute(x, axes)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise InputError("rounding is not supported")
    return steps.divide(a, b)


def _reduction(how: Any) -> Callable[..., Value]:
    return lambda x, axes=None, keep=False, dtype=None: steps.reduce(x, axes, keep, how)


def _around(padding: Sequence[int]) -> list[tuple[int, int]]:
    return [(each, each) for each in padding]


def _images(x: Value) -> Value:
    if len(x.shape) != 4:
        raise InputError("it needs a batch of (channels, rows, columns)")
    return x


OPERATORS: dict[str, Callable[..., Value]] = {
    "addmm": _addmm,
    "mm": lambda x, weight: _addmm(0.0, x, weight),
    "mv": lambda x, weight: steps.reshape(
        _addmm(0.0, x, weight if isinstance(weight, Value) else weight[:, None]), x.shape[:1]
    ),
    "convolution": _convolution,
    "_convolution": lambda *arguments: _convolution(*arguments[:9]),
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda *given: steps.batch_norm(*given[:5], given[6]),  # type: ignore[call-arg]
    "relu": steps.relu,
    "hardtanh": lambda x, low=-1, high=1: steps.clip(x, low, high),
    "clamp": steps.clip,
    "clamp_min": steps.clip,
    "clamp_max": lambda x, high: steps.clip(x, None, high),
    "leaky_relu": lambda x, slope=0.01: steps.leaky_relu(x, slope),
    "_prelu_kernel": steps.leaky_relu,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
    "_adaptive_avg_pool2d": lambda x, size: steps.adaptive_pool(_images(x), size, largest=False),
    "adaptive_max_pool2d": lambda x, size: steps.adaptive_pool(_images(x), size, largest=True),
    "mean": _reduction("mean"),
    "sum": _reduction("sum"),
    "amax": _reduction("max"),
    "add": lambda a, b, alpha=1: steps.add(a, b, alpha),
    "sub": lambda a, b, alpha=1: steps.add(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: steps.add(b, a, -alpha),
    "neg": lambda x: steps.affine(x, -1.0),
    "mul": steps.multiply,
    "div": _divide,
    "cat": lambda parts, axis=0: steps.concat(parts, axis),
    "constant_pad_nd": _pad,
    "permute": steps.permute,
    "transpose": _transpose,
    "t": _transpose,
    "select": steps.take,
    "slice": lambda x, axis=0, start=None, end=None, step=1: steps.take(x, axis, slice(start, end, step)),
    "sigmoid": lambda x: steps.head(x, "sigmoid"),
    "_softmax": lambda x, axis, _: steps.head(x, "softmax", axis),
    "_log_softmax": lambda x, axis, _: steps.head(x, "log_softmax", axis),
}
