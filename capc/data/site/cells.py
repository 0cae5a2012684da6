"""A table's columns, dates and lists of codes, as the lines of a site's map name them."""

from collections.abc import Callable
from datetime import date
from functools import cache
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.code_lists import CodeList, codes_in
from capc.data.formats.aliases import AliasedColumn
from capc.data.parsing.codes import Vocabulary
from capc.data.parsing.dates import Dates, read_dates
from capc.data.parsing.hashing import Hashes
from capc.data.parsing.people import hash_ids
from capc.data.parsing.selection import loose, matches, named, suggest
from capc.data.site.findings import Effects
from capc.data.site_map import SiteMap, is_fixed_date, setting
from capc.data.table import Column, Table
from capc.data.text import fold, tidy
from capc.errors import InputError

_EMPTY_IS_NO = 'empty = "no"'
_ALIKE: WeakKeyDictionary[Table, dict[str, dict[str, Column]]] = WeakKeyDictionary()
"""Each table's columns, under the loose spellings of their names: a search for each would be quadratic."""


class Absent(InputError):
    """A column or a file that the map names is not there."""


def find_column(table: Table, name: str | None) -> Column | None:
    if table not in _ALIKE:
        alike = _ALIKE[table] = {}
        for column in table.columns:
            alike.setdefault(loose(column.name), {})[column.name] = column
    by_name = _ALIKE[table].get(loose(tidy(name)), {}) if name else {}
    found = named(list(by_name), tidy(name)) if name else []
    if len(found) > 1:
        raise InputError(f"{table.name}: {name!r} could be any of {found}. Spell it exactly in [data].")
    return by_name[found[0]] if found else None


def absent(table: Table, name: str) -> str:
    return f"{table.name} has no column {name!r}. {suggest([c.name for c in table.columns], name)}"


class Cells:
    def __init__(self, table: Table, site_map: SiteMap, effects: Effects, order: str | None = None) -> None:
        self.table, self.map, self.effects, self._order = table, site_map, effects, order or site_map.dates
        self.dates, self.people = cache(self._dates), cache(self._people)
        self._items = cache(_items)

    def column(self, name: str | None) -> Column:
        if (column := find_column(self.table, name)) is None:
            raise Absent(absent(self.table, name or ""))
        return column

    def days(self, name: str, column: str | None, *, rough: bool = False) -> NDArray[np.float64]:
        """For the schema's `name`: a column of dates, one date for all, or by default the index date."""
        if column is None:
            return self.dates(self.map.index_date).day
        if is_fixed_date(column):
            return np.full(
                len(self.table.positions), float((date.fromisoformat(column) - date(1970, 1, 1)).days)
            )
        own = self.map.of(name)
        return self.dates(column, own.dates, own.missing, rough).day

    def _dates(
        self, name: str | None, order: str | None = None, missing: tuple[str, ...] = (), rough: bool = False
    ) -> Dates:
        column = self.column(name)
        order, unknown = order or self._order, self._unknown(column, missing)
        return read_dates(self.table, column, order, self.map.first_year, missing=unknown, rough=rough)

    def _people(self, name: str | None, nobody: np.uint64) -> Hashes:
        return hash_ids(self.table, self.column(name), np.full(len(self.table.positions), nobody))

    def _unknown(self, column: Column, missing: tuple[str, ...]) -> list[bool]:
        if not (codes := [*missing, *self.map.missing]):
            return [False] * len(column.texts)
        vocabulary = Vocabulary(codes)
        # 9999-12-31 is listed once, and may come with a time.
        return [
            vocabulary.find(text) is not None or vocabulary.holds(text.removesuffix(" 00:00:00"))
            for text in column.texts
        ]

    def listing(self, name: str) -> list[Column]:
        """The columns in which the codes for `name` are looked for."""
        by_name = {column.name: column for column in self.table.columns}
        found = []
        for pattern in self.map.of(name).listing:
            found += matches(list(by_name), tidy(pattern)) or [self.column(pattern).name]
        return [by_name[each] for each in dict.fromkeys(found)]

    def has_code(self, name: str) -> NDArray[np.float64]:
        """1 where a row lists one of the codes for `name`, 0 where it does not, and NaN for unknown."""
        own, columns = self.map.of(name), self.listing(name)
        wanted = CodeList(own.any_of, own.but_not, match_case=own.match_case).has
        exactly = CodeList(own.any_of, match_case=True).has
        stems = [f"{each.rstrip('*')}*" for each in own.any_of]
        longer = CodeList(stems, own.but_not, match_case=own.match_case).has
        # For each row, whether any of its cells is so.
        yes, doubtful, filled, unknown, exact, near = found = np.zeros((6, len(self.table.positions)), bool)
        for column in columns:
            codes, words, na = self._items(column)
            missing = np.array(self._unknown(column, own.missing))
            each = [
                codes.any(wanted),
                words.any(wanted),
                codes.any(bool),
                na,
                codes.any(exactly),
                codes.any(longer),
            ]
            found |= (np.array(each) & ~missing)[:, column.codes]
            unknown |= missing[column.codes]
        unknown = ~filled & (own.empty == "unknown" or (unknown & (own.empty is None)))
        notes = [
            (
                doubtful & ~yes,
                "the code may be part of a description or of another code, so this is unknown. Export codes "
                "alone, with ; between them",
            ),
            (
                unknown & (own.empty is None),
                f"unknown. If that means none, set {setting(name, _EMPTY_IS_NO)}",
            ),
            (
                yes & ~exact,
                f"matched in another case. For Read codes, set {setting(name, 'match_case = true')}",
            ),
            (
                near & ~yes,
                "a longer code starts with one in any_of, and is not counted. To count it, add a *",
            ),
        ]
        for where, what in notes:
            self.effects.note(name, self.table, columns[0], where, what)
        return np.where(yes, 1.0, np.where(unknown | doubtful, np.nan, 0.0))


class _Items:
    """The items of many texts. Lists rarely repeat, but their codes do, so each code is judged once."""

    def __init__(self, lists: list[list[str]]) -> None:
        self._count, self._owners = len(lists), np.repeat(np.arange(len(lists)), list(map(len, lists)))
        self._places, self._distinct = pd.factorize(np.array([*chain.from_iterable(lists)], object))

    def any(self, test: Callable[[str], bool]) -> NDArray[np.bool_]:
        """For each text, whether an item passes."""
        passed = np.fromiter(map(test, self._distinct), bool)[self._places]
        return np.bincount(self._owners[passed], minlength=self._count) > 0


def _items(column: Column) -> tuple[_Items, _Items, NDArray[np.bool_]]:
    """Each text's codes, its words that may be codes, and whether it is NA or the like."""
    texts = _with_aliases(column)
    codes, words = zip(*(codes_in(text) if fold(text) else ([], []) for text in texts), strict=True)
    na = [not own and bool(tidy(text)) and not fold(text) for own, text in zip(codes, texts, strict=True)]
    return _Items(list(codes)), _Items(list(words)), np.array(na)


def _with_aliases(column: Column) -> list[str]:
    """In a statistics package's file, a cell is a code and its value label."""
    if not isinstance(column, AliasedColumn):
        return column.texts
    return [text and "|".join(each) for text, each in zip(column.texts, column.aliases, strict=True)]
