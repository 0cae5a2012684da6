"""Read the label columns, whichever form they take: yes and no, classes, or lists."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capc.data.dataset import Dataset
from capc.data.parsing.label_lists import holds_lists, read_lists
from capc.data.parsing.labels import looks_binary, read_classes, read_label
from capc.data.table import Column, Table
from capc.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Outcomes:
    names: tuple[str, ...]
    y: NDArray[np.bool_]
    known: NDArray[np.bool_] | None = None
    class_column: str | None = None
    collected: bool = False  # the names come from the cells of a column of lists
    guessed: bool = False  # the cells showed that this is a column of lists, or of classes


@dataclass(frozen=True, eq=False, repr=False)
class InferredDataset(Dataset):
    """Its labels are one column of classes or lists, whose form and names one person's cell can change."""

    label_column: Table | None = None  # unread, so that the public rows can decide its form
    collected: bool = False  # nobody declared the labels: they are whatever the rows list


def declare_labels(data: Dataset, public: NDArray[np.intp]) -> Dataset:
    """Drop the labels that only other rows than the `public` ones name. A schema would give those away."""
    if not (isinstance(data, InferredDataset) and data.collected) or data.single_label:
        return data
    seen = np.flatnonzero(data.y[public].any(axis=0))
    if not len(seen):
        raise InputError(
            f"The {len(public):,} rows that the labels are taken from list none. "
            "Declare them with `label_names`, or raise `querier_records` or `pool`."
        )
    names, known = tuple(data.label_names[at] for at in seen.tolist()), data.known
    return replace(
        data, label_names=names, y=data.y[:, seen], known=None if known is None else known[:, seen]
    )


def read_outcomes(table: Table, columns: list[Column], classes: bool | None, notes: list[str]) -> Outcomes:
    if len(columns) == 1:
        (column,) = columns
        if holds_lists(table, column, classes):
            return _from_lists(table, column, classes, notes)
        if table.label_names or (not looks_binary(column) if classes is None else classes):
            notes.append(
                f"{column.name!r} is read as a class column: each row has exactly one of its values."
            )
            names, y = read_classes(
                table, named_classes(table, column, notes) if table.label_names else column
            )
            return Outcomes(names, y, whole_rows(y.any(axis=1), y), column.name, guessed=True)
    elif table.label_names:
        raise InputError("`label_names` is for one column of lists or classes. Name it alone with `labels`.")
    y, known = np.empty((2, len(table.positions), len(columns)), dtype=bool)
    for index, column in enumerate(columns):
        y[:, index], known[:, index] = read_label(table, column)
    return Outcomes(tuple(column.name for column in columns), y, None if known.all() else known)


def _from_lists(table: Table, column: Column, classes: bool | None, notes: list[str]) -> Outcomes:
    if classes:
        raise InputError(
            f"This mechanism picks one class for each record, but column {column.name!r} holds lists of "
            "labels. Use `mechanism=binary`."
        )
    notes.append(f"{column.name!r} is read as lists of labels.")
    read = read_lists(table, column, notes)
    y = read.held[column.codes]
    known = whole_rows(read.known[column.codes], y)
    return Outcomes(read.names, y, known, collected=not table.label_names, guessed=True)


def whole_rows(rows: ArrayLike, y: NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    """`known`, for labels that a row has all or none of."""
    return None if np.all(rows) else np.repeat(np.asarray(rows)[:, None], y.shape[1], axis=1)


def named_classes(table: Table, column: Column, notes: list[str]) -> Column:
    """Classes that are given by number, under their declared names."""
    read = read_lists(table, column, notes)
    return replace(column, texts=[read.names[row.argmax()] if row.sum() == 1 else "" for row in read.held])
