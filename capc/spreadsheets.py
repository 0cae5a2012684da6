"""Write CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) and not cell.removeprefix("-").isdigit()
    return f"'{cell}" if risky else cell


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Strings are written as text, and None as an empty cell."""
    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits at semicolons finds no new cell inside a text.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for row in (header, *rows):
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue().encode(errors="replace")


def unused(name: str, taken: Sequence[str]) -> str:
    """A name for a column of ours that no label has."""
    return unused(f"_{name}", taken) if name in taken else name
