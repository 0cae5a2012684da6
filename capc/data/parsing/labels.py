"""Read a label column. Nothing is guessed: a cell is a yes, a no, unknown or an error."""

import re

import numpy as np
from numpy.typing import NDArray

from capc.data.parsing.text import fold
from capc.data.table import Column, Table
from capc.errors import InputError

_YES = re.compile(r"1(?:[.,]0+)?|yes|y|true|t|checked")
_NO = re.compile(r"0(?:[.,]0+)?|no|n|false|f|unchecked")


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
