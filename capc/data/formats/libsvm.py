"""Read LIBSVM's sparse text, with one class or a comma list of labels in front of each row."""

import io
import re
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from capc.data.formats.aliases import AliasedColumn
from capc.data.formats.header import SAMPLE_ROWS
from capc.data.table import Column, Table, check_size
from capc.data.unpacking import lines_of
from capc.errors import InputError

LABELS = "labels"
_SIGNS = {"1": "yes", "-1": "no"}
_ROW = re.compile(r"(?:[-+\d.,]+\s+)?(?:qid:\d+\s+)?\d+:[-+\d.eE]+(?:\s+\d+:\S+)*")
_BARE = re.compile(r"[-+\d.,\s]*")
_SIZES = re.compile(r"(\d{1,12}) +(\d{1,12}) +(\d{1,12})")  # rows, features and labels


def is_libsvm(text: str) -> bool:
    lines = (line.partition("#")[0].strip() for line in islice(lines_of(text), SAMPLE_ROWS))
    first = next((line for line in lines if not _BARE.fullmatch(line)), "")
    return bool(_ROW.fullmatch(first))


def read_libsvm(text: str, name: str) -> Table:
    every = enumerate((line.partition("#")[0].strip() for line in lines_of(text)), start=1)
    lines = [(number, line) for number, line in every if line]
    declared: tuple[str, ...] = ()
    if sizes := _SIZES.fullmatch(lines[0][1]):
        del lines[0]
        if int(sizes[1]) != len(lines):
            raise InputError(
                f"{name}: its first line promises {int(sizes[1]):,} rows, and {len(lines):,} follow. "
                "Copy the file again, or correct that line."
            )
        check_size(name, len(lines), int(sizes[3]))
        declared = tuple(map(str, range(int(sizes[3]))))
    x, y = _parse(lines, name)
    # Only the features that occur: an index may be a hash, and far larger than their number.
    indices, places = np.unique(x.indices, return_inverse=True)
    check_size(name, len(lines), len(indices))
    x = type(x)((x.data, places, x.indptr), shape=(len(lines), len(indices))).tocsc()
    columns = [_feature(f"feature_{index}", x, at) for at, index in enumerate(indices.tolist())]

    codes, texts = pd.factorize(np.array([",".join(f"{label:.15g}" for label in row) for row in y], object))
    lists = bool(declared) or any(len(row) != 1 for row in y)
    aliases: list[tuple[str, ...]] = [(text, _SIGNS.get(text, text)) for text in texts]
    labels = AliasedColumn(LABELS, list(texts), codes, lists=lists, aliases=aliases, numbers=list(texts))
    positions = np.array([number for number, _ in lines])
    return Table(
        name, [*columns, with_signs(labels)], positions, labels=(LABELS,), label_names=declared, omitted="0"
    )


def with_signs(column: Column) -> Column:
    """+1 and -1 are yes and no, and beside other numbers classes. Under a schema, the schema says which."""
    if not isinstance(column, AliasedColumn):
        return column
    signed = not column.lists and "-1" in column.numbers and _SIGNS.keys() >= {*column.numbers}
    return replace(column, texts=[_SIGNS[text] if signed else text for text in column.numbers])


def _parse(lines: list[tuple[int, str]], name: str) -> tuple[Any, list[tuple[float, ...]]]:
    from sklearn.datasets import load_svmlight_file

    def attempt(some: list[tuple[int, str]]) -> Any:
        content = "\n".join(line for _, line in some).encode(errors="replace")
        try:
            return load_svmlight_file(io.BytesIO(content), multilabel=True, zero_based=True)
        except (ValueError, OverflowError):
            return None

    if read := attempt(lines):
        return read
    # scikit-learn does not say which line is at fault, and its message quotes the cell.
    while len(lines) > 1:
        half = len(lines) // 2
        lines = lines[half:] if attempt(lines[:half]) else lines[:half]
    raise InputError(
        f"{name}, line {lines[0][0]}: a row must be its labels' numbers, joined by commas with no space, "
        "and then index:value pairs with rising indices."
    )


def _feature(name: str, x: Any, at: int) -> Column:
    span = slice(x.indptr[at], x.indptr[at + 1])
    values = np.zeros(x.shape[0])
    values[x.indices[span]] = x.data[span]
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    return Column(name, list(map(repr, distinct.tolist())), codes.astype(np.int32), "numeric")
