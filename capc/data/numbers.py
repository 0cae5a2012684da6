"""Decide which columns are numbers, and read them under the file's decimal convention."""

import re
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from capc.data.table import Column, Table
from capc.data.text import fold
from capc.errors import InputError

# Real answers in a column of categories, but gaps in a column of numbers.
_ALSO_EMPTY = {"none", "missing"}
# Known units only, since "1 male" and "2 female" are categories.
_UNIT = re.compile(
    r"[$€£¥%]|(?<=[\d ])(?:[kmμu]?g|lbs?|[cm]?m|[md]?l|mmhg|bpm|°[cf]|years|days|[a-zμ]+/[a-zμ]+[2²]?)$"
)
_PLAIN = re.compile(r"(?:-?\d{1,20}(?:\.\d+)?(?:e-\d+)?)?", re.ASCII)
# So many different numbers are measurements, even if most rows say "not measured".
_MANY_NUMBERS = 10
_MINUS = str.maketrans("−–", "--")
# Far beyond any measurement, and its square is still finite.
_LARGEST = 1e100


def _grammar(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{grouping} ']\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


@dataclass(frozen=True, eq=False)
class _Readings:
    """A column's distinct texts, as read under each decimal mark that fits them all."""

    column: Column
    values: dict[str, NDArray[np.float64]] = field(repr=False)


def read_numbers(
    table: Table, columns: list[Column], notes: list[str], *, insist: bool = False
) -> dict[str, NDArray[np.float64]]:
    """Return the values of the numeric columns, with NaN for an empty cell. With `insist`, all must be."""
    numeric = [readings for column in columns if (readings := _read_column(table, column, notes, insist))]
    written = [readings.values for readings in numeric if not readings.column.declared]
    evident = {mark for values in written if len(values) == 1 for mark in values}
    if "," in evident:
        notes.append("Numbers with a decimal comma were read as such: 1,5 is one and a half.")
    return {
        readings.column.name: _settle(table, readings, evident, notes)[readings.column.codes]
        for readings in numeric
    }


def _read_column(table: Table, column: Column, notes: list[str], insist: bool) -> _Readings | None:
    if column.declared == "category":
        return None
    if marks := _plain_marks(column):
        plain = np.fromiter((float(text or "nan") for text in column.texts), float, len(column.texts))
        return _Readings(column, dict.fromkeys(marks, plain))
    texts = [fold(text) for text in column.texts]
    filled = np.array([bool(text) and text not in _ALSO_EMPTY for text in texts])
    bare = [_UNIT.sub("", text, count=1).strip().translate(_MINUS) for text in texts]
    values = {mark: np.array([_parse(text, mark) for text in bare]) for mark in _GRAMMARS}
    unread = {mark: filled & np.isnan(values[mark]) for mark in _GRAMMARS}

    is_word = unread["."] & unread[","]
    if insist and len(words := column.rows_where(is_word)):
        raise InputError(
            f"{table.locate(column, words)}: not a number, and the schema needs one. Correct or empty the "
            "cell, or list its text under this feature's codes or missing, in the config's [data.columns]."
        )
    if any(texts) and not column.declared and not _is_mostly_numbers(column, filled & ~is_word, is_word):
        return None
    if len(words := column.rows_where(is_word)):
        raise InputError(
            f"{table.locate(column, words)}: not a number, though most of the column is. Correct or empty "
            "the cell, write every value as a word if they are categories, or drop the column with --ignore."
        )
    if all(cells.any() for cells in unread.values()):
        rarer = min((column.rows_where(cells) for cells in unread.values()), key=len)
        raise InputError(
            f"{table.locate(column, rarer)}: the column mixes decimal points and decimal commas. Use one."
        )
    fitting = {mark: values[mark] for mark in _GRAMMARS if not unread[mark].any()}
    if column.declared:
        fitting.pop(",", None)
    if len(huge := column.rows_where(abs(next(iter(fitting.values()))) > _LARGEST)):
        raise InputError(f"{table.locate(column, huge)}: the number is too large. Correct or empty the cell.")

    _check_units(table, column, texts, filled, notes)
    if spelled := sorted(_ALSO_EMPTY.intersection(texts)):
        notes.append(f"In {column.name!r}, {' and '.join(map(repr, spelled))} was read as empty, not as 0.")
    return _Readings(column, fitting)


def _plain_marks(column: Column) -> str:
    """The decimal marks that fit a column of clean numbers, which needs to be quick; none for any other."""
    if not all(map(_PLAIN.fullmatch, column.texts)):
        return ""
    if column.declared or any(text and not _GRAMMARS[","].fullmatch(text) for text in column.texts):
        return "."
    return "" if any("." in text for text in column.texts) else ".,"


def _is_mostly_numbers(column: Column, is_number: NDArray[np.bool_], is_word: NDArray[np.bool_]) -> bool:
    if is_number.sum() >= max(_MANY_NUMBERS, is_word.sum()):
        return True
    return len(column.rows_where(is_number)) >= max(1, len(column.rows_where(is_word)))


def _parse(text: str, mark: str) -> float:
    return float(text.translate(_TO_PYTHON[mark])) if _GRAMMARS[mark].fullmatch(text) else np.nan


def _check_units(
    table: Table, column: Column, texts: list[str], filled: NDArray[np.bool_], notes: list[str]
) -> None:
    """A unit on every number can be dropped. On some only, it may mean another scale: 5% and 0.05."""
    units = np.array([found[0] if (found := _UNIT.search(text)) else "" for text in texts])
    distinct = set(units[filled].tolist())
    if len(distinct) > 1:
        rarest = min((column.rows_where(filled & (units == unit)) for unit in sorted(distinct)), key=len)
        raise InputError(
            f"{table.locate(column, rarest)}: the number's unit differs from the rest of the column. "
            "Write all its numbers in one unit."
        )
    if any(distinct):
        notes.append(f"In {column.name!r}, the unit {distinct.pop()!r} was dropped from the numbers.")


def _settle(table: Table, readings: _Readings, evident: set[str], notes: list[str]) -> NDArray[np.float64]:
    """Choose between the two readings of 1,234 or 1.234, by what the other columns do."""
    column, values = readings.column, readings.values
    if len(values) == 1:
        return next(iter(values.values()))
    differ = (values["."] != values[","]) & ~np.isnan(values["."])
    if not differ.any():
        return values["."]
    has_commas = any("," in text for text in column.texts)
    if table.expects_decimal_point and not has_commas and "," not in evident:
        return values["."]
    if len(evident) != 1:
        raise InputError(
            f"{table.locate(column, column.rows_where(differ))}: a number of the form "
            f"{'1,234' if has_commas else '1.234'} could be a fraction or thousands, and the other numbers "
            "do not settle it. Save it comma-separated, with decimal points and no thousands marks."
        )
    (mark,) = evident
    if has_commas == (mark == "."):
        notes.append(f"In {column.name!r}, {',' if has_commas else '.'!r} was read as a thousands mark.")
    return values[mark]
