"""When two texts are one category, class or label.

A word is the same in any case, and with or without a full stop. A code is not: the ICD-9 codes 042 and 0042
differ, and so do the Read codes 137L. and 137l. Merging those would teach the wrong disease.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from capc.data.table import Column
from capc.data.text import fold, fold_code, tidy

_NUMBER = re.compile(r"(\d+)(?:[.,]0{1,2})?\.?", re.ASCII)
_DECIMAL = re.compile(r"([-+]?)0*(\d+)(?:\.(\d+)|,(\d{1,2}))?", re.ASCII)
_NUMERIC_CODE = re.compile(r"0\d+(?:\.\d+)?|\d{3}\.\d+", re.ASCII)
_TOKEN = re.compile(r"[A-Za-z0-9][A-Za-z0-9.]{0,7}")
_WORD = re.compile(r"(?:[a-z.]+|[A-Z.]+|[A-Z][a-z]+\.*)|(?:[a-z]{3,}|[A-Z]{3,}|[A-Z][a-z]{2,})\.?\d+\.?")
_GENOTYPE = re.compile(r"([a-z])\1", re.IGNORECASE)
_READ_CODE = re.compile(r"(?=.{5}$)[A-Za-z0-9]+\.*")
_SIGN = re.compile(r"\(?(?:\++|[1-4]\+|\+ ?/? ?-|±)\)?")
_DASHES = str.maketrans("−–—", "---")
MAX_CATEGORIES = 100
_ALWAYS_FEW_ENOUGH = 20


def spell(text: str) -> str:
    """The name under which a cell is a category, or "" if it is empty."""
    text = tidy(text)
    if number := _NUMBER.fullmatch(text):
        # Spreadsheets and pandas write 7 as 7.0, but ICD-9's 250, 250.0 and 250.00 are three codes.
        return text.rstrip(".") if len(number[1]) == 3 or re.match(r"0\d", text) else number[1]
    if fold(text) and _is_code(text):
        return text if _READ_CODE.fullmatch(text) else text.rstrip(".")
    return fold_code(text)


def _is_code(text: str) -> bool:
    if _GENOTYPE.fullmatch(text) or (_READ_CODE.fullmatch(text) and text.endswith("...")):
        return True
    if not _TOKEN.fullmatch(text) or _WORD.fullmatch(text):
        return False
    return bool(re.search(r"\d", text) or _READ_CODE.fullmatch(text))


def _as_written(text: str) -> str:
    return tidy(text).translate(_DASHES)


def spellings(column: Column) -> list[str]:
    """`spell` for each of the column's texts. A mark for empty is a value where the column shows that."""
    names = [spell(text) for text in column.texts]
    if any(_SIGN.fullmatch(name) for name in names):
        minus = (_as_written(text) for text in column.texts)
        names = [own if own in ("-", "--") else name for own, name in zip(minus, names, strict=True)]
    levels: defaultdict[str, set[str]] = defaultdict(set)
    for level in column.levels:
        levels[spell(level)].add(tidy(level))
    kept = {level for name, own in levels.items() if not name or len(own) > 1 for level in own}
    if kept:
        names = [
            own if own in kept else name for own, name in zip(map(tidy, column.texts), names, strict=True)
        ]
    return names


def near_duplicates(names: Iterable[str]) -> Iterator[list[str]]:
    """The groups of different names that differ only in case, zeros or a full stop."""
    groups = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[fold_code(name)].append(name)
    return (group for loose, group in groups.items() if loose and len(group) > 1)


class Vocabulary:
    """Declared names, such as a schema's categories. Which one a cell means depends on that cell alone."""

    def __init__(self, names: Sequence[str], *, amounts: bool = False) -> None:
        """Among `amounts`, zeros and case make no difference."""
        self._spelled, self._amounts = list(map(spell, names)), amounts
        self._exact = {_as_written(name): place for place, name in enumerate(names)}
        self._similar: defaultdict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            self._similar[_loose(name)].append(place)

    def find(self, text: str) -> int | None:
        """The place of the name that `text` means. None if there is none, or it could be several."""
        if (place := self._exact.get(_as_written(text))) is not None:
            return place
        places = self._candidates(text)
        return places[0] if len(places) == 1 else None

    def holds(self, text: str) -> bool:
        """Whether `text` is one of the names exactly."""
        return _as_written(text) in self._exact

    def is_ambiguous(self, text: str) -> bool:
        """Whether `text` could be several names, as 42 could be 042 or 0042."""
        return self.find(text) is None and len(self._candidates(text)) > 1

    def _candidates(self, text: str) -> list[int]:
        if not (similar := self._similar.get(_loose(text))):
            return []
        cell = spell(text)
        same = [place for place in similar if self._spelled[place] == cell]
        places = same or [p for p in similar if self._amounts or _may_mean(cell, self._spelled[p])]
        return places[:1] if self._amounts else places

    def merges(self, texts: Sequence[str]) -> list[bool]:
        """Which texts are different codes, such as 042 and 0042, that would be read as one name."""
        codes: defaultdict[int | None, set[str]] = defaultdict(set)
        for text in map(spell, texts):
            if _NUMERIC_CODE.fullmatch(text) or (_READ_CODE.fullmatch(text) and _is_code(text)):
                codes[self.find(text)].add(text)
        merged = {code for place, own in codes.items() if place is not None and len(own) > 1 for code in own}
        return [bool(merged) and spell(text) in merged for text in texts]


def _loose(text: str) -> str:
    """Without case, a full stop, or a number's idle zeros."""
    # A name that is also a mark for empty, such as NA for sodium, matches only itself.
    text = fold_code(text).replace("−", "-") or _as_written(text)
    if not (number := _DECIMAL.fullmatch(text)):
        return text
    sign, whole, fraction = number[1].lstrip("+"), number[2], (number[3] or number[4] or "").rstrip("0")
    return f"{sign}{whole}.{fraction}".rstrip(".")


def _may_mean(cell: str, name: str) -> bool:
    """Of two spellings that are alike: whether one may have lost its zeros or its case on the way."""
    if name == _loose(name):  # as schemas of release 0.1 spell every name
        return True
    if _NUMERIC_CODE.fullmatch(name):
        return cell == _loose(cell)
    return not (_READ_CODE.fullmatch(name) and _READ_CODE.fullmatch(cell))


def has_too_many_categories(distinct: int, rows: int) -> bool:
    """Ids, dates and free text have very many values or, in a short table, nearly one for each row."""
    return distinct > MAX_CATEGORIES or distinct > max(_ALWAYS_FEW_ENOUGH, 0.8 * rows)
