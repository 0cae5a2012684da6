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

from capc.data.formats.header import SAMPLE_ROWS, Row, find_header, from_rows, named_header
from capc.data.options import Options
from capc.data.table import Table
from capc.data.unpacking import lines_of
from capc.errors import InputError

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)"\s*')
_SPACE_AFTER_QUOTE = re.compile(r'(?<=")[ \xa0]+(?=[,;|\t\r\n]|$)')
_DIGIT, _WORDS = re.compile(r"\d"), re.compile(r"[^\W\d] +\w|\w +[^\W\d]")
_SETTING = "set `multiline = {}` in the config (`multiline={}`)"
_ONE_LINE = f"if every line is a record, {_SETTING.format('false', 'no')}"
_MANY_LINES = f"if cells may span lines, {_SETTING.format('true', 'yes')}"


def read_delimited(
    text: str, name: str, names: Sequence[str] | None = None, options: Options | None = None
) -> Table:
    options = options or Options()
    samples = {mark: _sample(text, mark, options.spans_lines) for mark in _SEPARATORS}
    separator = _separator(samples, text, name, names, options.expected)
    header = names or find_header(samples[separator], name, "line", options.expected)[1]
    named = max(at + 1 for at, title in enumerate(header) if title.strip())
    rows = records(lines_of(text), name, separator, range(named, len(header) + 1), options.spans_lines)
    notes = [] if separator == "," else [f"Columns are separated by {_SEPARATORS[separator]}."]
    table = from_rows(rows, name, names, notes, expected=options.expected)
    return replace(table, separator=separator, expects_decimal_point=separator != ";")


def split_at_tabs(text: str) -> Iterator[Row]:
    lines = enumerate(lines_of(text), start=1)
    return ((number, line.rstrip("\r\n").split("\t")) for number, line in lines if line.strip())


def records(
    lines: Iterable[str], name: str | None, separator: str, widths: range, multiline: bool | None
) -> Iterator[Row]:
    """Yield the rows that are not empty. With no `name`, this is a trial, which refuses nothing.

    `widths` runs from the header's named columns to all of them, since a line may end in idle separators.
    """
    source = _Lines(lines)
    for line in source:
        number = source.number
        if '"' not in line:
            cells = line.rstrip("\r\n").split(separator)
            cells = [cell.lstrip(" ") for cell in cells] if " " in line else cells
        elif multiline is False or (multiline is None and _is_unquoted(line, source, separator, widths)):
            cells = _cells_of_one_line(line, separator, widths)
        else:
            cells, used = _quoted_record(line, source, separator, name)
            if name and (problem := _doubt(cells, used, separator, widths, multiline)):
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


def _is_unquoted(line: str, source: _Lines, separator: str, widths: range) -> bool:
    """In a TSV of free text, a quote that opens a cell need not close. It must not swallow the next rows."""
    cells = line.split("\t")
    if separator != "\t" or not _fits(cells, widths):
        return False
    if not any(cell.lstrip(" ").startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells):
        return False
    return (following := source.peek()) is None or following.count("\t") + 1 >= widths[0]


def _cells_of_one_line(line: str, separator: str, widths: range) -> list[str]:
    """A quote that does not close in its line is text."""
    cell = re.compile(rf' *"(?:[^"]|"")*+" *(?=[{separator}]|$)|[^{separator}]*')
    text, cells, at = line.rstrip("\r\n"), [], 0
    while at <= len(text) and (found := cell.match(text, at)):
        cells.append(_unquote(found[0]))
        at = found.end() + 1
    if len(cells) < widths[0] <= text.count(separator) + 1:  # two stray quotes, in different cells
        return [_unquote(each) for each in text.split(separator)]
    return cells


def _fits(cells: list[str], widths: range) -> bool:
    return len(cells) >= widths[0] and not any(map(str.strip, cells[widths[-1] :]))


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


def _doubt(
    cells: list[str], used: list[str], separator: str, widths: range, multiline: bool | None
) -> str | None:
    """One person's open quote, and a later one such as in 5'11", would make one cell of all rows between."""
    if len(used) == 1:
        # In the first column, such a quote cannot be told from the end of a text, so that is what it means.
        # Not so between tabs, where free text is often written with no quoting.
        before = f'(?:[^"]|"")*[{separator}]' if multiline else ""
        stray = rf'(?:{before})? *[^" {separator}](?:[^"{separator}]|"")*+"\s*?(?=[{separator}]|$)'
        if not re.match(stray, used[0]) or (separator == "\t" and not multiline):
            return None
        return (
            f'a quote ends a cell that none opened. Quote the cell, and double that one (""); or, {_ONE_LINE}'
        )
    if multiline:
        return None
    spanning = [at for at, cell in enumerate(cells) if "\n" in cell or "\r" in cell]
    others = [at for at in range(widths[0]) if at not in spanning]
    for number, line in enumerate(used[1:], start=2):
        found = _cells_of_one_line(line, separator, widths)
        # What follows the closing quote is this record's own, and says nothing about the line.
        telling = others if number < len(used) else range(min(spanning, default=0))
        if separator == "\t" and 0 in spanning:
            telling = others
        pairs = zip(found, cells, strict=False)
        if _fits(found, widths) and any(_alike(*pair) for at, pair in enumerate(pairs) if at in telling):
            return (
                "a quoted cell runs on over a line that looks like a record. "
                f"Close it; or, {_ONE_LINE}; or, {_MANY_LINES}"
            )
    return None


def _alike(cell: str, model: str) -> bool:
    """Whether `cell` could stand in the column of `model`. Prose cannot stand among numbers and codes."""
    if not _DIGIT.search(model) or _WORDS.search(model):
        return True
    return bool(_DIGIT.search(cell)) and not _WORDS.search(cell)


def _sample(text: str, separator: str, multiline: bool | None) -> list[Row]:
    counts = Counter(
        line.count(separator) for line in islice(lines_of(text), SAMPLE_ROWS) if separator in line
    )
    width = max(counts, key=counts.__getitem__, default=0) + 1
    rows = records(lines_of(text), None, separator, range(width, width + 1), multiline)
    return list(islice(rows, SAMPLE_ROWS))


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
            "Put a row of column names first, in place of `columns`."
        )
    return best
