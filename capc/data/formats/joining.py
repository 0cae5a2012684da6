"""Join the files of one data set, such as its train, validation and test parts."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from capc.data.formats.aliases import AliasedColumn
from capc.data.formats.libsvm import with_signs
from capc.data.table import Column, Table
from capc.errors import InputError

_PARTS = ("train", "val", "test")
_PART = re.compile(
    r"[-_. ]?(?<![a-z])(?:(train(?:ing)?)|(dev|val|valid|validation)|(test(?:ing)?))(?![a-z])", re.IGNORECASE
)
_TABLE = re.compile(
    r"(?i)[^.~].*\.(?:[ct]sv|txt|arff|xlsx|parquet|jsonl?|ndjson|(?:lib)?svm|xpt|sas7bdat|dta|z?sav)(?:\.gz)?"
)
_SHARD = re.compile(r"-\d+-of-\d+")


def part_of(name: str) -> str | None:
    found = list(_PART.finditer(name))
    return _PARTS[(found[0].lastindex or 0) - 1] if len(found) == 1 else None


def without_part(name: str) -> str:
    return _PART.sub("", name).strip("-_ ")


def series_in(folder: Path, but: Collection[Path] = ()) -> list[Path]:
    """The folder's tables, if their names differ only in numbers, as 2024-Q1.csv and 2024-Q2.csv do."""
    tables = [path for path in sorted(folder.glob("*")) if _TABLE.fullmatch(path.name) and path.is_file()]
    tables = [path for path in tables if path.resolve() not in but]
    stems = {re.sub(r"\d+", "0", path.name.casefold()) for path in tables}
    return tables if len(stems) == 1 and "0" in stems.pop() and not part_of(tables[0].name) else []


def files_in(folder: Path) -> list[Path]:
    """The one set of files whose names differ only in their part."""
    sets = defaultdict(list)
    try:
        for path in sorted(folder.iterdir()):
            if _TABLE.fullmatch(path.name) and part_of(path.name) and path.is_file():
                sets[_SHARD.sub("", without_part(path.name))].append(path)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    if not sets:
        if series := series_in(folder):
            return series
        raise InputError(
            f"{folder} is a folder with no images, and no tables named train, dev, val or test, or by "
            "number. Name a file, or several by a pattern in quotes, such as '2024-*.csv'."
        )
    if len(sets) > 1:
        examples = ", ".join(files[0].name for files in list(sets.values())[:4])
        raise InputError(f"{folder} holds more than one data set or format ({examples}). Name the files.")
    return sorted(*sets.values(), key=lambda path: _PARTS.index(part_of(path.name) or ""))


def join(tables: list[Table], paths: list[Path], name: str) -> Table:
    first = tables[0]
    by_name = [{column.name: column for column in table.columns if column.name} for table in tables]
    names = list(dict.fromkeys(name for columns in by_name for name in columns))
    for table, columns in zip(tables, by_name, strict=True):
        for absent in (name for name in names if name not in columns):
            if table.omitted is None:
                raise InputError(
                    f"{table.name} has no column {absent!r}, which another of the files has. "
                    "Give them the same columns, or name only the files that have."
                )
            columns[absent] = Column(absent, [table.omitted], np.zeros(len(table.positions), int), "numeric")
        if {*table.labels} != {*first.labels} or table.label_names != first.label_names:
            raise InputError(f"{first.name} and {table.name} declare different labels. Make them agree.")

    notes = [f"{', '.join(path.name for path in paths)} were joined in this order."]
    if len({table.folder for table in tables}) > 1:
        notes.append(f"The files lie in several folders. Any path in a cell starts from {first.folder}.")
    # Positions count on, so that each names one row.
    before = np.cumsum([0, *(table.positions.max() + 1 for table in tables[:-1])]).tolist()
    parts = [_parts(table, path) for table, path in zip(tables, paths, strict=True)]
    stacked = [_stack([columns[name] for columns in by_name]) for name in names]
    return replace(
        first,
        name=name,
        columns=stacked if first.omitted is None else list(map(with_signs, stacked)),
        positions=np.concatenate([t.positions + start for t, start in zip(tables, before, strict=True)]),
        files=tuple((path.name, start) for path, start in zip(paths, before, strict=True)),
        expects_decimal_point=all(table.expects_decimal_point for table in tables),
        notes=tuple(dict.fromkeys([*notes, *(note for table in tables for note in table.notes)])),
        blank_is_unknown=any(table.blank_is_unknown for table in tables),
        part=np.concatenate(parts) if all(len(part) for part in parts) else None,
    )


def _parts(table: Table, path: Path) -> np.ndarray:
    if table.part is not None:
        return table.part
    return np.full(len(table.positions), part) if (part := part_of(path.name)) else np.empty(0, str)


def _stack(columns: list[Column]) -> Column:
    first = columns[0]
    if first.images is not None:
        # Texts only name the images, and two files may use one name for two.
        starts = np.cumsum([0, *(len(column.texts) for column in columns)])
        return replace(
            first,
            texts=[text for column in columns for text in column.texts],
            codes=np.concatenate(
                [c.codes % len(c.texts) + start for c, start in zip(columns, starts, strict=False)]
            ),
            images=[image for column in columns for image in column.images or ()],
        )
    seen: dict[tuple[str, tuple[str, ...], str], int] = {}
    codes = [
        np.array([seen.setdefault(cell, len(seen)) for cell in _spellings(column)], np.int32)[column.codes]
        for column in columns
    ]
    texts, aliases, numbers = map(list, zip(*seen, strict=True))
    declared = first.declared if all(column.declared == first.declared for column in columns) else None
    lists = any(column.lists for column in columns)
    levels = tuple(dict.fromkeys(level for column in columns for level in column.levels))
    joined = Column(first.name, texts, np.concatenate(codes), declared, lists=lists, levels=levels)
    if aliased := [column for column in columns if isinstance(column, AliasedColumn)]:
        return replace(aliased[0], **vars(joined), aliases=aliases, numbers=numbers)
    return joined


def _spellings(column: Column) -> Iterable[tuple[str, tuple[str, ...], str]]:
    if isinstance(column, AliasedColumn):
        return zip(column.texts, column.aliases, column.numbers, strict=True)
    return ((text, (text,), text) for text in column.texts)
