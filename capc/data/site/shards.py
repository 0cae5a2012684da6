"""Write a site's shards as tables, for training its teachers elsewhere."""

import csv
import json
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import numpy as np

from capc.data.options import Options
from capc.data.parsing.hashing import Hashes
from capc.data.parsing.people import NO_ID, hash_cells, hash_ids
from capc.data.parsing.selection import Selection, assign, select_one
from capc.data.records import shard_of
from capc.data.sources import read_table
from capc.data.table import UNNAMED, Column, Table
from capc.data.text import fold, tidy
from capc.errors import InputError

MANIFEST = "manifest.json"
MAX_SHARDS = 100_000
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:e[-+]?\d+)?", re.IGNORECASE)


def export_shards(
    data: Path | list[Path],
    out: Path,
    teachers: int,
    *,
    person: str | None,
    labels: Selection = None,
    ignore: Selection = None,
    options: Options | None = None,
) -> tuple[list[int], tuple[str, ...]]:
    """Fill a new or empty folder, all at once. Gives each shard's rows, and notes on the reading."""
    if not 1 <= teachers <= MAX_SHARDS:
        raise InputError(f"`teachers` must be from 1 to {MAX_SHARDS:,}; got {teachers:,}")
    named = [name for name in (person, *([] if person else _names(labels))) if name]
    table = read_table(data, replace(options or Options(), expected=tuple(map(tidy, named))))
    person = person or table.person
    texts = [np.array([_as_text(text) for text in _texts(table, c)], object) for c in table.columns]
    shard = shard_of(_people(table, person, labels, ignore), teachers)
    counts = np.bincount(shard, minlength=teachers)
    groups = np.split(np.argsort(shard, kind="stable"), counts.cumsum()[:-1])
    names = [f"shard-{i + 1:0{len(str(teachers))}}-of-{teachers}.csv" for i in range(teachers)]
    manifest = {
        "format": "capc-shards",
        "version": 1,
        "teachers": teachers,
        "person": person,
        "shards": [{"shard": f"{i + 1}/{teachers}", "file": name} for i, name in enumerate(names)],
    }
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(
                f"`out`: {out} is not an empty folder; shards of two splits must not mix, so choose another"
            )
        out.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".capc-", dir=out) as draft:
            for name, rows in zip(names, groups, strict=True):
                cells = [own[column.codes[rows]] for own, column in zip(texts, table.columns, strict=True)]
                _write(Path(draft, name), table, zip(*cells, strict=True))
            with _private(Path(draft, MANIFEST)) as file:
                file.write(json.dumps(manifest, indent=2) + "\n")
            for name in [*names, MANIFEST]:
                Path(draft, name).replace(out / name)
    except OSError as error:
        raise InputError(f"`out`: cannot write to {out}: {error.strerror}") from None
    return counts.tolist(), table.notes if person else (*table.notes, NO_ID)


def _names(labels: Selection) -> list[str]:
    return labels.split(",") if isinstance(labels, str) else list(labels or ())


def _texts(table: Table, column: Column) -> list[str]:
    if column.images is None:
        return column.texts
    if not all(isinstance(image, Path) for image in column.images):
        raise InputError(
            f"A shard is a CSV file, which cannot hold the images inside {table.name}. "
            "Save them as files, and name those in a table."
        )
    return [str(image.absolute()) for image in column.images]


def _people(table: Table, person: str | None, labels: Selection, ignore: Selection) -> Hashes:
    if person is None:
        if not (labels or table.labels):
            raise InputError(
                "name the column of ids with `person`. If each row is a different person, give `labels` "
                "instead: the other columns then decide a row's shard"
            )
        # A column with no name is a saved index, which renumbers everyone when one person leaves.
        named = {column.name: column for column in table.columns if not UNNAMED.fullmatch(column.name)}
        outcomes, _, ignored = assign(table, list(named), labels, None, ignore)
        if not (features := [column for name, column in named.items() if name not in {*outcomes, *ignored}]):
            raise InputError(f"{table.name} has no column left as a feature. Narrow `labels` or `ignore`.")
        return hash_cells(table, features)
    columns = {column.name: column for column in table.columns}
    return hash_ids(table, columns[select_one(list(columns), person, "`person`", table.name)])


def _write(path: Path, table: Table, rows: Iterable[Iterable[str]]) -> None:
    with _private(path) as file:
        # Semicolons stay, since they tell readers to expect decimal commas.
        point = table.decimal == "." if table.decimal else table.expects_decimal_point
        writer = csv.writer(file, delimiter="," if point else ";", quoting=csv.QUOTE_ALL)
        writer.writerow(_as_text(column.name) for column in table.columns)
        writer.writerows(rows)


def _private(path: Path) -> TextIO:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    return os.fdopen(descriptor, "w", encoding="utf-8", errors="replace", newline="")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. `capc.load` takes the guard off again."""
    if (
        not cell.lstrip().startswith(("=", "+", "-", "@"))
        or not fold(cell)
        or _NUMBER.fullmatch(cell.strip())
    ):
        return cell
    text = tidy(cell)
    return f"'{text}" if '"' in text else f'="{text}"'
