"""Say whose each row is, as a hash that no other row can change."""

import re

import numpy as np
import pandas as pd

from capc.data.hashing import Hashes, hash_texts, rehash
from capc.data.table import Column, Table
from capc.data.text import fold_code
from capc.errors import InputError

_ROUNDED = re.compile(r"\d(?:[.,]\d+)?e\+\d+")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,. ']\d{3})+(?:[.,]0{1,2})?")


def hash_ids(table: Table, column: Column) -> Hashes:
    """Doubtful spellings are merged: two people taken for one cost no privacy, one taken for two does."""
    ids = [_ungroup(fold_code(text)) for text in column.texts]
    if len(rows := column.rows_where([not text for text in ids])):
        raise InputError(
            f"{table.locate(column, rows)}: the person's id is empty. Fill it in, or remove the row."
        )
    if len(rows := column.rows_where([bool(_ROUNDED.fullmatch(text)) for text in ids])):
        raise InputError(
            f"{table.locate(column, rows)}: the id has been rounded to the form 1.2E+15. "
            "Export the table again with this column as text."
        )
    return hash_texts(ids)[column.codes]


def _ungroup(text: str) -> str:
    if text.isdigit() or not _GROUPED.fullmatch(text):
        return text
    return re.sub(r"[.,]0{1,2}$|\D", "", text)


def hash_rows(features: pd.DataFrame) -> Hashes:
    """Hash each row's values. The order of rows and of columns makes no difference."""
    total = np.zeros(len(features), np.uint64)
    for name, series in features.items():
        filled = series.notna().to_numpy()
        if isinstance(series.dtype, pd.CategoricalDtype):
            words = hash_texts(series.cat.categories)[series.cat.codes.to_numpy()[filled]]
        else:
            words = (series.to_numpy(np.float64)[filled] + 0.0).view(np.uint64)  # adding 0.0 unsigns -0.0
        total[filled] += rehash(words, f"column {str(name).casefold()}")
    return total
