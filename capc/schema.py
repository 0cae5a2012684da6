"""The public agreement on what a record is: its features, how they are scaled, and its labels."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from capc.errors import InputError

# An even coin's standard deviation. Dividing by a rare indicator's own would blow it up past the bound.
INDICATOR_SCALE: Final = 0.5

Name = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Modality = Literal["text", "image"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class NumericFeature(_Frozen):
    """One input: (value - centre) / scale."""

    kind: Literal["numeric"] = "numeric"
    name: Name
    centre: float
    scale: Positive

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
    revision: str | None  # the commit at huggingface.co; None for a folder
    fingerprint: Name  # of the weights and their configuration
    modality: Modality
    image_size: int | None = None  # None for the model's own

    def same_as(self, other: Self) -> bool:
        """A copy in a folder is the same backbone."""
        return (self.fingerprint, self.image_size) == (other.fingerprint, other.image_size)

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


Feature = NumericFeature | CategoryFeature | EmbeddedFeature


class Schema(_Frozen):
    """Every party sees this, so it is declared or drafted from public rows, never from an answerer's."""

    version: Literal[1] = 1
    features: tuple[Annotated[Feature, Field(discriminator="kind")], ...] = Field(min_length=1)
    labels: tuple[Name, ...] = Field(min_length=1)
    single_label: bool = False  # the labels are classes, and each record has exactly one
    input_bound: Positive = 4.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        _refuse_repeats("feature", (feature.name for feature in self.features))
        _refuse_repeats("label", self.labels)
        if self.single_label and len(self.labels) < 2:
            raise ValueError("single_label needs two or more classes as labels")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of a model's inputs, in order."""
        return tuple(column for feature in self.features for column in feature.columns)

    @property
    def input_shape(self) -> tuple[int]:
        return (len(self.columns),)

    @property
    def embedded(self) -> EmbeddedFeature | None:
        """The feature that needs a backbone."""
        return next((feature for feature in self.features if isinstance(feature, EmbeddedFeature)), None)

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problems = [
                f"  {'.'.join(map(str, problem['loc'])) or 'schema'}: {problem['msg']}"
                for problem in error.errors()
            ]
            raise InputError("\n".join(["The schema cannot be used:", *problems])) from None


def _refuse_repeats(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{what} {name!r} is listed {count} times")
