"""The one way from a user's source to a Table. A file's format is judged by its content."""

import re
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from capc.data import image_sets
from capc.data.formats.arff import is_arff, read_arff
from capc.data.formats.delimited import read_delimited
from capc.data.formats.files import decode, read_bytes
from capc.data.formats.goemotions import is_goemotions, read_goemotions, refuse_if_partly_goemotions
from capc.data.formats.joining import files_in, join
from capc.data.formats.libsvm import is_libsvm, read_libsvm
from capc.data.formats.stats_files import is_stats_file, read_stats_file
from capc.data.formats.typed_files import PARQUET, is_json, read_json, read_parquet
from capc.data.formats.workbook import is_workbook, read_workbook
from capc.data.options import Options
from capc.data.parsing.label_lists import read_names, spread
from capc.data.table import Table, from_frame
from capc.errors import InputError
from capc.files import user_path

_REDCAP = re.compile(r"(?:redcap_)?repeat[ _](?:instrument|instance)", re.IGNORECASE)
_FOR_ANY_TABLE = ("label_names", "images", "uncertain", "unmentioned")


def read_table(source: Any, options: Options | None = None) -> Table:
    """`source` is a file, a folder, a list of files, a DataFrame or a torch Dataset."""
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


def _read(source: Any, options: Options) -> Table:
    if isinstance(source, pd.DataFrame):
        options.refuse("a DataFrame", but=_FOR_ANY_TABLE)
        return image_sets.refine(
            _with_label_names(from_frame(source, encoding=options.encoding), options), options
        )
    if isinstance(source, list | tuple) and source and all(isinstance(s, str | PathLike) for s in source):
        paths = [user_path(each) for each in source]
        if len(paths) == 1:
            return _read(paths[0], options)
        return _read_all(paths, f"{paths[0].name} and {len(paths) - 1:,} more", options)
    if isinstance(source, str | PathLike):
        source = user_path(source)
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
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A file is named twice, so its rows would count twice. Name it once.")
    return join([_read(path, options) for path in paths], paths, name)


def read_file(path: Path, options: Options) -> Table:
    """One file of a table, with nothing made of any images that it names."""
    return replace(_read_file(path, options), folder=path.parent)


def _read_file(path: Path, options: Options) -> Table:
    content, names = read_bytes(path), _column_names(options.columns)
    if is_workbook(content):
        return _with_label_names(
            read_workbook(content, path.name, options.sheet, names, options.expected), options
        )
    if is_stats_file(content):
        options.refuse("a file of SAS, Stata or SPSS", but=_FOR_ANY_TABLE)
        return _with_label_names(read_stats_file(content, path.name, options.encoding), options)
    if content.startswith(PARQUET):
        options.refuse("a Parquet file", but=_FOR_ANY_TABLE)
        return _with_label_names(read_parquet(content, path.name, options.encoding), options)
    text, notes = decode(content, path, options.encoding)
    del content
    if is_arff(text):
        options.refuse("an ARFF file", but=_FOR_ANY_TABLE)
        table = read_arff(text, path, options)
    else:
        table = _with_label_names(_read_text(text, path, names, options), options)
    return replace(table, notes=(*notes, *table.notes))


def _read_text(text: str, path: Path, names: list[str] | None, options: Options) -> Table:
    if is_json(text):
        options.refuse("a JSON file", but=_FOR_ANY_TABLE)
        return read_json(text, path.name)
    if is_libsvm(text):
        options.refuse("a LIBSVM file", but=_FOR_ANY_TABLE)
        return read_libsvm(text, path.name)
    options.refuse(f"{path.name}, which is not a workbook", but=(*_FOR_ANY_TABLE, "columns"))
    if names:
        refuse_if_partly_goemotions(text, path.name)
    if is_goemotions(text):
        return read_goemotions(text, path, names)
    return read_delimited(text, path.name, names, options)


def _with_label_names(table: Table, options: Options) -> Table:
    return (
        table if options.label_names is None else replace(table, label_names=read_names(options.label_names))
    )


def _column_names(given: str | Sequence[str] | None) -> list[str] | None:
    if given is None:
        return None
    names = given.split(",") if isinstance(given, str) else list(map(str, given))
    if sum(bool(name.strip()) for name in names) < 2:
        raise InputError("`columns` must name every column, in order, such as age,sex,dx_a.")
    return names
