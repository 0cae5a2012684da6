"""Read files whose cells have types: Parquet, and JSON records."""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from capc.data.files import lines_of
from capc.data.table import Table, check_size, from_frame
from capc.data.unpacking import check_growth
from capc.errors import InputError
from capc.extras import require

PARQUET = b"PAR1"
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\]|\\.)*"\s*:')
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SAVED_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(content: bytes, name: str) -> Table:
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
    except InputError:
        raise
    except (arrow.ArrowException, OSError, ValueError):
        raise InputError(f"{name} is a damaged or incomplete Parquet file. Copy it again.") from None
    table = from_frame(frame.loc[:, [not _SAVED_INDEX.fullmatch(title) for title in frame.columns]], name)
    return replace(table, positions=table.positions + 1, position_word="row")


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
    keys = {key for record in records.values() for key in record}
    check_size(name, len(records), len(keys))
    check_growth(len(records) * len(keys), len(text), name, "Give every record the same keys.")
    try:
        table = from_frame(pd.DataFrame(list(records.values()), dtype=object), name)
    except RecursionError:
        raise InputError(f"{name} nests too deeply. Give each key a number, a text or a list.") from None
    return replace(table, positions=np.array(list(records)), position_word=word)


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
