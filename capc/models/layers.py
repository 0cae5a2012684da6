"""The kinds of layer that run under secret sharing, and the shapes that they take and give.

A shape leaves out the queries. Its first axis is the channels, and an image is (channels, rows, columns).
Tokens are an image of one row, so that a linear layer over them is a convolution of one tap.
"""

from math import prod
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from capc.mpc.ring import WEIGHT_ONE

_MAX_INPUTS = 256
_MAX_ROW = 1 << 20

Shape = tuple[int, ...]
Count = Annotated[int, Field(ge=1, le=1 << 26)]
Pair = tuple[Count, Count]
Span = tuple[NonNegativeInt, Count, Count]
Axis = Annotated[int, Field(ge=0, le=3)]
Function = Literal["gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]


class _Layer(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    inputs: tuple[NonNegativeInt, ...] = Field(min_length=1, max_length=1)
    """Value 0 is the query, and value i + 1 is the output of layer i."""

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape

    def spread_shape(self, shape: Shape) -> Shape:
        """The most that the layer holds on the way, beside its output."""
        return shape


class Linear(_Layer):
    """A fully connected layer on its flattened input."""

    op: Literal["linear"] = "linear"
    outputs: PositiveInt

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (self.outputs,)

    def weight_shape(self, shape: Shape) -> tuple[int, int]:
        return self.outputs, prod(shape)


class Conv(_Layer):
    op: Literal["conv"] = "conv"
    outputs: PositiveInt
    kernel: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[tuple[NonNegativeInt, NonNegativeInt], tuple[NonNegativeInt, NonNegativeInt]]
    """Zeros above and below, then left and right."""
    groups: PositiveInt = 1

    def spread_shape(self, shape: Shape) -> Shape:
        channels, *sides = _image(shape)
        return channels, *(side + sum(zeros) for side, zeros in zip(sides, self.padding, strict=True))

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        channels, *sides = self.spread_shape(shape)
        if channels % self.groups or self.outputs % self.groups:
            raise ValueError("a convolution's groups must divide its channels")
        axes = zip(sides, self.kernel, self.stride, self.dilation, strict=True)
        return self.outputs, *((side - 1 - gap * (taps - 1)) // step + 1 for side, taps, step, gap in axes)

    def weight_shape(self, shape: Shape) -> tuple[int, int]:
        return self.outputs, shape[0] // self.groups * prod(self.kernel)


class Scale(_Layer):
    """A factor and a bias for each channel: a batch normalisation that could not be folded."""

    op: Literal["scale"] = "scale"

    def weight_shape(self, shape: Shape) -> tuple[int, int]:
        return shape[0], 1


class Sum(_Layer):
    """Adds or subtracts its inputs, and adds a bias for each channel. Two inputs broadcast."""

    op: Literal["sum"] = "sum"
    inputs: tuple[NonNegativeInt, ...] = Field(min_length=1, max_length=_MAX_INPUTS)
    signs: tuple[Literal[1, -1], ...]

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if len(self.signs) != len(self.inputs) or (len(others) > 1 and set(others) != {shape}):
            raise ValueError("a sum needs inputs of one shape, and a sign for each")
        return _broadcast("a sum", shape, *others)


class Concat(_Layer):
    """Along the channels."""

    op: Literal["concat"] = "concat"
    inputs: tuple[NonNegativeInt, ...] = Field(min_length=1, max_length=_MAX_INPUTS)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if any(other[1:] != shape[1:] for other in others):
            raise ValueError("concatenated values may differ in their channels only")
        return shape[0] + sum(other[0] for other in others), *shape[1:]


class Relu(_Layer):
    op: Literal["relu"] = "relu"


class Reshape(_Layer):
    op: Literal["reshape"] = "reshape"
    shape: tuple[PositiveInt, ...] = Field(min_length=1, max_length=4)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if prod(shape) != prod(self.shape):
            raise ValueError(f"the shape {shape} cannot become {self.shape}")
        return self.shape


class _Pool(_Layer):
    rows: tuple[Span, ...]
    columns: tuple[Span, ...]

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        channels, *sides = _image(shape)
        for side, spans in zip(sides, (self.rows, self.columns), strict=True):
            if not all(start < stop <= side for start, stop, _ in spans):
                raise ValueError("a pooling window lies outside the image")
        return channels, len(self.rows), len(self.columns)

    def spread_shape(self, shape: Shape) -> Shape:
        return shape[0], len(self.rows), shape[2]


class MaxPool(_Pool):
    """Each output row, and each column, has its window: a start, a stop and a step."""

    op: Literal["max_pool"] = "max_pool"

    def spread_shape(self, shape: Shape) -> Shape:
        down, across = (
            len(spans) * max((len(range(*span)) for span in spans), default=0)
            for spans in (self.rows, self.columns)
        )
        return shape[0], max(down * shape[2], len(self.rows) * across)


class AveragePool(_Pool):
    """Each output row, and each column, has its window: a start, a stop and a divisor."""

    op: Literal["average_pool"] = "average_pool"

    def factors(self) -> np.ndarray:
        """One over each window's divisor, rounded as a weight is."""
        divisors = np.outer(np.array(self.rows, float)[:, 2], np.array(self.columns, float)[:, 2])
        return np.rint(WEIGHT_ONE / divisors) / WEIGHT_ONE

    def sums(self, x: np.ndarray, axis: int) -> np.ndarray:
        """Each window's sum, where the rows lie along `axis` and the columns along the next."""
        for at, spans in enumerate((self.rows, self.columns), axis):
            before = (slice(None),) * at
            x = np.stack([x[*before, start:stop].sum(at) for start, stop, _ in spans], at)
        return x


class Step(_Layer):
    """1 where the input is above zero, and else 0."""

    op: Literal["step"] = "step"


class Smooth(_Layer):
    op: Literal["smooth"] = "smooth"
    function: Function


class Product(_Layer):
    """Of two values, entry by entry. They broadcast."""

    op: Literal["product"] = "product"
    inputs: tuple[NonNegativeInt, ...] = Field(min_length=2, max_length=2)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return _broadcast("a product", shape, *others)


class MatMul(_Layer):
    """The matrix product of two values, over their last two axes."""

    op: Literal["matmul"] = "matmul"
    inputs: tuple[NonNegativeInt, ...] = Field(min_length=2, max_length=2)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        (other,) = others
        if len(shape) < 2 or other[:-1] != (*shape[:-2], shape[-1]):
            raise ValueError(f"matrices of the shapes {shape} and {other} cannot be multiplied")
        return *shape[:-1], other[-1]


class _AlongAxis(_Layer):
    axis: Axis

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if self.axis >= len(shape):
            raise ValueError(f"the shape {shape} has no axis {self.axis}")
        return shape


class _OfRows(_AlongAxis):
    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if super().output_shape(shape)[self.axis] > _MAX_ROW:
            raise ValueError(f"a normalisation or a softmax may span at most {_MAX_ROW:,} values")
        return shape

    def spread_shape(self, shape: Shape) -> Shape:
        """However short a row is, finding its sum's exponent takes about as much as sixteen values."""
        return *shape[: self.axis], max(16, shape[self.axis]), *shape[self.axis + 1 :]


class Normalize(_OfRows):
    """(x - mean) / sqrt(variance + epsilon) along one axis: LayerNorm or GroupNorm, before its weights."""

    op: Literal["normalize"] = "normalize"
    epsilon: float = Field(ge=0, le=1)


class Softmax(_OfRows):
    op: Literal["softmax"] = "softmax"


class Slice(_AlongAxis):
    op: Literal["slice"] = "slice"
    span: Span
    """A start, a stop and a step."""

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if not self.span[0] < self.span[1] <= super().output_shape(shape)[self.axis]:
            raise ValueError(f"a slice lies outside the shape {shape}")
        return *shape[: self.axis], len(range(*self.span)), *shape[self.axis + 1 :]

    def of(self, x: np.ndarray, first: int) -> np.ndarray:
        """Where the shape's axes start at `first`. A view would keep all of `x` in memory, uncounted."""
        return x[*(slice(None),) * (first + self.axis), slice(*self.span)].copy()


class Transpose(_Layer):
    op: Literal["transpose"] = "transpose"
    order: tuple[Axis, ...] = Field(max_length=4)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if sorted(self.order) != list(range(len(shape))):
            raise ValueError(f"{self.order} is no order of the axes of {shape}")
        return tuple(shape[axis] for axis in self.order)

    def of(self, x: np.ndarray, first: int) -> np.ndarray:
        """Where the shape's axes start at `first`."""
        return np.moveaxis(x, [first + axis for axis in self.order], range(first, first + len(self.order)))


class OneHot(_Layer):
    """From a query of token ids to (vocabulary, 1, tokens), which a convolution then embeds.

    An id outside the vocabulary gives zeros.
    """

    op: Literal["one_hot"] = "one_hot"
    vocabulary: int = Field(ge=1, le=1 << 24)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return self.vocabulary, 1, prod(shape)


class Digits(_Layer):
    """Each input as two digits that keep the order of float32, and a flag for an empty one. See digits.py."""

    op: Literal["digits"] = "digits"
    zero_is_empty: bool = False

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (3 * prod(shape),)


Encoding = OneHot | Digits
"""Only a model's first layer can be one. The querier applies it to its own query, before that is shared."""
Weighted = Linear | Conv | Scale
Moving = Reshape | Slice | Transpose
"""These only move values."""
Curved = Step | Smooth | Product | MatMul | Normalize | Softmax
"""These do not commute with a positive factor, as all others do."""
Layer = Annotated[
    Weighted | Sum | Concat | Relu | MaxPool | AveragePool | Moving | Curved | Encoding,
    Field(discriminator="op"),
]


def _broadcast(what: str, *shapes: Shape) -> Shape:
    if len(set(map(len, shapes))) > 1 or any(
        len(set(sides) - {1}) > 1 for sides in zip(*shapes, strict=True)
    ):
        raise ValueError(f"{what} needs inputs of one shape, but for axes of length 1")
    return tuple(map(max, zip(*shapes, strict=True)))


def _image(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise ValueError(f"a convolution or pooling needs (channels, rows, columns), and got {shape}")
    return shape
