"""Read CSV, TSV and their kin into a Table.

This uses the csv module because pandas pads short rows silently and loses line numbers. Where a record
ends, and what its cells are, never depends on another person's record: the file is refused instead.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from capc.data.files import lines_of
from capc.data.grid import SAMPLE_ROWS, Row, find_header, from_rows, named_header
from capc.data.options import Options
from capc.data.table import Table
from capc.errors import InputError

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)"\s*')
_SPACE_AFTER_QUOTE = re.compile(r'(?<=")[ \xa0]+(?=[,;|\t\r\n]|$)')
_DIGIT = re.compile(r"\d")
_NARROW = 3  # prose fills so few columns by chance
_SETTING = "set `multiline = {}` in the config (--multiline {})"
_ONE_LINE = f"if every line is a record, {_SETTING.format('false', 'no')}"
_MANY_LINES = f"if cells may span lines, {_SETTING.format('true', 'yes')}"


def read_delimited(
    text: str, name: str, names: Sequence[str] | None = None, options: Options | None = None
) -> Table:
    options = options or Options()
    samples = {mark: _sample(text, mark, options.spans_lines) for mark in _SEPARATORS}
    separator = _separator(samples, text, name, names, options.expected)
    width = len(names or find_header(samples[separator], name, "line", options.expected)[1])
    rows = records(lines_of(text), name, separator, width, options.spans_lines)
    notes = [] if separator == "," else [f"Columns are separated by {_SEPARATORS[separator]}."]
    table = from_rows(rows, name, names, notes, expected=options.expected)
    return replace(table, separator=separator, expects_decimal_point=separator != ";")


def split_at_tabs(text: str) -> Iterator[Row]:
    lines = enumerate(lines_of(text), start=1)
    return ((number, line.rstrip("\r\n").split("\t")) for number, line in lines if line.strip())


def records(
    lines: Iterable[str], name: str | None, separator: str, width: int, multiline: bool | None
) -> Iterator[Row]:
    """Yield the rows that are not empty. With no `name`, this is a trial, which refuses nothing."""
    source = _Lines(lines)
    for line in source:
        number = source.number
        if '"' not in line:
            cells = line.rstrip("\r\n").split(separator)
            cells = [cell.lstrip(" ") for cell in cells] if " " in line else cells
        elif multiline is False or (multiline is None and _is_unquoted(line, source, separator, width)):
            cells = _cells_of_one_line(line, separator, width)
        else:
            cells, used = _quoted_record(line, source, separator, name)
            if name and (problem := _doubt(used, separator, width, multiline)):
                raise InputError(f"{name}, line {number}: {problem}.")
        if any(map(str.strip, cells)):
            yield number, cells


class _Lines:
    """Counted lines, with a look at the next one that is not empty."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._ahead: list[str] = []
        self.number = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._ahead.pop() if self._ahead else next(self._lines)
        self.number += 1
        return line

    def peek(self) -> str | None:
        taken: list[str] = []
        while (line := self._ahead.pop() if self._ahead else next(self._lines, None)) is not None:
            taken.append(line)
            if line.strip():
                break
        self._ahead += reversed(taken)
        return line


def _is_unquoted(line: str, source: _Lines, separator: str, width: int) -> bool:
    """In a TSV of free text, a quote that opens a cell need not close. It must not swallow the next rows."""
    cells = line.split("\t")
    if separator != "\t" or len(cells) != width:
        return False
    if not any(cell.lstrip(" ").startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells):
        return False
    return (following := source.peek()) is None or following.count("\t") + 1 >= width


def _cells_of_one_line(line: str, separator: str, width: int) -> list[str]:
    """A quote that does not close in its line is text."""
    cell = re.compile(rf' *"(?:[^"]|"")*+" *(?=[{separator}]|$)|[^{separator}]*')
    text, cells, at = line.rstrip("\r\n"), [], 0
    while at <= len(text) and (found := cell.match(text, at)):
        cells.append(_unquote(found[0]))
        at = found.end() + 1
    if len(cells) < width == text.count(separator) + 1:  # two stray quotes, in different cells
        return [_unquote(each) for each in text.split(separator)]
    return cells


def _unquote(cell: str) -> str:
    return found[1].replace('""', '"') if (found := _QUOTED.fullmatch(cell)) else cell


def _reader(lines: Iterable[str], separator: str, *, strict: bool) -> Iterator[list[str]]:
    # Strictness catches a quote that never closes, but would also refuse a space after one that does.
    trimmed = (_SPACE_AFTER_QUOTE.sub("", line) for line in lines)
    return csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=strict)


def _quoted_record(
    line: str, source: _Lines, separator: str, name: str | None
) -> tuple[list[str], list[str]]:
    """The cells of the record that starts with `line`, and the lines that it took."""
    number, used = source.number, [line]

    def lines() -> Iterator[str]:
        yield line
        for more in source:
            used.append(more)
            yield more

    try:
        return next(_reader(lines(), separator, strict=name is not None)), used
    except csv.Error:
        if name is None:
            return [], used
        raise InputError(
            f"{name}, line {number}: a quoted cell does not end where it should. "
            f'Close the quote, and double any quote inside a cell (""); or, {_ONE_LINE}.'
        ) from None


def _doubt(used: list[str], separator: str, width: int, multiline: bool | None) -> str | None:
    """One person's open quote, and another's 5'11", would make one cell of all the records between them.

    The line that closes such a cell is either a record or the end of a text. It is taken for a record if it
    looks like one, and a file is refused wherever it would have to be taken for the other. So a file with
    that open quote and the same file without it are never both read.
    """
    last = _SPACE_AFTER_QUOTE.sub("", used[-1])
    closing = re.match(rf'(?:[^"]|"")*+"(?=[{separator}\r\n]|$)', last)
    if closing is None:
        return None
    *before, cell = closing[0].split(separator)
    others = before + last[closing.end() :].split(separator)[1:]
    opens = cell.strip() == '"'  # in a record, this quote would open a cell that starts with a separator
    like_a_record = width > _NARROW or any(map(_DIGIT.search, others))
    if len(used) == 1:
        if opens or (like_a_record and not multiline):
            return None
        return (
            f'a quote ends a cell that none opened. Quote the cell, and double that one (""); or, {_ONE_LINE}'
        )
    inner = (len(_cells_of_one_line(line, separator, width)) for line in used[1:-1] if line.strip())
    whole = all(cells >= width for cells in inner) and (len(others) + 1 >= width or (opens and bool(before)))
    if multiline is None and whole and (like_a_record or (opens and bool(before))):
        return (
            "a quoted cell runs on over lines that look like records. "
            f"Close it; or, {_ONE_LINE}; or, {_MANY_LINES}"
        )
    return None


def _sample(text: str, separator: str, multiline: bool | None) -> list[Row]:
    counts = Counter(
        line.count(separator) for line in islice(lines_of(text), SAMPLE_ROWS) if separator in line
    )
    width = max(counts, key=counts.__getitem__, default=0) + 1
    return list(islice(records(lines_of(text), None, separator, width, multiline), SAMPLE_ROWS))


def _separator(
    samples: dict[str, list[Row]], text: str, name: str, names: Sequence[str] | None, expected: Sequence[str]
) -> str:
    """The one under which a line names the expected columns, or else the most rows have one width."""
    headers = {mark: None if names else named_header(rows, expected) for mark, rows in samples.items()}
    if found := {mark: (header[0], -len(header[1])) for mark, header in headers.items() if header}:
        return min(found, key=found.__getitem__)

    def agreement(mark: str) -> tuple[int, int]:
        widths = Counter(len(cells) for _, cells in samples[mark] if len(cells) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    if not any(character.isalnum() for character in text):
        raise InputError(f"{name} is empty.")
    second, best = sorted(reversed(_SEPARATORS), key=agreement)[-2:]
    if agreement(best) == (0, 0):
        raise InputError(
            f"{name} has a single column. Separate the columns with commas, semicolons, tabs or bars."
        )
    if names and agreement(second)[1] == len(names) and 2 * agreement(second)[0] > agreement(best)[0]:
        raise InputError(
            f"{name}: its columns could be separated by {_SEPARATORS[best]} or by {_SEPARATORS[second]}. "
            "Put a row of column names first, in place of --columns."
        )
    return best
