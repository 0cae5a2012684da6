"""Powerset voting: each set of labels is one class, so a query costs the same however many labels it has."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from math import comb
from numbers import Real

import numpy as np

from capc.errors import InputError
from capc.mechanisms.ballots import all_patterns, as_number, top_positives
from capc.mechanisms.plurality import MAX_CLASSES, Plurality
from capc.mpc.shared import Operations, Shared, slots


@dataclass(frozen=True)
class Powerset(Plurality):
    """A teacher votes for the set of its positive labels. With a cap `tau`, it keeps the top tau of them."""

    tau: int | None = None

    name = "powerset"
    single_label = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tau is not None:
            if not (isinstance(self.tau, Real) and 1 <= self.tau <= 1e6 and self.tau % 1 == 0):
                raise InputError(
                    f"Powerset's tau caps the positive labels, so it is 1, 2, ...; got {self.tau!r}"
                )
            object.__setattr__(self, "tau", int(self.tau))

    def _cap(self, labels: int) -> int:
        return min(self.tau or labels, labels)

    def cells(self, labels: int) -> int:
        classes = 0
        for size in range(self._cap(labels) + 1):
            classes += comb(labels, size)
            if classes > MAX_CLASSES:
                cap = f"a cap of {self.tau}" if self.tau else "no cap"
                raise InputError(
                    f"Powerset on {labels:,} labels with {cap} has more than {MAX_CLASSES:,} classes; set a "
                    "lower cap with tau (20 labels with a cap of 3 make 1,351), or use Binary"
                )
        return classes

    def classes(self, labels: int) -> np.ndarray:
        """bool (classes, labels): each class's set among so many `labels`, in the order of the scores."""
        self.cells(labels)
        return _classes(labels, self._cap(labels))

    def effort(self, labels: int) -> int:
        return max(slots(self.cells(labels)) // 4, labels**2 // 2)

    async def ballot(self, ops: Operations, logits: Shared) -> Shared:
        labels, cap = len(logits), self._cap(len(logits))
        bits = await top_positives(ops, logits, cap)
        index = as_number(bits) if cap == labels else await _rank(ops, bits, cap)
        return await ops.one_hot(index, self.cells(labels))

    squared_sensitivity, trusts_querier = Plurality.squared_sensitivity, Plurality.trusts_querier
    squared_radius = Plurality.squared_radius

    def read(self, outputs: Mapping[str, np.ndarray], labels: int) -> tuple[np.ndarray, np.ndarray]:
        winner, answered = super().read(outputs, labels)
        answered = np.repeat(answered[:, None], labels, 1)
        return self.classes(labels)[winner] & answered, answered


@cache
def _classes(labels: int, cap: int) -> np.ndarray:
    """Ordered by their value as binary numbers."""
    if cap == labels:
        table = all_patterns(labels).astype(bool)
    else:
        sets = [chosen for size in range(cap + 1) for chosen in combinations(range(labels), size)]
        table = np.array(
            [np.isin(np.arange(labels), chosen) for chosen in sorted(sets, key=lambda s: s[::-1])]
        )
    table.flags.writeable = False
    return table


async def _rank(ops: Operations, bits: Shared, cap: int) -> Shared:
    """A set's place among the classes: each of its labels passes all sets that first differ by lacking it."""
    labels = len(bits)
    # For each label: twice the positives above it, plus its own bit.
    state = await ops.one_hot(
        bits.mix(2 * np.triu(np.ones((labels, labels), int)) - np.eye(labels, dtype=int)), 2 * cap
    )
    passed = np.zeros((2 * cap, labels), int)
    for above in range(cap):
        passed[2 * above + 1] = [
            sum(comb(label, size) for size in range(cap - above + 1)) for label in range(labels)
        ]
    return (state * passed[:, :, None, None]).sum().sum()
