"""Decide which columns are numbers, and read them with their decimal marks and units."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from capc.data.table import Column, Table
from capc.data.text import fold
from capc.errors import InputError

Numbers = NDArray[np.float64]
Plausible = Callable[[Numbers], NDArray[np.bool_]]
"""For a number in place of each of a column's texts: whether the schema expects such a value."""

# Real answers in a column of categories, but gaps in a column of numbers.
_ALSO_EMPTY = {"none", "missing"}
# Known units only, since "1 male" and "2 female" are categories.
_UNIT = re.compile(
    r"[$€£¥%]|(?<=[\d ])(?:[kmμu]?g|lbs?|[cm]?m|[md]?l|mmhg|kpa|bpm|°[cf]|years|months|weeks|days|inch(?:es)?"
    r"|[a-zμ]+/[a-zμ]+[2²]?)$"
)
_PLAIN = re.compile(r"(?:-?(?!0\d)\d{1,20}(?:\.\d+)?(?:e-\d+)?)?", re.ASCII)
_DOUBTFUL = re.compile(r"-?[1-9]\d{0,2}\.\d{3}(?:e-\d+)?", re.ASCII)
_BOUND = re.compile(r"(?:[<>]=?|[≤≥]) ?-?[\d.,]+")
_MONTH = re.compile(r"(?:0?[1-9]|1[0-2])\.(?:19|20)\d\d")
_ICD9 = re.compile(r"\d{3}\.?\d{0,2}|(?:v\d\d|e\d{3})\.?\d{0,2}")
_PADDED = re.compile(r"0+[1-9]\d+")
# So many different numbers are measurements, even if most rows say "not measured".
_MANY_NUMBERS = 10
_MINUS = str.maketrans("−–", "--")
# Far beyond any measurement, and its square is still finite.
_LARGEST = 1e100
_OTHER_MARK = {".": ",", ",": "."}
_SETTLE = (
    'give the decimal mark: `decimal = "."` or `decimal = ","` under [data] in the config, or `decimal`.'
)


class NotANumber(InputError):
    """Under a schema. It holds the cell, so that its reader can name the line of config that reads it."""

    def __init__(self, where: str, column: Column, text: str) -> None:
        super().__init__(f"{where}: not a number, and the schema needs one.")
        self.column, self.text = column, text


def _grammar(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{grouping} ']\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


@dataclass(frozen=True, eq=False)
class _Readings:
    """A column's distinct texts, as read under each decimal mark. Only the form 1,234 or 1.234 differs."""

    column: Column
    values: dict[str, Numbers] = field(repr=False)
    shown: frozenset[str]  # the marks that its other numbers show


def read_numbers(
    table: Table, columns: list[Column], notes: list[str], schema: Mapping[str, Plausible] | None = None
) -> dict[str, Numbers]:
    """Return the values of the numeric columns, with NaN for an empty cell, and without their units.

    Under a `schema`, every column must be numeric, and a cell's value never depends on another row: the other
    rows can only have the file refused. The caller then sees to the units.
    """
    numeric = [each for column in columns if (each := _read_column(table, column, notes, schema is not None))]
    shown = {mark for readings in numeric for mark in readings.shown}
    if "," in shown:
        notes.append("Numbers with a decimal comma were read as such: 1,5 is one and a half.")
    read = {}
    for each in numeric:
        plausible = None if schema is None else schema[each.column.name]
        read[each.column.name] = _settle(table, each, shown, plausible, notes)[each.column.codes]
    return read


def lone_number(text: str) -> float:
    """A folded text as a number, or NaN, with no other cell to go by."""
    return _parse(text, ".") if _GRAMMARS["."].fullmatch(text) else _parse(text, ",")


def units_of(column: Column) -> list[str]:
    """The unit that each text of a numeric column carries, or ""."""
    if all(map(_PLAIN.fullmatch, column.texts)):
        return [""] * len(column.texts)
    return list(map(unit_of, column.texts))


def unit_of(text: str) -> str:
    return found[0] if (found := _UNIT.search(fold(text))) else ""


def check_one_unit(table: Table, column: Column, notes: list[str], given: list[str] | None = None) -> None:
    """A unit on every number can be dropped. On some only, it may mean another scale: 5% and 0.05."""
    units = np.array(given or units_of(column))
    if not any(units):
        return
    filled = _filled([fold(text) for text in column.texts])
    distinct = set(units[filled].tolist())
    if len(distinct) > 1:
        rarest = min((column.rows_where(filled & (units == unit)) for unit in sorted(distinct)), key=len)
        raise InputError(
            f"{table.locate(column, rarest)}: the number's unit differs from the rest of the column. "
            "Write all its numbers in one unit."
        )
    notes.append(f"In {column.name!r}, the unit {distinct.pop()!r} was dropped from the numbers.")


def _filled(texts: list[str]) -> NDArray[np.bool_]:
    return np.array([bool(text) and text not in _ALSO_EMPTY for text in texts])


def _read_column(table: Table, column: Column, notes: list[str], insist: bool) -> _Readings | None:
    if column.declared == "category" or (not insist and not column.declared and _holds_codes(column)):
        return None
    if insist and not column.declared and _holds_months(column):
        raise InputError(
            f"{table.name}, column {column.name!r}: a month such as 12.2020 is not a number, and the schema "
            "needs one. Write the number that the schema means."
        )
    if (shown := _plain_marks(column)) is not None:
        plain = np.fromiter((float(text or "nan") for text in column.texts), float, len(column.texts))
        return _Readings(column, dict.fromkeys(_GRAMMARS, plain), shown)
    texts = [fold(text) for text in column.texts]
    bare = [_UNIT.sub("", text, count=1).strip().translate(_MINUS) for text in texts]
    point, comma = (np.array([_parse(text, mark) for text in bare]) for mark in ".,")
    if column.declared:
        comma = point

    is_word = _filled(texts) & np.isnan(point) & np.isnan(comma)
    if insist and len(words := column.rows_where(is_word)):
        raise NotANumber(table.locate(column, words), column, bare[column.codes[words[0]]])
    is_number = _filled(texts) & ~is_word
    is_bound = np.array([bool(_BOUND.fullmatch(text)) for text in bare])
    if not (
        insist or column.declared or not any(texts) or _is_measured(column, is_number, is_word, is_bound)
    ):
        return None
    if len(words := column.rows_where(is_word)):
        why = (
            "but a limit such as >60" if is_bound[column.codes[words[0]]] else "though most of the column is"
        )
        raise InputError(
            f"{table.locate(column, words)}: not a number, {why}. Write a number or empty the cell, write "
            "every value as a word if they are categories, or drop the column with `ignore`."
            + ' Under a schema, a site reads limits by `limits = "limit"` in its [data].'
            * ("limit" in why)
        )
    only = {",": is_number & np.isnan(point), ".": is_number & np.isnan(comma)}
    shown = frozenset(mark for mark, cells in only.items() if cells.any())
    if len(shown) > 1 and not table.decimal:
        rarer = min((column.rows_where(cells) for cells in only.values()), key=len)
        raise InputError(
            f"{table.locate(column, rarer)}: the column mixes decimal points and decimal commas. "
            f"Use one, or {_SETTLE}"
        )
    values = {".": np.where(only[","], comma, point), ",": np.where(only["."], point, comma)}
    if len(huge := column.rows_where(abs(values["."]) > _LARGEST)):
        raise InputError(f"{table.locate(column, huge)}: the number is too large. Correct or empty the cell.")
    if not insist:
        check_one_unit(table, column, notes)
    if spelled := sorted(_ALSO_EMPTY.intersection(texts)):
        notes.append(f"In {column.name!r}, {' and '.join(map(repr, spelled))} was read as empty, not as 0.")
    return _Readings(column, values, shown)


def _holds_codes(column: Column) -> bool:
    """Months such as 1.2020, and codes such as 042 beside 0042 or V70, only look like numbers."""
    padded = {text for text in map(str.strip, column.texts) if text[:1] == "0" and _PADDED.fullmatch(text)}
    if len({text.lstrip("0") for text in padded}) < len(padded):
        return True
    if _all_match(_ICD9, column) and any(fold(text)[:1].isalpha() for text in column.texts):
        return True
    return _holds_months(column)


def _holds_months(column: Column) -> bool:
    return _all_match(_MONTH, column) and sum(bool(fold(text)) for text in column.texts) > 1


def _all_match(pattern: re.Pattern[str], column: Column) -> bool:
    return all(pattern.fullmatch(text) for text in map(fold, column.texts) if text)


def _plain_marks(column: Column) -> frozenset[str] | None:
    """The decimal marks that a column of clean numbers shows, which needs to be quick; None for any other."""
    if not all(map(_PLAIN.fullmatch, column.texts)):
        return None
    if column.declared or not any("." in text for text in column.texts):
        return frozenset()
    return None if any(map(_DOUBTFUL.fullmatch, column.texts)) else frozenset(".")


def _is_measured(
    column: Column, is_number: NDArray[np.bool_], is_word: NDArray[np.bool_], is_bound: NDArray[np.bool_]
) -> bool:
    """Beside numbers, a laboratory's >60 is a measurement too. Among bands such as 30-60, it is a name."""
    # 0, 1, >2 is a scale of counts.
    if any(
        number and not re.fullmatch(r"\s*\d\s*", text)
        for number, text in zip(is_number, column.texts, strict=True)
    ):
        is_number, is_word = is_number | is_bound, is_word & ~is_bound
    if is_number.sum() >= max(_MANY_NUMBERS, is_word.sum()):
        return True
    return len(column.rows_where(is_number)) >= max(1, len(column.rows_where(is_word)))


def _parse(text: str, mark: str) -> float:
    if not _GRAMMARS[mark].fullmatch(text) or (text[0] == "0" and _MONTH.fullmatch(text)):
        return np.nan
    return float(text.translate(_TO_PYTHON[mark]))


def _settle(
    table: Table, readings: _Readings, elsewhere: set[str], plausible: Plausible | None, notes: list[str]
) -> Numbers:
    """Choose between the two readings of 1,234 or 1.234."""
    column, values = readings.column, readings.values
    doubtful = (values["."] != values[","]) & ~np.isnan(values["."])
    if table.decimal or not doubtful.any():
        return values[table.decimal or "."]
    has_comma = np.array(["," in text for text in column.texts])
    shown = readings.shown or elsewhere
    if table.expects_decimal_point and not has_comma.any() and "," not in shown:
        shown = {"."}
    mark = next(iter(shown)) if len(shown) == 1 else None
    if plausible is None:
        chosen, unsettled = values[mark or "."], doubtful & (mark is None)
    else:
        chosen, evident = _by_schema(table, values, has_comma, plausible)
        agrees = chosen == values[mark] if mark else np.False_
        # The schema outweighs what other columns show only where it bears out the usual reading.
        usual = chosen == values["." if table.expects_decimal_point else ","]
        unsettled = doubtful & ~agrees & ~(evident & (usual | (mark is None)) & (not readings.shown))
    if len(rows := column.rows_where(unsettled)):
        form = "1,234" if has_comma[column.codes[rows[0]]] else "1.234"
        raise InputError(
            f"{table.locate(column, rows)}: a number of the form {form} could be a fraction or thousands, "
            f"and {'other rows must' if mark else 'the other numbers do'} not settle it; {_SETTLE}"
        )
    for grouping, cells in ((",", has_comma), (".", ~has_comma)):
        if (doubtful & cells & (chosen == values[_OTHER_MARK[grouping]])).any():
            notes.append(f"In {column.name!r}, {grouping!r} was read as a thousands mark.")
    return chosen


def _by_schema(
    table: Table, values: dict[str, Numbers], has_comma: NDArray[np.bool_], plausible: Plausible
) -> tuple[Numbers, NDArray[np.bool_]]:
    """The reading that the header's separator suggests, unless the schema expects only the other one.

    Also says where the schema expects the chosen reading and not the other.
    """
    mark = "." if table.expects_decimal_point else ","
    usual, other = values[mark], values[_OTHER_MARK[mark]]
    # Where commas separate the columns, 1.234 is a fraction, however odd.
    swap = plausible(other) & ~plausible(usual) & (has_comma | (table.separator != ","))
    chosen, rejected = np.where(swap, other, usual), np.where(swap, usual, other)
    return chosen, plausible(chosen) & ~plausible(rejected)
