"""Read files whose cells have types: Parquet, and JSON records."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from capc.data.formats.aliases import with_stored_numbers
from capc.data.formats.xray_headers import is_xrays
from capc.data.parsing.selection import loose
from capc.data.table import Column, Table, check_size, from_frame
from capc.data.text import tidy
from capc.data.unpacking import check_growth, lines_of
from capc.errors import InputError
from capc.extras import require

PARQUET = b"PAR1"
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\]|\\.)*"\s*:')
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SAVED_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(content: bytes, name: str, encoding: str | None = None) -> Table:
    arrow = require("pyarrow", extra="tables", purpose="Reading Parquet")
    parquet = require("pyarrow.parquet", extra="tables", purpose="Reading Parquet")
    try:
        file = parquet.ParquetFile(arrow.BufferReader(content))
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        cells = max(file.metadata.num_rows, sum(group.num_rows for group in groups)) * len(file.schema)
        size = max(cells, sum(group.total_byte_size for group in groups))
        check_growth(size, len(content), name, "If you trust it, save it as CSV.")
        read = file.read()
        read.validate(full=True)
        # A named index stays a column, and long ids are not rounded where one is missing.
        frame = read.to_pandas(ignore_metadata=True, integer_object_nulls=True)
        categorical = _categorical(read.schema.metadata)
        for at, field in enumerate(read.schema):
            if arrow.types.is_nested(field.type):  # one null would turn every list's integers into floats
                frame.isetitem(at, pd.Series(map(_with_nan, read.column(at).to_pylist()), dtype=object))
    except InputError:
        raise
    except (arrow.ArrowException, OSError, ValueError, OverflowError):
        raise InputError(f"{name} is a damaged or incomplete Parquet file. Copy it again.") from None
    kept = [not _SAVED_INDEX.fullmatch(title) for title in frame.columns]
    table = from_frame(frame.loc[:, kept], name, encoding)
    columns = [replace(c, declared="category") if c.name in categorical else c for c in table.columns]
    return replace(table, columns=columns, positions=table.positions + 1, position_word="row")


def _with_nan(cell: Any) -> Any:
    """In a list of labels, None would be read as the word for no label."""
    return [np.nan if item is None else item for item in cell] if isinstance(cell, list) else cell


def _categorical(metadata: dict[bytes, bytes] | None) -> set[str]:
    """Parquet gives back categories of texts only. pandas notes the others in the file's header."""
    try:
        columns = json.loads((metadata or {})[b"pandas"])["columns"]
        return {tidy(each["field_name"]) for each in columns if each["pandas_type"] == "categorical"}
    except (LookupError, TypeError, ValueError, AttributeError):
        return set()


def is_json(text: str) -> bool:
    return bool(_JSON.match(text))


def read_json(text: str, name: str) -> Table:
    """An object on each line, or one array of objects. A key that a record lacks is an empty cell."""
    if text.lstrip().startswith("["):
        word, records = "record", dict(enumerate(_parse(text, name, 0), start=1))
    else:
        lines = enumerate(lines_of(text), start=1)
        word, records = "line", {at: _parse(line.strip(), name, at - 1) for at, line in lines if line.strip()}
    for at, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f'{name}, {word} {at}: a record must be an object, such as {{"age": 34}}.')
    keys = Counter(key for record in records.values() for key in record)
    check_size(name, len(records), len(keys))
    check_growth(len(records) * len(keys), len(text), name, "Give every record the same keys.")
    try:
        columns = [_column(key, [record.get(key) for record in records.values()]) for key in keys]
    except RecursionError:
        raise InputError(f"{name} nests too deeply. Give each key a number, a text or a list.") from None
    table = Table(name, columns, np.array(list(records)), position_word=word)
    _check_keys(table, {tidy(key) for key, count in keys.items() if count < len(records)})
    return table


def _column(key: str, cells: list[Any]) -> Column:
    """Each cell is written alone, since pandas takes 1, 1.0 and true for whichever comes first."""
    texts = [str(cell) if isinstance(cell, int | float) else cell for cell in cells]
    (column,) = from_frame(pd.DataFrame({key: pd.Series(texts, dtype=object)})).columns
    stored = np.array([cell is None or type(cell) in (int, float) for cell in cells])
    return with_stored_numbers(replace(column, declared=None), stored)


def _check_keys(table: Table, optional: set[str]) -> None:
    """JSON has no header, so a key that one record brings must not change how the others are read."""
    spellings = defaultdict(list)
    for column in table.columns:
        spellings[loose(column.name)].append(column.name)
    for names in spellings.values():
        if len(names) > 1 and not optional.isdisjoint(names):
            raise InputError(
                f"{table.name}: some records have the key {names[0]!r}, and some {names[1]!r}. "
                "Spell it one way, or give every record both."
            )
    shared = [column for column in table.columns if column.name not in optional]
    if is_xrays(table) and not is_xrays(replace(table, columns=shared)):
        raise InputError(
            f"{table.name}: only some records have the keys of a set of chest X-rays. "
            "Give every record the same keys, with null for an empty cell."
        )


def _parse(text: str, name: str, lines_before: int) -> Any:
    try:
        found = json.loads(text)
        if _SURROGATE.search(text):  # JSON can hold half an emoji, which nothing else takes
            return json.loads(json.dumps(found, ensure_ascii=False).encode(errors="replace"))
        return found
    except (ValueError, RecursionError) as error:
        line = lines_before + getattr(error, "lineno", 1)
        raise InputError(
            f"{name}, line {line}: this is not valid JSON. Write one whole object on each line."
        ) from None
