"""Questions about how the inputs vary, so that a gradient's noise can be spread evenly over them."""

from dataclasses import dataclass

import numpy as np

from capc.errors import InputError
from capc.sums.question import Parts, Question, Rows

MAX_SQUARE_SIDE = 4096


def check_arrays(question: Question, **dimensions: int) -> None:
    """Each named field is an array of finite floats. So the question's bytes bound the size of its work."""
    for name, wanted in dimensions.items():
        array = getattr(question, name)
        if not (
            isinstance(array, np.ndarray)
            and array.dtype.kind == "f"
            and array.ndim == wanted
            # An empty array takes no bytes, however long its other side.
            and (array.size or not any(array.shape[1:]))
            and np.isfinite(array).all()
        ):
            raise InputError(
                f"the {name} of a {question.name} question must be finite, in {wanted} dimensions"
            )


def lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(lengths(rows), 1e-30)


def stretch(rows: np.ndarray, axes: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Multiply what lies along each of the orthonormal columns of `axes` by its gain."""
    return rows + (rows @ axes * (gains - 1)) @ axes.T


@dataclass(frozen=True, eq=False, repr=False)
class Framed(Question):
    """It sees each input times its `scale`, and then stretched. A few `axes` do for the widest of inputs."""

    scale: np.ndarray
    axes: np.ndarray
    gains: np.ndarray

    def __post_init__(self) -> None:
        check_arrays(self, scale=1, axes=2, gains=1)
        if self.axes.shape != (len(self.scale), len(self.gains)) or len(self.gains) > len(self.scale):
            raise InputError(
                f"a {self.name} question needs a row of axes for each input, and a gain for each axis"
            )

    def inputs(self, rows: Rows) -> np.ndarray:
        return stretch(rows.x * self.scale, self.axes, self.gains)


@dataclass(frozen=True, eq=False, repr=False)
class Outline(Framed):
    """Five plain vectors, each with its share of the norm, so that none is ever clipped.

    They are a one, the inputs' length l as l / (1 + l), the positive labels, the unknown labels, and the
    inputs' squares as a unit vector.
    """

    name = "outline"
    form = "nonnegative"

    SHARES = (0.3, 0.35, 0.55, 0.2, 0.66)
    POSITIVES = 3
    """A record with more positive labels than this counts for less with each."""

    def parts(self, rows: Rows) -> Parts:
        z, labels = self.inputs(rows), rows.y.shape[1]
        length, positives = lengths(z), rows.y.sum(axis=1, keepdims=True)
        vectors = (
            rows.ones,
            length / (1 + length),
            rows.y / np.sqrt(np.maximum(positives, min(labels, self.POSITIVES))),
            ~rows.known / np.sqrt(labels),
            unit(np.square(z)),
        )
        return [(share * vector, rows.ones) for share, vector in zip(self.SHARES, vectors, strict=True)]


@dataclass(frozen=True, eq=False, repr=False)
class Moments(Framed):
    """The outer square of the inputs as a unit vector; or with `along_axes`, of what of it lies on those."""

    along_axes: bool = False

    name = "moments"
    form = "square"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.gains if self.along_axes else self.scale) > MAX_SQUARE_SIDE:
            raise InputError(f"a question may ask for the moments of {MAX_SQUARE_SIDE:,} directions at most")

    def parts(self, rows: Rows) -> Parts:
        z = unit(self.inputs(rows))
        z = z @ self.axes if self.along_axes else z
        return [(z, z)]


@dataclass(frozen=True, eq=False, repr=False)
class Sketch(Framed):
    """About the moments times the axes: a step of the power method, where the whole square is too large."""

    name = "sketch"

    def parts(self, rows: Rows) -> Parts:
        z = self.inputs(rows)
        return [(unit(z), unit(z @ self.axes))]
