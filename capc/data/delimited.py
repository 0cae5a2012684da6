"""Read CSV, TSV and their kin into a Table.

This uses the csv module because pandas pads short rows silently and loses line numbers.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from capc.data.files import read_text
from capc.data.table import Column, Table
from capc.data.text import tidy
from capc.errors import InputError

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_SAMPLE_ROWS = 100
_CELLS_PER_BATCH = 500_000
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_SPACE_AFTER_QUOTE = re.compile(r'(?<=")[ \xa0]+(?=[,;|\t\r\n]|$)')
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")

_Row = tuple[int, list[str]]  # the line that it starts on, and its cells


def read_delimited(path: Path) -> Table:
    text, notes = read_text(path)
    separator, sample = _find_separator(text, path.name)
    if separator != ",":
        notes.append(f"Columns are separated by {_SEPARATORS[separator]}.")
    header_line, header = _find_header(sample, path.name)
    if header_line != sample[0][0]:
        notes.append(f"The column names are on line {header_line}; what is above them was skipped.")

    body = _body(_rows(text, separator, path.name), header_line, header, path.name, notes)
    columns, lines = _gather(body, [tidy(name) for name in header])
    return Table(
        path.name,
        columns,
        lines,
        expects_decimal_point=separator != ";",
        notes=tuple(notes),
        folder=path.parent,
    )


def _rows(text: str, separator: str, name: str, *, strict: bool = True) -> Iterator[_Row]:
    """Yield the rows that are not empty."""
    lines = (match[0] for match in _LINE.finditer(text))
    # Strictness catches a quote that never closes, but would also refuse a space after one that does.
    lines = (_SPACE_AFTER_QUOTE.sub("", line) if '"' in line else line for line in lines)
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


def _find_separator(text: str, name: str) -> tuple[str, list[_Row]]:
    """Choose the separator under which the most of the first rows have one width."""
    samples = {
        mark: list(islice(_rows(text, mark, name, strict=False), _SAMPLE_ROWS)) for mark in _SEPARATORS
    }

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
    return separator, samples[separator]


def _find_header(sample: list[_Row], name: str) -> _Row:
    """Skip titles, which fill only a few cells of their row."""
    width = Counter(len(cells) for _, cells in sample if len(cells) > 1).most_common(1)[0][0]
    filled = {line: {i for i, cell in enumerate(cells) if cell.strip()} for line, cells in sample}
    used = set().union(*(filled[line] for line, cells in sample if len(cells) == width))
    wide = [(line, cells) for line, cells in sample if 2 * len(filled[line]) > len(used)] or sample

    # In a narrow table a title can be wide too. A full row of words soon after it is the better guess.
    for line, cells in wide[:5]:
        if any(map(_NUMBER.fullmatch, cells)) and len(cells) == width and filled[line] >= used:
            break
        if filled[line] >= used - {0} and len(cells) >= width and not any(map(_NUMBER.fullmatch, cells)):
            return line, cells

    line, cells = wide[0]
    numbers = [cell.strip() for cell in cells if _NUMBER.fullmatch(cell)]
    # Columns may be named 0, 1, 2, but names neither repeat nor have decimals.
    if len(numbers) == len(filled[line]) or len(set(numbers)) < len(numbers) or "." in "".join(numbers):
        raise InputError(f"{name}, line {line}: this looks like a record. Put a row of column names first.")
    return line, cells


def _body(
    rows: Iterator[_Row], header_line: int, header: list[str], name: str, notes: list[str]
) -> Iterator[_Row]:
    """Yield the records, each as wide as the header."""
    width = len(header)
    named = max(i + 1 for i, title in enumerate(header) if title.strip())
    repeats = 0
    for line, cells in rows:
        if line <= header_line:
            continue
        if len(cells) != width or named < width:
            if len(cells) < named or any(map(str.strip, cells[width:])):
                fix = (
                    "Fill in the row, or remove it if it is a note or a total."
                    if len(cells) < named
                    else "Put quotes around any cell that holds the separator."
                )
                raise InputError(
                    f"{name}, line {line}: the header on line {header_line} has {named} columns, "
                    f"but this row has {len(cells)}. {fix}"
                )
            cells = (cells + [""] * width)[:width]
        if cells[1:] == header[1:] and tidy(cells[0]) == tidy(header[0]):
            repeats += 1
        else:
            yield line, cells
    if repeats:
        notes.append(f"Rows that repeat the column names were skipped ({repeats:,}).")


def _gather(body: Iterator[_Row], names: list[str]) -> tuple[list[Column], np.ndarray]:
    """Turn rows into columns a batch at a time, so that a long file is never all Python strings."""
    known: list[dict[str, int]] = [{} for _ in names]
    codes: list[list[np.ndarray]] = [[np.empty(0, np.int32)] for _ in names]
    lines = [np.empty(0, np.int64)]
    while batch := list(islice(body, _CELLS_PER_BATCH // len(names) + 1)):
        lines.append(np.array([line for line, _ in batch]))
        grid = np.array([cells for _, cells in batch], dtype=object)
        for cells, seen, parts in zip(grid.T, known, codes, strict=True):
            local, texts = pd.factorize(cells)
            parts.append(np.array([seen.setdefault(text, len(seen)) for text in texts], np.int32)[local])
    columns = [
        Column(name, list(seen), np.concatenate(parts))
        for name, seen, parts in zip(names, known, codes, strict=True)
    ]
    return columns, np.concatenate(lines)
