"""Read CSV, TSV and their kin into a Table.

This uses the csv module because pandas pads short rows silently and loses line numbers.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from capc.data.files import lines_of
from capc.data.grid import SAMPLE_ROWS, Row, from_rows
from capc.data.table import Table
from capc.errors import InputError

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_QUOTED = re.compile(r'"(?:[^"]|"")*+"\s*')
_SPACE_AFTER_QUOTE = re.compile(r'(?<=")[ \xa0]+(?=[,;|\t\r\n]|$)')


def read_delimited(text: str, name: str, names: Sequence[str] | None = None) -> Table:
    notes = []
    if _has_no_quoting(text):
        separator, rows = "\t", split_at_tabs(text)
        notes.append("Every line has the same number of tabs, so quotes were read as part of the text.")
    else:
        separator = _find_separator(text, name)
        rows = _rows(text, separator, name)
    if separator != ",":
        notes.append(f"Columns are separated by {_SEPARATORS[separator]}.")
    return replace(from_rows(rows, name, names, notes), expects_decimal_point=separator != ";")


def split_at_tabs(text: str) -> Iterator[Row]:
    lines = enumerate(lines_of(text), start=1)
    return ((number, line.rstrip("\r\n").split("\t")) for number, line in lines if line.strip())


def _has_no_quoting(text: str) -> bool:
    """In a TSV of free text, a quote that opens a cell need not close. It must not swallow the next rows."""
    if '"' not in text or "\t" not in text:
        return False
    widths, unbalanced = set(), False
    for _, cells in split_at_tabs(text):
        widths.add(len(cells))
        if len(widths) > 1:
            return False
        unbalanced = unbalanced or any(c.startswith('"') and not _QUOTED.fullmatch(c) for c in cells)
    return unbalanced and widths != {1}


def _rows(text: str, separator: str, name: str, *, strict: bool = True) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    # Strictness catches a quote that never closes, but would also refuse a space after one that does.
    lines = (_SPACE_AFTER_QUOTE.sub("", line) if '"' in line else line for line in lines_of(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        if strict:
            raise InputError(
                f"{name}, line {line}: a quoted cell does not end where it should. "
                'Close the quote, and double any quote inside a cell ("").'
            ) from None


def _find_separator(text: str, name: str) -> str:
    """Choose the separator under which the most of the first rows have one width."""
    samples = {mark: list(islice(_rows(text, mark, name, strict=False), SAMPLE_ROWS)) for mark in _SEPARATORS}

    def agreement(mark: str) -> tuple[int, int]:
        widths = Counter(len(cells) for _, cells in samples[mark] if len(cells) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    if not any(character.isalnum() for character in text):
        raise InputError(f"{name} is empty.")
    separator = max(_SEPARATORS, key=agreement)
    if agreement(separator) == (0, 0):
        raise InputError(
            f"{name} has a single column. Separate the columns with commas, semicolons, tabs or bars."
        )
    return separator
