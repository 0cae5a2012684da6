"""Encoded records, as one party holds them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capc.data.parsing.hashing import Hashes, rehash
from capc.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    x: NDArray[np.float32]  # (rows, inputs)
    y: NDArray[np.bool_]  # (rows, labels)
    person: Hashes  # (rows,)
    known: NDArray[np.bool_] | None = None  # (rows, labels): where y means anything. None is everywhere
    nameless: NDArray[np.bool_] | None = None  # (rows,): with no id, so `person` is a hash of the features

    def __post_init__(self) -> None:
        shapes = self.x.shape, self.y.shape, self.person.shape
        if self.x.ndim < 2 or self.y.ndim != 2 or self.person.ndim != 1 or len({s[0] for s in shapes}) > 1:
            raise InputError(
                f"Records need x (rows, inputs), y (rows, labels) and person (rows,), but got {shapes}."
            )
        if self.known is not None and (self.known.shape != self.y.shape or self.known.dtype != bool):
            raise InputError(f"Records need known to be booleans of y's shape, {self.y.shape}.")
        if self.nameless is not None and (self.nameless.shape, self.nameless.dtype) != (shapes[2], bool):
            raise InputError("Records need nameless to be one boolean for each row.")

    @property
    def known_cells(self) -> NDArray[np.bool_]:
        """`known`, as an array even where all are."""
        return np.ones(self.y.shape, bool) if self.known is None else self.known

    @property
    def nameless_rows(self) -> NDArray[np.bool_]:
        """`nameless`, as an array even where none is."""
        return np.zeros(len(self), bool) if self.nameless is None else self.nameless

    def __len__(self) -> int:
        return len(self.person)

    def __getitem__(self, rows: slice | NDArray[np.bool_] | NDArray[np.integer] | list[int]) -> "Records":
        known = None if self.known is None else self.known[rows]
        nameless = None if self.nameless is None else self.nameless[rows]
        return Records(self.x[rows], self.y[rows], self.person[rows], known, nameless)

    def __repr__(self) -> str:
        # Even the number of rows is an answerer's secret.
        return f"Records(inputs={self.x.shape[1]}, labels={self.y.shape[1]})"

    @classmethod
    def concatenate(cls, parts: Sequence["Records"]) -> "Records":
        complete = all(part.known is None for part in parts)
        return cls(
            np.concatenate([part.x for part in parts]),
            np.concatenate([part.y for part in parts]),
            np.concatenate([part.person for part in parts]),
            None if complete else np.concatenate([part.known_cells for part in parts]),
            np.concatenate([part.nameless_rows for part in parts]),
        )


def targets_of(records: Records, *, single_label: bool) -> np.ndarray:
    """As a network trains on them: class indices (-1 for unknown), or 0, 1 and NaN for each label."""
    if single_label:
        y = records.y & records.known_cells
        return np.where(y.any(axis=1), y.argmax(axis=1), -1)
    return np.where(records.known_cells, records.y, np.nan).astype(np.float32)


def known_classes(y: NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    """`known` for one-hot rows. A row with no class says nothing about any class."""
    has_class = y.any(axis=1, keepdims=True)
    return None if has_class.all() else has_class.repeat(y.shape[1], axis=1)


def shard_of(person: ArrayLike, count: int) -> NDArray[np.int64]:
    """Which of `count` teachers gets each row. It depends on that row's person alone."""
    if count < 1:
        raise InputError(f"Records need at least one shard, got {count}.")
    return (rehash(np.asarray(person, dtype=np.uint64), "shard") % np.uint64(count)).astype(np.int64)
