"""Find the columns that a user means by `labels`, `person` or `ignore`."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from capc.data.table import Table
from capc.data.text import tidy
from capc.errors import InputError

Selection = str | Sequence[str] | None

_NAMES_SHOWN = 12


def select(names: Sequence[str], selection: Selection, *, option: str, source: str) -> list[str]:
    """Expand names and globs, in the order given. One that matches nothing is an error."""
    if selection is None:
        return []
    if isinstance(selection, str):
        selection = [selection] if selection in names else selection.split(",")
    chosen: list[str] = []
    problems = []
    for pattern in filter(None, (tidy(str(item)) for item in selection)):
        found = matches(names, pattern)
        if not found:
            problems.append(f"{option}: {source} has no column {pattern!r}. {suggest(names, pattern)}")
        chosen += found
    if problems:
        raise InputError("\n".join(problems))
    return list(dict.fromkeys(chosen))


def select_one(names: Sequence[str], pattern: str, option: str, source: str) -> str:
    found = select(names, [pattern], option=option, source=source)
    if len(found) != 1:
        raise InputError(f"{option} must name one column, but {pattern!r} matches {len(found)}.")
    return found[0]


def assign(
    table: Table, names: Sequence[str], labels: Selection, person: str | None, ignore: Selection
) -> tuple[list[str], str | None, list[str]]:
    """The label columns, the person's, and the ignored ones. The user's word wins over the format's."""
    ignored = select(names, ignore, option="`ignore`", source=table.name)
    asked = select(names, labels, option="`labels`", source=table.name) or list(table.labels)
    kept = [name for name in asked if name not in ignored]
    if asked and not kept:
        raise InputError("`ignore` leaves out every column of `labels`. Keep at least one label.")
    id_column = table.person if person is None else select_one(names, person, "`person`", table.name)
    if id_column in kept:
        raise InputError(f"Column {id_column!r} is both `person` and one of `labels`. Choose one.")
    # An outcome that is not asked for must not turn into a feature.
    unused = {*table.ignore, *table.labels, table.person} - {*kept, *ignored, id_column}
    return kept, id_column, ignored + [name for name in names if name in unused]


def loose(name: str) -> str:
    return re.sub(r"[ _]+", "_", name.casefold())


def named(names: Sequence[str], wanted: str) -> list[str]:
    """The exact name, or else those that differ only in case, spaces and underscores."""
    return [wanted] if wanted in names else [name for name in names if loose(name) == loose(wanted)]


def matches(names: Sequence[str], pattern: str) -> list[str]:
    # A name comes before a glob, because "weight [kg]" is both.
    return named(names, pattern) or [name for name in names if fnmatchcase(loose(name), loose(pattern))]


def suggest(names: Sequence[str], pattern: str) -> str:
    by_loose = {loose(name): name for name in names}
    if near := get_close_matches(loose(pattern), by_loose):
        return f"Did you mean {' or '.join(repr(by_loose[name]) for name in near)}?"
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"Choose from {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}."
