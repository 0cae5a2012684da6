"""Which values of a model must share a fixed-point scale. That follows from the architecture alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from capc.models import layers
from capc.models.architecture import Architecture
from capc.mpc import ring

MAX_SCALE = 2.0**10
_MAX_READ_SCALE = 4
"""For values that weights read. What they gain in precision, those weights lose."""


@dataclass(frozen=True, eq=False)
class Groups:
    """Each group of values has one scale for each teacher, which the weights that lead into it carry.

    A model whose layers all commute with a positive factor is one group.
    """

    of: tuple[int, ...]
    """The group of each value. The query has a scale of its own, and counts for the range of group 0."""
    fixed: np.ndarray
    """For each group, whether its scale must be 1, since a curve reads or writes it."""
    most: np.ndarray
    """Each group's largest scale."""

    def __len__(self) -> int:
        return len(self.fixed)

    @classmethod
    def within(cls, architecture: Architecture) -> Self:
        count = len(architecture.shapes)
        if not architecture.curved:
            return cls((0,) * count, np.array([False]), np.ones(1))
        parent = list(range(count))

        def root(value: int) -> int:
            while parent[value] != value:
                parent[value] = parent[parent[value]]
                value = parent[value]
            return value

        def join(*values: int) -> None:
            first, *others = sorted(set(map(root, values)))
            for other in others:
                parent[other] = first

        for out, layer in enumerate(architecture.layers, 1):
            if isinstance(layer, layers.Step | layers.Normalize):
                join(0, out)
            elif isinstance(layer, layers.Smooth | layers.Softmax):
                join(0, out, *layer.inputs)
            elif isinstance(layer, layers.Product | layers.MatMul):
                # One factor stays at scale 1, so that the product has the other's. A gate comes later.
                gate, other = sorted(layer.inputs, key=lambda i: (root(i) != 0, -i))
                join(0, gate)
                join(out, other)
            elif not isinstance(layer, layers.Weighted):
                join(out, *layer.inputs)
        roots, of = np.unique([root(value) for value in range(count)], return_inverse=True)
        read = [architecture.layers[at].inputs[0] for at in architecture.weight_shapes]
        most = np.full(len(roots), MAX_SCALE)
        most[of[read]] = _MAX_READ_SCALE
        most[of[-1]] = 1
        return cls(tuple(of.tolist()), roots == 0, most)

    def scales(self, reach: np.ndarray) -> np.ndarray:
        """The powers of two (teachers, groups) that keep values of this reach in range; 0 where none does."""
        scales = 0.5 ** np.ceil(np.log2(np.maximum(reach / ring.LIMIT, 1 / self.most)))
        return np.where(self.fixed, reach <= ring.LIMIT, scales)

    def largest(self, by_value: np.ndarray) -> np.ndarray:
        """From (teachers, values) to (teachers, groups)."""
        found = np.zeros((len(self), len(by_value)), by_value.dtype)
        np.maximum.at(found, list(self.of), by_value.T)
        return found.T
