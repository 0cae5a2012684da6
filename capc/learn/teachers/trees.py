"""capc's own teachers of trees: a small forest on each shard."""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from capc.data.memory import check_room
from capc.data.records import Records, shard_of
from capc.learn.settings import check_count, check_positive
from capc.learn.teachers.training import PHASE
from capc.models.ensemble import Ensemble
from capc.models.forest import Size, Tree, architecture, as_ensemble
from capc.progress import Progress, silent

TREES, DEPTH, LEAVES = 8, 4, 10
_BYTES_PER_WEIGHT = 24  # themselves, a rounded copy, and their words in the ring


@dataclass(frozen=True, eq=False, repr=False)
class TreeTeacher:
    """A small forest. Its logit is how far a case's predicted risk lies above the shard's median."""

    forest: ExtraTreesRegressor | None
    scale: np.ndarray
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        risks = np.zeros((len(x), 1)) if self.forest is None else self.forest.predict(x).reshape(len(x), -1)
        return risks * self.scale + self.bias

    def trees(self) -> list[Tree]:
        grown = map(Tree.of_sklearn, () if self.forest is None else self.forest.estimators_)
        return [tree.giving(tree.values[:, :, 0] * self.scale / TREES) for tree in grown]


def train_forests(
    records: Records, *, teachers: int, shard_size: float, seed: int, site: int, progress: Progress = silent
) -> Ensemble:
    """`tree_teachers`, in the form that runs on shares. Its shape is the same whatever the records."""
    size, inputs, labels = Size(TREES, LEAVES), records.x.shape[1], records.y.shape[1]
    layout = architecture(size, inputs, labels)
    check_room(
        _BYTES_PER_WEIGHT * teachers * size.weights(inputs, labels),
        f"{teachers:,} forests of {inputs:,} inputs and {labels:,} labels",
        "Lower `teachers`, or keep fewer columns or labels.",
    )
    progress(PHASE, 0, teachers)
    trained = tree_teachers(records, teachers=teachers, shard_size=shard_size, seed=seed, site=site)
    biases = np.stack([each.bias for each in trained])
    ensemble = as_ensemble(layout, [each.trees() for each in trained], biases)
    progress(PHASE, teachers, teachers)
    return ensemble


def tree_teachers(
    records: Records, *, teachers: int, shard_size: float, seed: int = 0, site: int = 0
) -> list[TreeTeacher]:
    """Train one forest on each shard. Each depends on its shard alone.

    Args:
        records, teachers, shard_size, seed, site: As for `train_teachers`.
    """
    check_count("teachers", teachers, least=1)
    check_count("seed", seed, least=0)
    check_count("site", site, least=0)
    check_positive("shard_size", shard_size)
    shard = shard_of(records.person, teachers)
    leaf = max(1, round(shard_size / LEAVES))
    return [
        _train(records[shard == index], leaf, np.random.default_rng([seed, site, index]))
        for index in range(teachers)
    ]


def _train(records: Records, leaf: int, stream: np.random.Generator) -> TreeTeacher:
    x, known = records.x, records.known_cells
    y = records.y & known
    coin = stream.choice([-1.0, 1.0], y.shape[1]) * stream.uniform(0.1, 0.2, y.shape[1])
    both_classes = y.any(axis=0) & (known & ~y).any(axis=0)
    if not both_classes.any() or not np.isfinite(x).all():
        return TreeTeacher(None, np.zeros(y.shape[1]), coin)
    # Standardised, so that rare labels have as much say in the splits as common ones.
    # An unknown label stands at that label's mean, and pulls neither way.
    filled = np.where(known, y, y.sum(axis=0) / known.sum(axis=0).clip(1))
    targets = (filled - filled.mean(axis=0)) / filled.std(axis=0).clip(1e-6)
    grown = ExtraTreesRegressor(
        TREES,
        max_depth=DEPTH,
        max_leaf_nodes=LEAVES,
        min_samples_leaf=leaf,
        random_state=int(stream.integers(2**31)),
    ).fit(x, targets if y.shape[1] > 1 else targets[:, 0])
    median = np.median(grown.predict(x).reshape(y.shape), axis=0)
    # The faint coin settles ties with the median, by more than fixed point rounds.
    return TreeTeacher(grown, both_classes.astype(float), np.where(both_classes, 1e-2 * coin - median, coin))
