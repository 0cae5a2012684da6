"""The public half of a model: its layers, how they connect and their shapes, with no weights."""

from functools import cached_property
from math import prod
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from capc.models.layers import (
    Concat,
    Curved,
    Encoding,
    Layer,
    Linear,
    MatMul,
    Shape,
    Slice,
    Sum,
    Transpose,
    Weighted,
)

MAX_LAYERS = 4000
MAX_VALUES = 1 << 26
MAX_MULTIPLICATIONS = 1 << 36
"""For one query. A ResNet-50 has 2^20 values in its widest layer, and 2^32 multiplications."""


class Architecture(BaseModel):
    """Layers in the order that they run. The last gives one logit for each label."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input_shape: tuple[PositiveInt, ...] = Field(min_length=1, max_length=4)
    layers: tuple[Layer, ...] = Field(min_length=1, max_length=MAX_LAYERS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(max(layer.inputs) > at for at, layer in enumerate(self.layers)):
            raise ValueError("a layer takes a value that is not yet computed")
        if min(map(min, self.shapes)) < 1 or max(self.sizes[0], self.width) > MAX_VALUES:
            raise ValueError(f"every layer must hold 1 to {MAX_VALUES:,} values")
        if self.multiplications > MAX_MULTIPLICATIONS:
            raise ValueError(f"a query may take at most {MAX_MULTIPLICATIONS:,} multiplications")
        if len(self.shapes[-1]) != 1:
            raise ValueError(f"the model must give one logit for each label, and gives {self.shapes[-1]}")
        # Weights bring a value from the querier's scale to the teacher's.
        joined = (
            i for layer in self.layers if isinstance(layer, Sum | Concat | Curved) for i in layer.inputs
        )
        if self.unweighted & {*joined, len(self.layers)}:
            raise ValueError("the query must pass a layer with weights before it is joined or given out")
        if any(
            isinstance(each, Encoding) or (self.encoding and 0 in each.inputs) for each in self.layers[1:]
        ):
            raise ValueError("only the first layer may encode the query, and then no other may take it")
        return self

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """Of the query, and then of each layer's output."""
        shapes = [self.input_shape]
        for layer in self.layers:
            shapes.append(layer.output_shape(*(shapes[i] for i in layer.inputs)))
        return tuple(shapes)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(prod, self.shapes))

    @property
    def encoding(self) -> Encoding | None:
        """The first layer, if the querier applies it itself."""
        return self.layers[0] if isinstance(self.layers[0], Encoding) else None

    @cached_property
    def curved(self) -> bool:
        """Whether some layer does not commute with a positive factor."""
        return any(isinstance(layer, Curved) for layer in self.layers)

    @cached_property
    def beyond_relu(self) -> str | None:
        """The first kind of layer that a convolutional network of ReLUs does not have."""
        kinds = Curved | Encoding | Slice | Transpose
        found = (layer for layer in self.layers if isinstance(layer, kinds))
        return next((getattr(layer, "function", layer.op) for layer in found), None)

    @cached_property
    def unweighted(self) -> frozenset[int]:
        """The values that depend on the query alone."""
        values = {0}
        for at, layer in enumerate(self.layers):
            if not isinstance(layer, Weighted) and values.issuperset(layer.inputs):
                values.add(at + 1)
        return frozenset(values)

    @cached_property
    def weight_shapes(self) -> dict[int, tuple[int, int]]:
        """(outputs, inputs for each) of each layer that has weights, by the layer's position."""
        return {
            at: layer.weight_shape(self.shapes[layer.inputs[0]])
            for at, layer in enumerate(self.layers)
            if isinstance(layer, Weighted)
        }

    @cached_property
    def bias_sizes(self) -> dict[int, int]:
        layers = enumerate(self.layers)
        return {at: self.shapes[at + 1][0] for at, layer in layers if isinstance(layer, Weighted | Sum)}

    @cached_property
    def spent_after(self) -> tuple[tuple[int, ...], ...]:
        """For each layer, the values that no later layer takes."""
        last = {i: at for at, layer in enumerate(self.layers) for i in layer.inputs}
        return tuple(
            tuple(i for i in set(layer.inputs) if last[i] == at) for at, layer in enumerate(self.layers)
        )

    @cached_property
    def width(self) -> int:
        """The values in the widest layer, for one query; more, where many layers' outputs wait at once."""
        widest = waiting = 0
        for at, layer in enumerate(self.layers):
            spread = (
                0 if isinstance(layer, Linear) else prod(layer.spread_shape(self.shapes[layer.inputs[0]]))
            )
            waiting += self.sizes[at + 1]
            widest = max(widest, spread, self.sizes[at + 1], waiting // 4)
            waiting -= sum(self.sizes[i] for i in self.spent_after[at] if i)
        return widest

    @property
    def outputs(self) -> int:
        return self.sizes[-1]

    @cached_property
    def multiplications(self) -> int:
        """For one teacher on one query."""
        weighted = sum(self.sizes[at + 1] * inner for at, (_, inner) in self.weight_shapes.items())
        return weighted + self.matrix_multiplications

    @cached_property
    def matrix_multiplications(self) -> int:
        """Those of them that lie in products of two secret matrices."""
        products = ((at, layer) for at, layer in enumerate(self.layers) if isinstance(layer, MatMul))
        return sum(self.sizes[at + 1] * self.shapes[layer.inputs[0]][-1] for at, layer in products)
