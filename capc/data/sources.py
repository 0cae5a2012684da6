"""The one way from a user's source to a Table."""

import glob
import re
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from capc.data import image_sets
from capc.data.formats.joining import files_in, join
from capc.data.formats.reading import (
    FOR_ANY_TABLE,
    read_file,
    with_label_names,
)
from capc.data.options import Options
from capc.data.parsing.label_lists import spread
from capc.data.table import Table, from_frame
from capc.errors import InputError
from capc.files import user_path

_REDCAP = re.compile(r"(?:redcap_)?repeat[ _](?:instrument|instance)", re.IGNORECASE)


def read_table(source: Any, options: Options | None = None) -> Table:
    """`source` is a file, a folder, a pattern, a list of files, a DataFrame or a torch Dataset."""
    if isinstance(source, Table):
        return source
    options = options or Options()
    table = _read(source, options)
    if options.unmentioned not in (None, "no", "unknown"):
        raise InputError(f"`unmentioned` must be no or unknown; got {options.unmentioned!r}.")
    blank_is_no = options.unmentioned == "no" and not table.blank_is_unknown
    table = replace(table, decimal=options.decimal, lists=options.lists, blank_is_no=blank_is_no)
    if repeat := tuple(column.name for column in table.columns if _REDCAP.fullmatch(column.name)):
        note = (
            "REDCap's repeating rows are read as they stand, with their other forms empty. "
            "For a model to see two forms together, join them into one row."
        )
        table = replace(table, ignore=(*table.ignore, *repeat), notes=(*table.notes, note))
    # With their names declared, listed labels are columns like any others, and `labels` can pick some.
    lists = [column for column in table.columns if column.lists and (column.name,) == table.labels]
    return spread(table, lists[0]) if lists and table.label_names else table


def matching(pattern: Path, folder: Path = Path()) -> list[Path]:
    """The file of that name in `folder`, or else those that the name's wildcards match."""
    if (folder / pattern).exists():
        return [folder / pattern]
    # Path.glob takes no absolute pattern, and would find a spreadsheet's hidden files.
    found = [folder / name for name in glob.glob(str(pattern), root_dir=folder)]  # noqa: PTH207
    return sorted(path for path in found if path.is_file() and not path.name.startswith("~$"))


def paths_in(source: Any) -> list[Path]:
    """What a path, a pattern or a list of them names. Nothing for any other source."""
    named = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(each, str | PathLike) for each in named):
        return []
    paths = [path for each in map(user_path, named) for path in matching(each) or [each]]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A file is named twice, so its rows would count twice. Name it once.")
    return paths


def name_of(paths: list[Path]) -> str:
    return f"{paths[0].name} and {len(paths) - 1:,} more"


def _read(source: Any, options: Options) -> Table:
    if isinstance(source, pd.DataFrame):
        options.refuse("a DataFrame", but=FOR_ANY_TABLE)
        return image_sets.refine(
            with_label_names(from_frame(source, encoding=options.encoding), options), options
        )
    if len(paths := paths_in(source)) > 1:
        return _read_all(paths, name_of(paths), options)
    source = paths[0] if paths else source
    if (table := image_sets.read(source, options)) is not None:
        return table
    if not isinstance(source, Path):
        raise InputError(
            "The data must be a path, a list of paths, a pandas DataFrame or a torch Dataset, "
            f"not {type(source).__name__}."
        )
    if source.is_dir():
        return _read_all(files_in(source), source.resolve().name, options)
    return image_sets.refine(read_file(source, options), options)


def _read_all(paths: list[Path], name: str, options: Options) -> Table:
    return join([_read(path, options) for path in paths], paths, name)
