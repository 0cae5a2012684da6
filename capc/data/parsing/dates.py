"""Read dates. A cell is read by the declared order, or because it has one reading: never by other cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from capc.data.table import Column, Table
from capc.data.text import fold
from capc.errors import InputError

_EPOCH = date(1970, 1, 1).toordinal()
_DAY_ZERO = {"excel": date(1899, 12, 30).toordinal() - _EPOCH, "sas": date(1960, 1, 1).toordinal() - _EPOCH}
# Beyond these, a date stands for "none" or "not yet", as 0001-01-01 and 9999-12-31 do.
_YEARS = range(1850, 2200)
_DAYS = range(date(_YEARS.start, 1, 1).toordinal() - _EPOCH, date(_YEARS.stop, 1, 1).toordinal() - _EPOCH)
# Not calendar.month_name, which follows the host's locale.
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:letters]: at + 1 for at, name in enumerate(_NAMES.split()) for letters in (3, 4, None)}
_TIME = re.compile(
    r"(?:t|:|,? )(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,]\d+)?)? ?"
    r"(?:(?P<half>[ap])\.?m\.?)? ?(?:(?P<utc>z|utc|gmt)|(?P<hours>[-+]\d\d):?(?P<minutes>\d\d)?)?$"
)
_HL7 = re.compile(r"(\d{8})t?(\d\d)(\d\d)(\d\d)?(z|[-+]\d{4})?")
_SERIAL = re.compile(r"(-?\d{1,5})(?:[.,](\d+))?")
_IDLE = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? |(?<=\d)(?:st|nd|rd|th)\b|(?<=^\d{4})\.0$")
_SHAPE = re.compile(r"(?:[a-z]{3,9}|\d{1,4})(?:[-/., 年月]{0,2}(?:[a-z]{3,9}|\d{1,4})){0,2}[.日]?", re.ASCII)
_DIGITS = re.compile(r"(\d{7,8})(?:\.0)?", re.ASCII)


@dataclass(frozen=True, eq=False, repr=False)
class Dates:
    """NaN where a cell does not say."""

    day: NDArray[np.float64]  # since 1970, as written
    time: NDArray[np.float64]  # of day, in days
    zone: NDArray[np.float64]  # ahead of UTC, in days

    def __getitem__(self, rows: NDArray[np.integer]) -> Self:
        return type(self)(self.day[rows], self.time[rows], self.zone[rows])

    @property
    def moment(self) -> NDArray[np.float64]:
        """For putting them in order."""
        return self.day + np.nan_to_num(self.time) - np.nan_to_num(self.zone)

    def is_after(self, other: Self) -> NDArray[np.bool_]:
        """By the time where both have one, and otherwise by the day."""
        hours = self.time - other.time - np.nan_to_num(self.zone - other.zone)
        return self.day - other.day + np.nan_to_num(hours) > 1e-9


class _Unreadable(Exception):
    """Says why, and which line of the config settles it."""


def read_dates(
    table: Table,
    column: Column,
    order: str | None = None,
    first_year: int | None = None,
    *,
    missing: Sequence[bool] | None = None,
    rough: bool = False,
) -> Dates:
    """With `rough`, a year or a month alone stands for its middle, as in de-identified dates of birth."""
    day_of = cache(partial(_day, order=order, first_year=first_year, rough=rough))
    read, problems = np.full((len(column.texts), 3), np.nan), {}
    for at, text in enumerate(map(fold, column.texts)):
        if text and not (missing and missing[at]):
            try:
                written, time, zone = _split(text, order)
                read[at] = day_of(written), time or np.nan, zone
            except _Unreadable as problem:
                problems[at] = str(problem)
    if problems:
        rows = column.rows_where([at in problems for at in range(len(read))])
        raise InputError(f"{table.locate(column, rows)}: {problems[column.codes[rows[0]]]}")
    return Dates(*read[column.codes].T)


def is_date(text: str) -> bool:
    """Whether it has a date's shape, in any order."""
    return bool(re.match(r"\d{1,4}([-/. ]?)(?:(?<!\d)\d{1,2}(?!\d)|[a-z]{3,9})\1\d{2,4}(?!\d)", fold(text)))


def completed_months(since: NDArray[np.float64], until: NDArray[np.float64]) -> NDArray[np.float64]:
    """By the calendar, so that a person turns a year older on their birthday."""
    days = np.nan_to_num(np.array([since, until])).astype(np.int64).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    into = days - months
    whole = (months[1] - months[0]).astype(np.float64) - (into[1] < into[0])
    return np.where(np.isnan(until - since), np.nan, whole)


def _split(text: str, order: str | None) -> tuple[str, float, float]:
    """The date's text, the time and the zone. Midnight is how databases write a date with no time."""
    if order in _DAY_ZERO and (serial := _SERIAL.fullmatch(text)):
        return serial[1], float(f"0.{serial[2] or 0}"), np.nan
    if hl7 := _HL7.fullmatch(text):
        text = f"{hl7[1]} {hl7[2]}:{hl7[3]}:{hl7[4] or '00'}{hl7[5] or ''}"
    if not (found := _TIME.search(text)):
        return text, np.nan, np.nan
    hour = int(found["hour"]) % 12 + 12 * (found["half"] == "p") if found["half"] else int(found["hour"])
    time = (hour + int(found["minute"]) / 60 + int(found["second"] or 0) / 3600) / 24
    zone = 0.0 if found["utc"] else np.nan
    if hours := found["hours"]:
        zone = (int(hours) + int(hours[0] + (found["minutes"] or "0")) / 60) / 24
    return text[: found.start()], time, zone


def _day(text: str, *, order: str | None, first_year: int | None, rough: bool) -> int:
    if order in _DAY_ZERO and _SERIAL.fullmatch(text):
        # Excel shows 0 for a formula on an empty cell.
        if (day := _DAY_ZERO[order] + int(text)) in _DAYS and (order != "excel" or int(text) > 0):
            return day
    elif re.fullmatch(r"\d{5}(?:[.,]\d+)?", text):
        raise _Unreadable(
            'a number, and not a date. If it counts days, set `dates = "excel"` (from 1900) or '
            '`dates = "sas"` (from 1960, as Stata does too) under [data]'
        )
    else:
        readings = _readings(_IDLE.sub("", text), order, rough)
        days = {found for each in readings if (found := _checked(*each, first_year)) is not None}
        if len(days) == 1:
            return days.pop()
        if days:
            raise _Unreadable(
                'the day and the month could be either way round. Set `dates = "dmy"` or `dates = "mdy"` '
                "under [data]"
            )
    raise _Unreadable(
        f"not a date{f' in the order {order}' * (order in ('dmy', 'mdy', 'ymd'))}. Write it as 2024-03-31, "
        "or, if it stands for none, list its text in `missing = [...]` under [data]"
    )


def _readings(text: str, order: str | None, rough: bool) -> list[tuple[str, str, str]]:
    """Each (year, month, day) that the text could be."""
    if packed := _DIGITS.fullmatch(text):
        # No month is 18 to 21, so a year in front cannot be taken for a day and a month.
        digits = packed[1].zfill(8)
        if int(digits[:4]) in _YEARS and int(digits[4:6]) <= 12:
            return [(digits[:4], digits[4:6], digits[6:])]
        text = f"{digits[:2]}-{digits[2:4]}-{digits[4:]}"
    if not _SHAPE.fullmatch(text):
        return []
    match re.findall(r"[a-z]+|\d+", text):
        case [year] if rough and len(year) == 4:
            return [(year, "7", "2")]
        case [year, month] if rough:
            year, month = sorted((year, month), key=lambda each: (each.isalpha(), -len(each)))
            return [(year, month, "15")] if len(year) == 4 else []
        case [a, b, c] if a.isalpha():
            return [(c, a, b)]
        case [a, b, c] if len(a) == 4 or order == "ymd":
            return [(a, b, c)]
        case [a, b, c] if b.isalpha() or order == "dmy":
            return [(c, b, a)]
        case [a, b, c] if order == "mdy":
            return [(c, a, b)]
        case [a, b, c] if len(c) == 2:
            raise _Unreadable(
                'the year has two digits, so give the order under [data]: `dates = "dmy"`, "mdy" or "ymd". '
                "Give the century there too: with `first_year = 1930`, 30 is 1930 and 29 is 2029"
            )
        case [a, b, c]:
            return [(c, b, a), (c, a, b)]
    return []


def _checked(year: str, month: str, day: str, first_year: int | None) -> int | None:
    if not (year.isdigit() and len(year) in (2, 4) and day.isdigit()):
        return None
    if len(year) == 2:
        if first_year is None:
            raise _Unreadable(
                "the year has two digits. Export four, or give the century under [data]: with "
                "`first_year = 1930`, 30 is 1930 and 29 is 2029"
            )
        year = str(first_year + (int(year) - first_year) % 100)
    try:
        found = date(int(year), int(_MONTHS.get(month, month)), int(day))
    except (ValueError, OverflowError):
        return None
    return found.toordinal() - _EPOCH if found.year in _YEARS else None
