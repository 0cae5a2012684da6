"""Say whose each row is, as a hash that no other row can change."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from capc.data.parsing.hashing import Hashes, hash_texts, rehash
from capc.data.parsing.numbers import lone_number
from capc.data.table import Column, Table
from capc.data.text import fold, fold_code
from capc.errors import InputError

_EXPONENT = re.compile(r"[-+−]?\d(?:[.,](?P<fraction>\d+))?e(?P<plus>\+?)(?P<power>\d{1,3})")
_DECIMALS = re.compile(r"[-+−]?(\d{1,40})[.,](\d+)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,. ']\d{3})+(?:[.,]0{1,2})?")
_PUNCTUATION = re.compile(r"[\W_]+")
_EXACT_FLOATS = 2**53  # a float holds every whole number below this
NO_ID = (
    "With no id, a row's teacher is picked by its content. A changed record can then move between two "
    "teachers, which costs four times the ρ that is charged (about twice the ε). Name a column of ids."
)


def hash_ids(table: Table, column: Column, otherwise: Hashes | None = None) -> Hashes:
    """Doubtful spellings are merged: two people taken for one cost no privacy, one taken for two does.

    A row with no id is refused, unless `otherwise` gives each row a hash to fall back on.
    """
    ids = [_canonical(fold_code(text)) for text in column.texts]
    empty = np.array([not text for text in ids])
    if otherwise is None and len(rows := column.rows_where(empty)):
        raise InputError(
            f"{table.locate(column, rows)}: the person's id is empty. Fill it in, or remove the row."
        )
    refuse_rounded_ids(table, column)
    hashes = hash_texts(ids)[column.codes]
    return hashes if otherwise is None else np.where(empty[column.codes], otherwise, hashes)


def count_merged(column: Column, people: Hashes) -> int:
    return len(pd.unique(column.codes)) - len(pd.unique(people))


def refuse_rounded_ids(table: Table, column: Column) -> None:
    rounded = [
        not text.isdigit() and not text[:1].isalpha() and _is_rounded(fold(text)) for text in column.texts
    ]
    if len(rows := column.rows_where(rounded)):
        raise InputError(
            f"{table.locate(column, rows)}: the id has been rounded, as in 1.2E+15, so it may be another "
            "person's. Export the table again with this column as text."
        )


def _is_rounded(text: str) -> bool:
    if found := _EXPONENT.fullmatch(text):
        # Excel writes 1.23457E+11 for want of room. Java and SAS write 1.234567E7 only when it is exact.
        if found["plus"] and len(found["fraction"] or "") < int(found["power"]):
            return True
        # Without a point or a plus, 1e234 may be a hexadecimal id.
        return bool(found["plus"] or found["fraction"]) and _expanded(text) >= _EXACT_FLOATS
    return bool(
        (found := _DECIMALS.fullmatch(text)) and not int(found[2][:9]) and int(found[1]) > _EXACT_FLOATS
    )


def _expanded(text: str) -> Decimal:
    return abs(Decimal(text.replace(",", ".").replace("−", "-")))


def _canonical(text: str) -> str:
    """One spelling for 943 476 5919 and 9434765919, AB-12 and ab12, or 1.2345678E7 and 12345678.000000."""
    if text.isdigit():
        return text
    if _EXPONENT.fullmatch(text) and _expanded(text) < _EXACT_FLOATS:
        text = f"{_expanded(text):f}"
        text = text.rstrip("0") if "." in text else text
    elif _GROUPED.fullmatch(text.lstrip("-+−")):
        text = re.sub(r"[.,]0{1,2}$", "", text)
    elif _DECIMALS.fullmatch(text):
        text = text.rstrip("0")
    bare = _PUNCTUATION.sub("", text) or text
    return (bare.lstrip("0") or "0") if bare.isdigit() else bare


def hash_rows(features: pd.DataFrame) -> Hashes:
    """Hash each row's values. The order of rows and of columns makes no difference."""
    total = np.zeros(len(features), np.uint64)
    for name, series in features.items():
        filled = series.notna().to_numpy()
        if isinstance(series.dtype, pd.CategoricalDtype):
            words = hash_texts(series.cat.categories)[series.cat.codes.to_numpy()[filled]]
        else:
            words = _bits(series.to_numpy(np.float64)[filled])
        total[filled] += _in_column(words, str(name))
    return total


def hash_cells(table: Table, columns: Sequence[Column]) -> Hashes:
    """As `hash_rows`, where no schema gives the columns' kinds, and other people's rows must not."""
    total = np.zeros(len(table.positions), np.uint64)
    for column in columns:
        texts = [fold_code(text) for text in column.texts]
        numbers = np.array([lone_number(text) for text in texts])
        words = np.where(np.isnan(numbers), hash_texts(texts), _bits(numbers))
        # A sparse file has a column wherever any one row has a value, so zeros must not count.
        filled = np.array(list(map(bool, texts))) & ((numbers != 0) | (table.omitted is None))
        total += np.where(filled, _in_column(words, column.name), np.uint64(0))[column.codes]
    return total


def _bits(numbers: np.ndarray) -> Hashes:
    return (numbers + 0.0).view(np.uint64)  # adding 0.0 unsigns -0.0


def _in_column(words: Hashes, name: str) -> Hashes:
    return rehash(words, f"column {name.casefold()}")
