"""The public agreement on what a record is: its features, how they are scaled, and its labels."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from os import PathLike
from typing import Annotated, Any, Final, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from capc.documents import MAX_SCHEMA_BYTES, check_version, parse, read_text
from capc.errors import InputError
from capc.files import user_path

# An even coin's standard deviation. Dividing by a rare indicator's own would blow it up past the bound.
INDICATOR_SCALE: Final = 0.5
MAX_INPUTS: Final = 1 << 24

Name = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Modality = Literal["text", "image"]
Recipe = Literal[1, 2]
"""How a backbone is run: 1 is release 0.1's way, and 2 follows the backbone's own library."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class NumericFeature(_Frozen):
    """One input: (value - centre) / scale."""

    kind: Literal["numeric"] = "numeric"
    name: Name
    centre: float
    scale: Positive
    unit: Name | None = None
    bounds: tuple[float, float] | None = None  # a value beyond them is clipped, and reported

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bounds and not self.bounds[0] <= self.centre <= self.bounds[1]:
            raise ValueError("bounds must be [lowest, highest], with the centre between them")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)


class CategoryFeature(_Frozen):
    """One input for each category: (its indicator - its share of the public rows) / INDICATOR_SCALE."""

    kind: Literal["category"] = "category"
    name: Name
    categories: tuple[Name, ...] = Field(min_length=1)
    shares: tuple[Share, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        _refuse_repeats("category", self.categories)
        if len(self.shares) != len(self.categories):
            raise ValueError(f"{len(self.categories)} categories, but {len(self.shares)} shares")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"{self.name}={category}" for category in self.categories)


class BackboneIdentity(_Frozen):
    """Which public network makes the embeddings. All parties must run the same one."""

    name: Name
    revision: str | None = None  # the commit at huggingface.co; None for a folder
    fingerprint: Name  # of the weights and their configuration
    modality: Modality
    image_size: int | None = None  # None for the model's own
    recipe: Recipe = 1

    @model_serializer(mode="wrap")
    def _without_first_recipe(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Release 0.1 refuses a field that it does not know."""
        return {key: value for key, value in serialize(self).items() if (key, value) != ("recipe", 1)}

    def same_as(self, other: Self) -> bool:
        """A copy in a folder is the same backbone."""
        deciding = ("fingerprint", "image_size", "recipe")
        return all(getattr(self, name) == getattr(other, name) for name in deciding)

    def __str__(self) -> str:
        name = f"{self.name}@{self.revision}" if self.revision else self.name
        return f"{name} at {self.image_size} pixels" if self.image_size else name


class EmbeddedFeature(_Frozen):
    """A text or an image. One input for each axis: axis · (the backbone's embedding - centre)."""

    kind: Literal["embedded"] = "embedded"
    name: Name
    backbone: BackboneIdentity
    centre: tuple[float, ...] = Field(min_length=1, repr=False)
    axes: tuple[tuple[float, ...], ...] = Field(min_length=1, repr=False)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(len(axis) != len(self.centre) for axis in self.axes):
            raise ValueError(f"each axis needs {len(self.centre)} numbers, as the centre has")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"{self.name}#{index + 1}" for index in range(len(self.axes)))


class PixelFeature(_Frozen):
    """An image. One input for each pixel of each channel, from 0 (black) to 1, in the order of `shape`."""

    kind: Literal["pixels"] = "pixels"
    name: Name
    shape: tuple[Literal[1, 3], PositiveInt, PositiveInt]  # channels, height, width

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"{self.name}#{index + 1}" for index in range(math.prod(self.shape)))


Feature = NumericFeature | CategoryFeature | EmbeddedFeature | PixelFeature


class Chain(_Frozen):
    """The time to one event, as a label for each interval between its horizons.

    A label says whether the event fell in its interval, and is known only for people who were still at risk
    at its start. So a model learns hazards, which `Schema.risks` turns into risks by each horizon.
    """

    name: Name
    unit: Literal["days", "weeks", "months", "years"]
    horizons: tuple[Positive, ...] = Field(min_length=1)
    labels: tuple[Name, ...] = ()  # one for each horizon; by default such as death_5y

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(earlier >= later for earlier, later in pairwise(self.horizons)):
            raise ValueError("horizons must rise, as in [1, 3, 5]")
        if not self.labels:
            named = tuple(f"{self.name}_{horizon:g}{self.unit[0]}" for horizon in self.horizons)
            object.__setattr__(self, "labels", named)
        if len(self.labels) != len(self.horizons):
            raise ValueError(f"{len(self.horizons)} horizons, but {len(self.labels)} labels")
        return self


class Schema(_Frozen):
    """Every party sees this, so it is declared or drafted from public rows, never from an answerer's."""

    version: Literal[1] = 1
    features: tuple[Annotated[Feature, Field(discriminator="kind")], ...] = Field(min_length=1)
    labels: tuple[Name, ...] = ()  # those of a chain follow the others, unless they are listed
    single_label: bool = False  # the labels are classes, and each record has exactly one
    input_bound: Positive = 4.0
    class_column: Name = "class"  # with single_label, the column of a site's export that holds the class
    chains: tuple[Chain, ...] = ()

    @model_serializer(mode="wrap")
    def _without_no_chains(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Release 0.1 refuses a field that it does not know."""
        return {key: value for key, value in serialize(self).items() if key != "chains" or value}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if chained := self.chained:
            if self.single_label:
                raise ValueError("chains are yes-or-no labels, so they do not go with single_label")
            _refuse_repeats("chain", (chain.name for chain in self.chains))
            _refuse_repeats("a chain's label", chained)
            unlisted = (label for label in chained if label not in self.labels)
            object.__setattr__(self, "labels", (*self.labels, *unlisted))
            taken = {*self.labels, *(feature.name for feature in self.features)}
            if both := [chain.name for chain in self.chains if chain.name in taken]:
                raise ValueError(f"{both[0]!r} names a chain, and also a feature or a label")
        if not self.labels:
            raise ValueError("give at least one label, in labels")
        _refuse_repeats("feature", (feature.name for feature in self.features))
        _refuse_repeats("label", self.labels)
        if self.single_label and len(self.labels) < 2:
            raise ValueError("single_label needs two or more classes as labels")
        if self.input_shape[0] > MAX_INPUTS:
            raise ValueError(f"a record may have at most {MAX_INPUTS:,} inputs")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of a model's inputs, in order."""
        return tuple(column for feature in self.features for column in feature.columns)

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The columns of a table that hold the labels."""
        return (self.class_column,) if self.single_label else self.labels

    @property
    def chained(self) -> tuple[str, ...]:
        """The labels that are intervals of a chain."""
        return tuple(label for chain in self.chains for label in chain.labels)

    def risks(self, probabilities: ArrayLike) -> NDArray[np.float64]:
        """Of a model's `probabilities` (rows, labels), a chain's hazards become risks by each horizon.

        An unknown (NaN) hazard leaves the risks from its horizon on unknown.
        """
        risks = np.array(probabilities, np.float64)
        for chain in self.chains:
            places = [self.labels.index(label) for label in chain.labels]
            risks[..., places] = 1 - np.cumprod(1 - risks[..., places], axis=-1)
        return risks

    @property
    def input_shape(self) -> tuple[int]:
        widths = (math.prod(f.shape) if f.kind == "pixels" else len(f.columns) for f in self.features)
        return (sum(widths),)

    @property
    def pixels(self) -> PixelFeature | None:
        """The feature that is an image's own pixels."""
        return next((feature for feature in self.features if isinstance(feature, PixelFeature)), None)

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        """(channels, height, width), if a row of inputs is one image and nothing else."""
        return self.pixels.shape if self.pixels and len(self.features) == 1 else None

    @property
    def embedded(self) -> EmbeddedFeature | None:
        """The feature that needs a backbone."""
        return next((feature for feature in self.features if isinstance(feature, EmbeddedFeature)), None)

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read the `text` that `to_json` gave."""
        text = text if isinstance(text, str) else text.decode(errors="surrogateescape")
        return cls._checked(parse(text, "JSON", "The schema"), "The schema cannot be used:")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read the schema file at `path`, in TOML or JSON."""
        path = user_path(path)
        text = read_text(path, "draft a schema with `capc schema`", MAX_SCHEMA_BYTES)
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        content = parse(text, "JSON" if is_json else "TOML", f"The schema {path}")
        check_version({"version": 1} | content, 1, f"The schema {path}")
        return cls._checked(content, f"The schema cannot be used ({path}):")

    @classmethod
    def _checked(cls, content: dict[str, Any], heading: str) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            problems = [
                f"  {_place(content, problem['loc'])}: {problem['msg'].removeprefix('Value error, ')}"
                for problem in error.errors(include_input=False)[:10]
            ]
            raise InputError("\n".join([heading, *problems])) from None


def _place(content: Any, location: tuple[int | str, ...]) -> str:
    """Name a feature as its editor knows it, and not by its number."""
    if location[:1] == ("features",) and len(location) > 1:
        feature = content["features"][location[1]]
        if isinstance(feature, dict) and "name" in feature:
            return ", ".join([f"feature {feature['name']!r}", *map(str, location[3:4])])
    return ".".join(map(str, location)) or "schema"


def _refuse_repeats(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{what} {name!r} is listed {count} times")
