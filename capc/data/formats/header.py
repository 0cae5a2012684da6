"""From rows of cells to a Table: find the header under any titles, and check each row against it."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pandas as pd

from capc.data.parsing.selection import loose
from capc.data.table import Column, Table, check_columns
from capc.data.text import tidy
from capc.errors import InputError

SAMPLE_ROWS = 100
_CELLS_PER_BATCH = 500_000
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")

Row = tuple[int, list[str]]  # the line that it starts on, and its cells


def from_rows(
    rows: Iterator[Row],
    name: str,
    names: Sequence[str] | None,
    notes: list[str],
    word: str = "line",
    expected: Sequence[str] = (),
) -> Table:
    """With `names`, there is no header, and every row is a record."""
    sample = list(islice(rows, SAMPLE_ROWS))
    check_columns(name, max((len(cells) for _, cells in sample), default=0))
    header_line, header = (0, list(names)) if names else find_header(sample, name, word, expected)
    if header_line > sample[0][0]:
        notes.append(f"The column names are on {word} {header_line}; what is above them was skipped.")
    body = _body(chain(sample, rows), header_line, header, name, word, notes)
    columns, lines = gather(body, [tidy(title) for title in header])
    return Table(name, columns, lines, position_word=word, notes=tuple(notes))


def named_header(sample: list[Row], expected: Sequence[str]) -> Row | None:
    """The first row that names every expected column. No record below it has a say in that."""
    wanted = set(map(loose, expected))
    for line, cells in sample if wanted else ():
        names = {loose(tidy(cell)) for cell in cells}
        if len(cells) > 1 and all(
            {*"*?["} & {*name} and fnmatch.filter(names, name) for name in wanted - names
        ):
            return line, cells
    return None


def find_header(sample: list[Row], name: str, word: str, expected: Sequence[str] = ()) -> Row:
    """With no names to go by, skip titles, which fill only a few cells of their row."""
    if header := named_header(sample, expected):
        return header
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
    unfit = (
        len(numbers) == len(filled[line]) or len(set(numbers)) < len(numbers) or {*".,"} & {*"".join(numbers)}
    )
    if unfit or (numbers and _recurs(cells, sample)):
        raise InputError(
            f"{name}, {word} {line}: this looks like a record. "
            "Put a row of column names first, or give the names with `columns`."
        )
    return line, cells


def _recurs(cells: list[str], sample: list[Row]) -> bool:
    """Whether a word of this row stands in its column again, as a category does and a name does not."""
    words = [(at, cell) for at, cell in enumerate(cells) if cell.strip() and not _NUMBER.fullmatch(cell)]
    return any(row[at : at + 1] == [word] for _, row in sample if row != cells for at, word in words)


def _body(
    rows: Iterator[Row], header_line: int, header: list[str], name: str, word: str, notes: list[str]
) -> Iterator[Row]:
    """Yield the records, each as wide as the header."""
    width = len(header)
    named = max(i + 1 for i, title in enumerate(header) if title.strip())
    origin = f"the header on {word} {header_line}" if header_line else "`columns`"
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
                    f"{name}, {word} {line}: {origin} has {named} columns, "
                    f"but this row has {len(cells)}. {fix}"
                )
            cells = (cells + [""] * width)[:width]
        if cells[-1] == header[-1] and cells[1:] == header[1:] and tidy(cells[0]) == tidy(header[0]):
            repeats += 1
        else:
            yield line, cells
    # With lists of labels, or with none, nothing else would show that the last row is no record.
    if _TOTAL.fullmatch(tidy(cells[0])) and not all(map(str.strip, cells[:named])):
        raise InputError(f"{name}, {word} {line}: this looks like a row of totals. Remove it.")
    if repeats:
        notes.append(f"Rows that repeat the column names were skipped ({repeats:,}).")


def gather(body: Iterator[Row], names: list[str]) -> tuple[list[Column], np.ndarray]:
    """Turn rows into columns a batch at a time, so that a long file is never all Python strings."""
    known: list[dict[str, int]] = [{} for _ in names]
    codes: list[list[np.ndarray]] = [[np.empty(0, np.int32)] for _ in names]
    lines = [np.empty(0, np.int64)]
    while True:
        # One flat list: a list for each row would keep the garbage collector busy.
        numbers, flat = [], []
        for line, row in islice(body, _CELLS_PER_BATCH // len(names) + 1):
            numbers.append(line)
            flat += row
        if not numbers:
            break
        lines.append(np.array(numbers))
        grid = np.array(flat, dtype=object).reshape(len(numbers), len(names))
        for cells, seen, parts in zip(grid.T, known, codes, strict=True):
            local, texts = pd.factorize(cells)
            parts.append(np.array([seen.setdefault(text, len(seen)) for text in texts], np.int32)[local])
    columns = [
        Column(name, list(seen), np.concatenate(parts))
        for name, seen, parts in zip(names, known, codes, strict=True)
    ]
    return columns, np.concatenate(lines)
