"""The public half of a model: its layers and their shapes, with no weights."""

from functools import cached_property
from math import prod
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

Shape = tuple[int, ...]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Linear(_Frozen):
    """A fully connected layer on its flattened input."""

    op: Literal["linear"] = "linear"
    outputs: PositiveInt


class Relu(_Frozen):
    op: Literal["relu"] = "relu"


Layer = Annotated[Linear | Relu, Field(discriminator="op")]


class Architecture(_Frozen):
    """A chain of layers that ends in one logit for each label."""

    input_shape: tuple[PositiveInt, ...] = Field(min_length=1, max_length=4)
    layers: tuple[Layer, ...] = Field(min_length=1, max_length=2000)

    @model_validator(mode="after")
    def _ends_in_logits(self) -> Self:
        if not isinstance(self.layers[-1], Linear):
            raise ValueError("the last layer must be linear, and give one logit for each label")
        return self

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """How many values enter the model, and then leave each layer, for one query."""
        sizes = [prod(self.input_shape)]
        for layer in self.layers:
            sizes.append(layer.outputs if isinstance(layer, Linear) else sizes[-1])
        return tuple(sizes)

    @cached_property
    def weight_shapes(self) -> dict[int, tuple[int, int]]:
        """(outputs, inputs) of each layer that has weights, by the layer's position."""
        return {
            at: (layer.outputs, self.sizes[at])
            for at, layer in enumerate(self.layers)
            if isinstance(layer, Linear)
        }

    @property
    def outputs(self) -> int:
        return self.sizes[-1]
