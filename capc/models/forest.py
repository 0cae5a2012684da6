"""Decision trees as layers, padded so that the architecture shows only a declared size. See docs/trees.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from capc.errors import InputError
from capc.growth import Growth
from capc.models import digits, layers
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.models.ensemble import grown as grown_layers
from capc.schema import INDICATOR_SCALE

MAX_WEIGHTS = 1 << 26
_LOW, _HIGH, _PATHS, _VALUES, _CARRY = 2, 5, 9, 11, 6
"""The positions of the layers that hold a teacher's secrets."""


@dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """Each array has an entry for each node, and node 0 is the root."""

    left: np.ndarray
    """Negative at a leaf."""
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    """A value above it goes right."""
    empty_right: np.ndarray
    values: np.ndarray
    """What a leaf adds to each logit."""

    @classmethod
    def of_sklearn(cls, estimator: Any) -> "Tree":
        """Its values are (nodes, outputs, classes), as scikit-learn keeps them."""
        tree = estimator.tree_
        sides = tree.children_left, tree.children_right
        return cls(*sides, tree.feature, tree.threshold, tree.missing_go_to_left == 0, tree.value)

    def giving(self, values: np.ndarray) -> "Tree":
        return replace(self, values=values)

    def walk(self) -> tuple[list[int], dict[int, dict[int, int]]]:
        """Its splits; and each leaf's path, as 1 for right or -1 for left by the number of the split."""
        splits: list[int] = []
        paths, waiting = {}, [(0, dict[int, int]())]
        while waiting:
            node, path = waiting.pop()
            if self.left[node] < 0:
                paths[node] = path
                continue
            if len(splits) == len(self.left):
                raise InputError("a tree of the model runs in a circle; export it again")
            waiting += [
                (self.left[node], path | {len(splits): -1}),
                (self.right[node], path | {len(splits): 1}),
            ]
            splits.append(node)
        return splits, paths


class Size(NamedTuple):
    """All that others see of a forest."""

    trees: int
    leaves: int

    def weights(self, inputs: int, outputs: int) -> int:
        return self.trees * ((self.leaves - 1) * (3 * inputs + self.leaves) + self.leaves * outputs)


def at_most(limit: ArrayLike) -> np.ndarray:
    """The largest float32 that is at most `limit`."""
    exact = np.asarray(limit, np.float64)
    with np.errstate(over="ignore"):
        near = exact.astype(np.float32)
        return np.where(near > exact, np.nextafter(near, np.float32(-np.inf)), near)


def below(limit: ArrayLike) -> np.ndarray:
    """The largest float32 that is below `limit`."""
    return at_most(np.nextafter(np.asarray(limit, np.float64), -np.inf))


def architecture(size: Size, inputs: int, outputs: int, *, zero_is_empty: bool = False) -> Architecture:
    """A split compares the low digits, and carries the result into the comparison of the high ones."""
    if size.weights(inputs, outputs) > MAX_WEIGHTS:
        raise InputError(
            f"{size.trees:,} trees of {size.leaves:,} leaves on {inputs:,} inputs take more than "
            f"{MAX_WEIGHTS:,} weights; fit fewer or shallower trees, or limit their leaves"
        )
    splits, leaves = size.trees * (size.leaves - 1), size.trees * size.leaves
    return Architecture(
        input_shape=(inputs,),
        layers=(
            layers.Digits(inputs=(0,), zero_is_empty=zero_is_empty),
            layers.Slice(inputs=(1,), axis=0, span=(2 * inputs, 3 * inputs, 1)),
            layers.Linear(inputs=(2,), outputs=splits),
            layers.Step(inputs=(3,)),
            layers.Slice(inputs=(1,), axis=0, span=(0, 2 * inputs, 1)),
            layers.Linear(inputs=(5,), outputs=splits),
            layers.Sum(inputs=(6, 4), signs=(1, 1)),
            layers.Step(inputs=(7,)),
            layers.Reshape(inputs=(8,), shape=(splits, 1, 1)),
            layers.Conv(inputs=(9,), outputs=leaves, kernel=(1, 1), padding=((0, 0),) * 2, groups=size.trees),
            layers.Step(inputs=(10,)),
            layers.Linear(inputs=(11,), outputs=outputs),
        ),
    )


def as_ensemble(layout: Architecture, forests: Sequence[Sequence[Tree]], biases: np.ndarray) -> Ensemble:
    """A teacher for each forest, in a `layout` from `architecture`. Spare splits and leaves weigh nothing."""
    count, inputs = len(forests), layout.sizes[0]
    weight = {at: np.zeros((count, *shape), np.float32) for at, shape in layout.weight_shapes.items()}
    bias = {at: np.zeros((count, size), np.float32) for at, size in layout.bias_sizes.items()}
    # Every sum that meets a step lies half a unit or more from zero.
    bias[_LOW][:], bias[_CARRY][:], bias[_PATHS][:], bias[_VALUES][:] = (
        -digits.LOW_UNIT / 2,
        -0.5,
        0.5,
        biases,
    )
    number, most = _size(layout).trees, _size(layout).leaves - 1
    for teacher, trees in enumerate(forests):
        if len(trees) > number:
            raise _too_large(f"the model has more than the {number:,} trees", "their number", "trees")
        for at, tree in enumerate(trees):
            splits, paths = tree.walk()
            if len(splits) > most:
                raise _too_large(f"a tree has more than the {most + 1:,} leaves", "its depth", "depth")
            own, feature = at * most + np.arange(len(splits)), tree.feature[splits]
            high, low = digits.digits(at_most(tree.threshold[splits]))
            weight[_LOW][teacher, own, feature] = weight[_HIGH][teacher, own, inputs + feature] = 1
            bias[_LOW][teacher, own] -= low
            bias[_HIGH][teacher, own] = -high
            # An empty value's high digit is 0, so its flag cancels the threshold and outweighs the carry.
            weight[_HIGH][teacher, own, feature] = high + np.where(tree.empty_right[splits], 1, -1)
            for row, (leaf, path) in enumerate(paths.items(), at * (most + 1)):
                weight[_PATHS][teacher, row, list(path)] = list(path.values())
                bias[_PATHS][teacher, row] -= list(path.values()).count(1)
                weight[_VALUES][teacher, :, row] = tree.values[leaf]
    return Ensemble(layout, weight, bias)


def _size(layout: Architecture) -> Size:
    rows, splits = layout.weight_shapes[_PATHS]
    return Size(rows // (splits + 1), splits + 1)


def _too_large(what: str, setting: str, name: str) -> InputError:
    """To raise a size until the model fits would show others what the records made of it."""
    return InputError(
        f"{what} that it declares. Fit every shard with a limit on {setting}, and declare that as `{name}`; "
        "a size that is chosen to suit the fitted trees tells others about the records"
    )


def is_forest(layout: Architecture) -> bool:
    """Whether `architecture` made it."""
    if not (isinstance(first := layout.encoding, layers.Digits) and _PATHS in layout.weight_shapes):
        return False
    return layout == architecture(
        _size(layout), layout.sizes[0], layout.outputs, zero_is_empty=first.zero_is_empty
    )


def grown(forests: Ensemble, growth: Growth) -> Ensemble:
    """As `ensemble.grown`. No split reads a new feature, and each takes a new category for an empty cell."""
    old, first = forests.architecture, forests.architecture.encoding
    if not growth.adds_inputs or old.input_shape != growth.old.input_shape:
        return grown_layers(forests, growth)
    assert isinstance(first, layers.Digits)
    inputs, low = growth.new.input_shape[0], forests.weights[_LOW]
    flags, high = map(growth.grown_inputs, np.split(forests.weights[_HIGH], 2, -1))
    empty, bound, bias = (
        np.zeros(old.sizes[0], np.float32),
        growth.old.input_bound,
        forests.biases[_HIGH].copy(),
    )
    own = digits.digits(np.array([min(1 / INDICATOR_SCALE, bound)]))[0].item()
    shares = {each.name: getattr(each, "shares", ()) for each in growth.old.features}
    for name, (added, siblings) in growth.category_inputs.items():
        # In a new category's rows the old ones' inputs are no longer 0, so its own input pushes their
        # splits to where 0 goes, with a digit to spare for rounding.
        other = empty.copy()
        other[siblings] = -(np.array(shares[name]) / INDICATOR_SCALE).clip(max=bound)
        wanted, found = np.moveaxis(_margins(forests, np.stack([empty, other])), 1, 0)
        push = np.sign(wanted) * (2 - np.sign(wanted) * found).clip(0) * low[..., siblings].any(-1)
        if first.zero_is_empty:
            # Its flag tells its rows apart too, and takes less of the fixed-point range than its high digit.
            flags[..., added] = -push[..., None]
            bias += len(added) * push
        else:
            high[..., added] = push[..., None] / own
    widened = replace(
        forests,
        architecture=architecture(_size(old), inputs, old.outputs, zero_is_empty=first.zero_is_empty),
        weights=forests.weights | {_LOW: growth.grown_inputs(low), _HIGH: np.concatenate([flags, high], -1)},
        biases=forests.biases | {_HIGH: bias},
        schema=growth.fingerprint,
    )
    return grown_layers(
        widened, Growth(growth.new.model_copy(update={"labels": growth.old.labels}), growth.new)
    )


def _margins(forests: Ensemble, x: np.ndarray) -> np.ndarray:
    """(teachers, rows, splits). A row goes right where it is positive."""
    values = [x[None]]
    for at, layer in enumerate(forests.architecture.layers[: _CARRY + 1]):
        values.append(forests.step(at, layer, [values[i] for i in layer.inputs]))
    return values[-1]
