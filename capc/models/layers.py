"""The kinds of layer that run under secret sharing, and the shapes that they take and give.

A shape leaves out the queries. Its first axis is the channels, and an image is (channels, rows, columns).
"""

from math import prod
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from capc.mpc.ring import WEIGHT_ONE

_MAX_INPUTS = 256

Shape = tuple[int, ...]
Step = Annotated[int, Field(ge=1, le=1 << 26)]
Pair = tuple[Step, Step]
Span = tuple[NonNegativeInt, Step, Step]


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
    """Adds or subtracts its inputs, and adds a bias for each channel."""

    op: Literal["sum"] = "sum"
    inputs: tuple[NonNegativeInt, ...] = Field(min_length=1, max_length=_MAX_INPUTS)
    signs: tuple[Literal[1, -1], ...]

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if len(self.signs) != len(self.inputs) or set(others) - {shape}:
            raise ValueError("a sum needs inputs of one shape, and a sign for each")
        return shape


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


Weighted = Linear | Conv | Scale
Layer = Annotated[
    Linear | Conv | Scale | Sum | Concat | Relu | Reshape | MaxPool | AveragePool, Field(discriminator="op")
]


def _image(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise ValueError(f"a convolution or pooling needs (channels, rows, columns), and got {shape}")
    return shape
