"""Read one sheet of an Excel workbook."""

import io
import warnings
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import replace
from datetime import datetime, time
from itertools import chain, islice
from typing import Any

import numpy as np

from capc.data.formats.aliases import with_stored_numbers
from capc.data.formats.header import SAMPLE_ROWS, Row, from_rows
from capc.data.parsing.selection import named, suggest
from capc.data.table import Table
from capc.data.text import fold
from capc.data.unpacking import DAMAGE, MAX_GROWTH, check_zip
from capc.errors import InputError
from capc.extras import require

# SyntaxError covers the parse errors of both XML libraries that openpyxl may use.
_DAMAGE = (*DAMAGE, LookupError, TypeError, SyntaxError, AttributeError, OverflowError, MemoryError)
_MAX_ROWS = 1 << 20  # Excel's own limit
_ALWAYS_READ_CELLS = 1 << 21

_Rows = Iterator[tuple[Any, ...]]


def is_workbook(content: bytes) -> bool:
    return content.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in content


def read_workbook(
    content: bytes, name: str, sheet: str | None, names: Sequence[str] | None, expected: Sequence[str] = ()
) -> Table:
    openpyxl = require("openpyxl", extra="tables", purpose="Reading a workbook")
    most = max(_ALWAYS_READ_CELLS, MAX_GROWTH * len(content))
    try:
        check_zip(
            zipfile.ZipFile(io.BytesIO(content)), len(content), name, "If you trust it, save it as CSV."
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=computed)
                for computed in (True, False)
            )
            title = _choose(values, name, sheet, most)
            where = name if len(values.worksheets) == 1 else f"{name}, sheet {title!r}"
            return _read_sheet(
                _cells(values[title], where, most),
                _cells(formulas[title], where, most),
                where,
                names,
                expected,
            )
    except InputError:
        raise
    except _DAMAGE:
        raise InputError(f"{name} is a damaged Excel workbook. Open it, and save it again.") from None


def _cells(sheet: Any, name: str, most: int) -> _Rows:
    """A cell far from the rest takes a few bytes in the file, and makes the table reach that far."""
    sheet.reset_dimensions()  # some programs record a wrong size, and rows beyond it would be lost
    width = 0
    for number, row in enumerate(sheet.iter_rows(), start=1):
        width = max(width, len(row))
        if number > _MAX_ROWS or number * width > most:
            raise InputError(
                f"{name} reaches over {number:,} rows and {width:,} columns, nearly all empty. "
                "Delete the rows and columns beyond the table, or save it as CSV."
            )
        yield row


def _choose(book: Any, name: str, sheet: str | None, most: int) -> str:
    titles = [each.title for each in book.worksheets]
    if sheet is not None:
        if len(found := named(titles, str(sheet))) != 1:
            raise InputError(f"`sheet`: {name} has no sheet {sheet!r}. {suggest(titles, str(sheet))}")
        return found[0]
    filled = [
        each.title
        for each in book.worksheets
        if each.sheet_state == "visible" and _has_table(_cells(each, name, most))
    ]
    if len(filled) > 1:
        raise InputError(
            f"{name} has several sheets. Choose one with `sheet`: {', '.join(map(repr, filled))}."
        )
    return (filled or titles)[0]


def _has_table(rows: _Rows) -> bool:
    """A sheet of notes has one cell in a row."""
    return any(sum(cell.value is not None for cell in row) > 1 for row in rows)


def _read_sheet(
    values: _Rows, formulas: _Rows, name: str, names: Sequence[str] | None, expected: Sequence[str]
) -> Table:
    texts: dict[int, MutableSequence[int]] = defaultdict(
        lambda: array("l")
    )  # for each column, the rows that hold anything but a number
    valueless: set[str] = set()

    def read() -> Iterator[Row]:
        for number, row in enumerate(values, start=1):
            cells = [_text(cell.value) for cell in row]
            for at, cell in enumerate(row):
                if cell.value is None:
                    # A formula that gave "" has the type "str"; a cell that is not stored has no place.
                    if cell.data_type == "n" and hasattr(cell, "coordinate"):
                        valueless.add(cell.coordinate)
                elif type(cell.value) not in (int, float) and fold(cells[at]):
                    texts[at].append(number)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield number, cells

    rows = read()
    sample = list(islice(rows, SAMPLE_ROWS))
    width = max([len(names or ()), *(len(cells) for _, cells in sample)])
    if width < 2 or not sample:
        raise InputError(f"{name} is empty, or has a single column. Put each value in a cell of its own.")
    padded = ((number, cells + [""] * (width - len(cells))) for number, cells in chain(sample, rows))
    table = from_rows(padded, name, names, [], "row", expected)
    if valueless:
        _refuse_uncomputed(formulas, valueless, name)
    # A stored number has no decimal mark to guess.
    columns = [
        with_stored_numbers(column, ~np.isin(table.positions, texts[at]))
        for at, column in enumerate(table.columns)
    ]
    return replace(table, columns=columns)


def _refuse_uncomputed(formulas: _Rows, valueless: set[str], name: str) -> None:
    for cell in chain.from_iterable(formulas):
        if cell.data_type == "f" and cell.coordinate in valueless:
            raise InputError(
                f"{name}, column {cell.column_letter}, row {cell.row}: the formula has never been computed. "
                "Open the workbook in a spreadsheet program, and save it."
            )


def _text(value: object) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value)
