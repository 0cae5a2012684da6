"""Build the tables of image sets."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from capc.data.table import Column, Kind, Table
from capc.errors import InputError

IMAGE = "image"
PARTS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
_CELLS = {"yes": "1", "no": "0", "unknown": ""}


def policy(option: str, given: str | None, choices: Sequence[str]) -> tuple[str, str]:
    """What doubtful labels count as, by default the first choice; and the cell that says so."""
    chosen = choices[0] if given is None else str(given).strip().lower()
    if chosen not in choices:
        raise InputError(f"{option} must be {', '.join(choices[:-1])} or {choices[-1]}; got {given!r}.")
    return chosen, _CELLS[chosen]


def text_column(name: str, cells: Iterable[str], declared: Kind | None = None) -> Column:
    codes, texts = pd.factorize(np.array(list(cells), dtype=object))
    return Column(name, list(texts), codes, declared)


def image_column(images: list[Any], names: list[str] | None = None) -> Column:
    rows = np.arange(len(images))
    return Column(IMAGE, names or list(map(str, rows.tolist())), rows, images=images)


def cells_of(column: Column) -> np.ndarray:
    return np.array(column.texts, dtype=object)[column.codes]


def noting(table: Table, *notes: str) -> Table:
    return replace(table, notes=(*table.notes, *notes))
