"""A table as a reader found it: named columns of text, with no meaning given to any cell yet."""

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.memory import check_room
from capc.data.text import SAS_ZERO, tidy
from capc.decoding import decode
from capc.errors import InputError

Kind = Literal["numeric", "category", "text", "image"]

MAX_COLUMNS = 100_000
MAX_SPARSE_CELLS = 500_000_000
# A saved index has no name, or the one that pandas gives it on reading it back.
UNNAMED = re.compile(r"|Unnamed: \d+")
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")
LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_LISTS = (list, tuple, set, frozenset, np.ndarray)


@dataclass(frozen=True, eq=False)
class Column:
    """Row i holds texts[codes[i]], so each distinct text is interpreted once however long the table is."""

    name: str
    texts: list[str] = field(repr=False)
    codes: NDArray[np.integer] = field(repr=False)
    declared: Kind | None = None  # where the source has types; then numbers are written as Python does
    # From a reader of images: a path, a PIL image or an array for each of `texts`, which then only name them.
    images: list[Any] | None = field(default=None, repr=False)
    lists: bool = False  # the format says that each cell is a list, even where it has one item
    levels: tuple[str, ...] = ()  # the values that the format declares; none of them is empty, or another

    def rows_where(self, per_text: Sequence[bool] | NDArray[np.bool_]) -> NDArray[np.intp]:
        return np.flatnonzero(np.asarray(per_text, dtype=bool)[self.codes])

    def take(self, rows: NDArray[np.intp]) -> "Column":
        """These rows of a column of texts, with no trace of the others."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return replace(self, texts=[self.texts[code] for code in used], codes=codes)


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    columns: list[Column]
    positions: NDArray[np.integer] = field(repr=False)  # where the user finds each row
    position_word: str = "line"
    # Whether 1.234 is a fraction when no cell settles it. Not so where semicolons hint at decimal commas.
    expects_decimal_point: bool = True
    separator: str = ","  # between the cells of a delimited file
    decimal: str | None = None  # the user's word on the decimal mark
    lists: str | None = None  # and on how a cell lists labels
    notes: tuple[str, ...] = ()
    folder: Path = Path()  # where the paths in its cells start from
    # What the format itself says. The user's `labels` and `person` win; outcomes left out are not features.
    labels: tuple[str, ...] = ()
    person: str | None = None
    ignore: tuple[str, ...] = ()
    blank_is_unknown: bool = False  # the reader has written every no as 0 already
    blank_is_no: bool = False  # the user's word on an empty label, which is otherwise unknown
    part: NDArray[np.str_] | None = field(default=None, repr=False)  # each row's "train", "val" or "test"
    label_names: tuple[str, ...] = ()  # declared for a column of lists or classes; number 0 is the first
    omitted: str | None = None  # in a sparse format, what a column holds that the file never mentions
    # Of joined files, whose positions count on: each one's name, and what was added to its positions.
    files: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        counts = Counter(column.name for column in self.columns)
        if repeated := [repr(name) for name, count in counts.items() if name and count > 1]:
            raise InputError(
                f"{self.name}: more than one column is named {', '.join(repeated)}. Give each its own name."
            )
        if len(self.positions) == 0:
            raise InputError(f"{self.name} has no rows of records.")

    def locate(self, column: Column, rows: NDArray[np.intp]) -> str:
        """Say where some cells are, without what they hold."""
        more = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
        position = self.positions[rows[0]]
        name, before = next((file for file in reversed(self.files) if file[1] <= position), (self.name, 0))
        return f"{name}, column {column.name!r}, {self.position_word} {position - before}{more}"


def check_columns(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, and capc reads {MAX_COLUMNS:,} at most. "
            "Keep fewer features or labels."
        )


def check_size(name: str, rows: int, columns: int) -> None:
    """A small sparse file can stand for a table that no memory holds."""
    if rows * columns > MAX_SPARSE_CELLS:
        raise InputError(
            f"{name} has {rows:,} rows and {columns:,} columns, and capc holds every cell of a table: "
            f"{MAX_SPARSE_CELLS:,} at most. Keep fewer features or labels."
        )
    check_columns(name, columns)
    check_room(4 * rows * columns, f"{name}: {rows:,} rows of {columns:,} columns", "Keep fewer of either.")


def from_frame(frame: pd.DataFrame, name: str = "DataFrame", encoding: str | None = None) -> Table:
    check_columns(name, frame.shape[1])

    def text_of(value: Any) -> str:
        if isinstance(value, bytes):  # as pandas.read_sas gives texts
            return decode(value, name, encoding)[0]
        return "0.0" if (text := str(value)) == SAS_ZERO else text

    columns = [_from_series(tidy(text_of(title)), series, text_of) for title, series in frame.items()]
    return Table(name, columns, np.arange(len(frame)), position_word="row at position")


def _from_series(name: str, series: pd.Series, text_of: Callable[[Any], str]) -> Column:
    declared: Kind | None = None
    if isinstance(series.dtype, pd.CategoricalDtype):
        declared = "category"
    elif series.dtype.kind in "iuf" or pd.api.types.infer_dtype(series) in _NUMBERS:
        declared = "numeric"
    lists = False
    if series.dtype.kind == "O" and not declared and not isinstance(series.dtype, pd.StringDtype):
        cells = series.tolist()
        lists = any(isinstance(cell, _LISTS) for cell in cells)
        series = pd.Series([_flat(cell, text_of) for cell in cells], dtype=object)
    codes, values = pd.factorize(series)
    texts = [text_of(value) for value in values.tolist()]
    if (codes < 0).any():
        texts.append("")  # an empty cell's code is -1
    return Column(name, texts, codes, declared, lists=lists)


def _flat(cell: Any, text_of: Callable[[Any], str]) -> Any:
    """A list becomes the text that a CSV file would hold for it."""
    if isinstance(cell, _LISTS):
        items = sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell
        items = np.ravel(items) if isinstance(items, np.ndarray) else items
        return json.dumps([text_of(item) for item in items], ensure_ascii=False)
    if isinstance(cell, float) and LIKE_THOUSANDS.fullmatch(str(cell)):
        return f"{cell}0"  # still a fraction, where another cell is a text with a decimal comma
    return cell if isinstance(cell, Hashable) else str(cell)
