"""What the importers of trees share. No library is loaded here, nor anywhere that has no model of it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from capc.errors import InputError
from capc.models import forest
from capc.models.ensemble import Ensemble
from capc.models.forest import Size, Tree

Rows = Callable[[np.ndarray], np.ndarray]

TIE = 2.0**-10
"""Taken off a forest's logit, so that an even vote of its trees is a no, whatever the rounding."""
_MAX_DEPTH = 30
_PROBES = 64
_FAR = np.float32(2.0**40)
"""Beyond any input bound."""


@dataclass(frozen=True)
class Declared:
    """What the user says of a model of trees. None leaves a size to the model's own settings."""

    trees: int | None = None
    depth: int | None = None
    zero_is_empty: bool = False
    labels: int | None = None
    """How many the task has. Boosting grows trees for each class, and a shard may lack some."""
    encoded: bool = False
    """A schema gives the inputs, so the model was fitted on float32."""

    def __post_init__(self) -> None:
        for name, value in (("trees", self.trees), ("depth", self.depth)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
                raise InputError(f"`{name}` must be a whole number of at least 1; got {value!r}")

    def size(self, name: str, trees: int | None, leaves: int | None) -> Size:
        """With the model's settings, which are None where it has none. Nothing here is measured."""
        trees, leaves = self.trees or trees, leaves_of(self.depth) or leaves
        if not trees or not leaves:
            lacking = " and ".join(
                f"`{what}`" for what, size in (("trees", trees), ("depth", leaves)) if not size
            )
            raise InputError(
                f"others see the number and depth of a teacher's trees, so capc does not measure them, and "
                f"no setting of {name} fixes them; import it with {lacking}, the same for every shard"
            )
        return Size(trees, max(2, leaves))


def leaves_of(depth: int | None, leaves: int | None = None) -> int | None:
    """The most under these limits. Each library has its way to say that there is none."""
    limits = [2 ** min(depth, _MAX_DEPTH)] if depth and depth > 0 else []
    return min([*limits, leaves] if leaves else limits, default=None)


def library_of(model: Any) -> str | None:
    """For a model of trees, and for a user's subclass of one."""
    for library, kinds in (
        ("xgboost", ("XGBModel", "Booster")),
        ("lightgbm", ("LGBMModel", "Booster")),
        ("sklearn.tree", ("DecisionTreeClassifier",)),
        ("sklearn.ensemble", ("RandomForestClassifier", "ExtraTreesClassifier", "BaggingClassifier")),
        ("sklearn.ensemble", ("AdaBoostClassifier", "GradientBoostingClassifier")),
        ("sklearn.ensemble", ("HistGradientBoostingClassifier",)),
    ):
        if library in sys.modules and isinstance(
            model, tuple(getattr(sys.modules[library], k) for k in kinds)
        ):
            return library.partition(".")[0]
    return None


def is_tree_model(model: Any) -> bool:
    """Also inside a pipeline, a search or a wrapper."""
    if library_of(model):
        return True
    if "sklearn.base" not in sys.modules or not isinstance(model, sys.modules["sklearn.base"].BaseEstimator):
        return False
    if steps := getattr(model, "steps", None):
        return is_tree_model(steps[-1][1])
    return is_tree_model(getattr(model, "best_estimator_", getattr(model, "estimator", None)))


def only(output: int, outputs: int, values: Any) -> np.ndarray:
    """The values of a tree that adds to one logit alone."""
    return np.outer(values, np.arange(outputs) == output)


def decimals(x: np.ndarray) -> np.ndarray:
    """Each float32 as the float64 of its shortest decimal: 5.6 as a table had it, before it was rounded."""
    return x.astype(str).astype(np.float64)


def splits_of(trees: Sequence[Tree], field: str) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *(getattr(tree, field)[tree.left >= 0] for tree in trees)])


def before(trees: Sequence[Tree], transform: Rows, inputs: int, reading: Rows) -> tuple[list[Tree], bool]:
    """The same trees on the inputs of a `transform`, which gets each float32 through `reading`.

    Each of its columns must grow with one input. Bisection through the transform itself finds the thresholds,
    so its own rounding is part of the answer. The flag says that some input lands on each split's first value
    to the right, as an input of the training does in XGBoost.
    """
    column, threshold = splits_of(trees, "feature"), splits_of(trees, "threshold")
    if not len(column):
        return list(trees), True
    feature = _sources(transform, inputs)[column]
    # Each input takes its own splits, one to a row.
    order = np.argsort(feature, kind="stable")
    row = np.empty_like(order)
    row[order] = np.arange(len(order)) - np.searchsorted(feature[order], feature[order])

    def through(values: np.ndarray) -> np.ndarray:
        read = reading(values)
        x = np.zeros((row.max() + 1, inputs), read.dtype)
        x[row, feature] = read
        return transform(x)[row, column]

    def value(rank: np.ndarray) -> np.ndarray:
        return np.abs(rank).astype(np.int32).view(np.float32) * np.sign(rank).astype(np.float32)

    high = np.full(len(row), _FAR.view(np.int32), np.int64)
    low = -high
    while (high - low > 1).any():
        middle = (low + high) // 2
        right = through(value(middle)) > threshold
        low, high = np.where(right, low, middle), np.where(right, middle, high)
    filled = through(np.full(len(row), np.nan, np.float32))
    empty = np.where(np.isnan(filled), splits_of(trees, "empty_right"), filled > threshold)
    moved, start = [], 0
    for tree in trees:
        at = np.flatnonzero(tree.left >= 0)
        fields = {}
        for name, new in (("feature", feature), ("threshold", value(low)), ("empty_right", empty)):
            fields[name] = np.zeros(len(tree.left), new.dtype)
            fields[name][at] = new[start : start + len(at)]
        moved.append(replace(tree, **fields))
        start += len(at)
    first = np.nextafter(forest.at_most(threshold.clip(-_FAR, _FAR)), np.float32(np.inf))
    return moved, bool(((through(value(high)) == first) | (np.abs(value(high)) >= _FAR / 2)).all())


def _sources(transform: Rows, inputs: int) -> np.ndarray:
    """The input that each column of the transform comes from."""
    usual, own = transform(np.zeros((1, inputs), np.float32)), np.eye(inputs, dtype=bool)
    tried = (transform(np.where(own, value, 0).astype(np.float32)) for value in (_FAR, -_FAR, np.nan))
    moves = np.any([each != usual for each in tried], 0)
    if (moves.sum(0) > 1).any():
        raise InputError("a step before the trees mixes columns, so no split would be exact; leave it out")
    return moves.argmax(0)


def probes(trees: Sequence[Tree], inputs: int, *, empty: bool) -> np.ndarray:
    """Rows whose values lie on the thresholds, or just above them, or are zero or empty."""
    rng, x = np.random.default_rng(1), np.zeros((_PROBES, inputs), np.float32)
    feature, limit = splits_of(trees, "feature"), forest.at_most(splits_of(trees, "threshold"))
    usable = (np.abs(limit) > 1 / _FAR) & (np.abs(limit) < _FAR / 2)
    for column in range(inputs):
        x[:, column] = rng.choice([*limit[usable & (feature == column)], -1, 1], _PROBES)
    chance = rng.random(x.shape)
    x = np.where(chance < 0.5, np.nextafter(x, np.float32(np.inf)), x)
    x[chance < 0.05] = 0
    if empty:
        x[chance > 0.9] = np.nan
    return x


def teacher(
    size: Size, trees: Sequence[Tree], inputs: int, bias: np.ndarray, zero_is_empty: bool
) -> Ensemble:
    layout = forest.architecture(size, inputs, len(bias), zero_is_empty=zero_is_empty)
    return forest.as_ensemble(layout, [trees], bias)


def differs(name: str) -> InputError:
    return InputError(
        f"{name} computes something other than a sum of its trees on sample inputs; "
        "it must split on numbers, and give each class's score or probability"
    )
