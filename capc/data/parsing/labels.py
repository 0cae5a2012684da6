"""Read a label column or a class column, and declare classes from rows that no answerer holds.

Nothing is guessed: a label's cell is a yes, a no, unknown or an error.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from capc.data.parsing.codes import MAX_CATEGORIES, has_too_many_categories, spellings
from capc.data.table import Column, Table
from capc.data.text import fold, fold_code, natural
from capc.errors import InputError

_YES = re.compile(r"1(?:[.,]0+)?|yes|y|true|t|checked")
_NO = re.compile(r"0(?:[.,]0+)?|no|n|false|f|unchecked")
TWO_CLASSES = ("no", "yes")
MAX_NUMBERED_CLASSES = 30  # more whole numbers than this are an age or a count
_STRAY_ROWS, _STRAY_SHARE = 4, 0.02
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:e[-+]?\d+)?")
_WHOLE = re.compile(r"[-+]?\d+(?:[.,]0+)?")


def is_yes(folded: str) -> bool:
    return bool(_YES.fullmatch(folded))


def is_no(folded: str) -> bool:
    return bool(_NO.fullmatch(folded))


def read_label(table: Table, column: Column) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Each row's answer, and whether it has one."""
    texts = [fold(text) for text in column.texts]
    yes = np.array([is_yes(text) for text in texts])
    no = np.array([is_no(text) for text in texts])
    empty = np.array([not text for text in texts])
    if len(rows := column.rows_where(~(yes | no | empty))):
        raise InputError(
            f"{table.locate(column, rows)}: the label is not binary. "
            "Write it as 0/1, yes/no or true/false, leave the column out of `labels`, "
            "or remove the row if it is a total. If it holds classes, name it alone, with `mechanism=gnmax`."
        )
    return yes[column.codes], (~empty | table.blank_is_no)[column.codes]


def looks_binary(column: Column) -> bool:
    """Whether this is yes and no, but for so few cells that they are more likely slips than a class."""
    texts = [fold_code(text) or text for text in spellings(column)]
    binary = len(column.rows_where([is_yes(text) or is_no(text) for text in texts]))
    others = len(column.rows_where([bool(text) for text in texts])) - binary
    return others <= min(binary, max(_STRAY_ROWS, _STRAY_SHARE * binary))


def read_classes(table: Table, column: Column) -> tuple[tuple[str, ...], NDArray[np.bool_]]:
    """Every class in the table, and each row's as one-hot. A row whose class is empty has none."""
    texts = spellings(column)
    names = sorted(set(texts) - {""}, key=natural)
    if _is_measured(names, column) or _is_id_like(len(names), len(column.rows_where(list(map(bool, texts))))):
        rows = column.rows_where([bool(t) and not is_yes(t) and not is_no(t) for t in texts])
        raise InputError(
            f"{table.locate(column, rows if len(rows) else np.arange(1))}: the label is not binary, and its "
            f"{len(names):,} values look like measurements or ids, not classes. Group them into at most "
            f"{MAX_NUMBERED_CLASSES} numbered or {MAX_CATEGORIES} named classes, or choose another column."
        )
    return tuple(names), (np.array(texts, object)[:, None] == np.array(names, object))[column.codes]


def _is_measured(names: list[str], column: Column) -> bool:
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    if column.declared == "category" or 2 * len(numbers) <= len(names):
        return False
    return len(numbers) > MAX_NUMBERED_CLASSES or not all(map(_WHOLE.fullmatch, numbers))


def _is_id_like(distinct: int, rows: int) -> bool:
    return has_too_many_categories(distinct, rows) or distinct > max(2, 0.8 * rows)


def declare_classes(
    names: Sequence[str], y: NDArray[np.bool_], public: NDArray[np.intp]
) -> tuple[tuple[str, ...], NDArray[np.bool_]]:
    """The classes of the `public` rows, and y over them alone. A row of any other class is all False."""
    seen = np.flatnonzero(y[public].any(axis=0))
    no, yes = (np.array([spelled(name) for name in names]) for spelled in (is_no, is_yes))
    if no[seen].any() and yes[seen].any() and (no | yes)[seen].all():
        return TWO_CLASSES, np.column_stack([y[:, no].any(axis=1), y[:, yes].any(axis=1)])
    if len(seen) < 2:
        raise InputError(
            f"The {len(public):,} rows that the classes are taken from hold one class only. "
            "Check the column with `capc inspect`, or raise `querier_records` or `pool`."
        )
    return tuple(names[index] for index in seen.tolist()), y[:, seen]
