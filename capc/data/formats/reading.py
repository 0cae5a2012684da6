"""One file to a Table. Its format is judged by its content."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from capc.data.formats.arff import is_arff, read_arff
from capc.data.formats.delimited import read_delimited
from capc.data.formats.goemotions import is_goemotions, read_goemotions, refuse_if_partly_goemotions
from capc.data.formats.libsvm import is_libsvm, read_libsvm
from capc.data.formats.stats_files import is_stats_file, read_stats_file
from capc.data.formats.typed_files import PARQUET, is_json, read_json, read_parquet
from capc.data.formats.workbook import is_workbook, read_workbook
from capc.data.options import Options
from capc.data.parsing.label_lists import read_names
from capc.data.table import Table
from capc.data.unpacking import decode, read_bytes
from capc.errors import InputError

FOR_ANY_TABLE = ("label_names", "images", "uncertain", "unmentioned")


def read_file(path: Path, options: Options) -> Table:
    """One file of a table, with nothing made of any images that it names."""
    return replace(_read_file(path, options), folder=path.parent)


def _read_file(path: Path, options: Options) -> Table:
    content, names = read_bytes(path), _column_names(options.columns)
    if is_workbook(content):
        return with_label_names(
            read_workbook(content, path.name, options.sheet, names, options.expected), options
        )
    if is_stats_file(content):
        options.refuse("a file of SAS, Stata or SPSS", but=FOR_ANY_TABLE)
        return with_label_names(read_stats_file(content, path.name, options.encoding), options)
    if content.startswith(PARQUET):
        options.refuse("a Parquet file", but=FOR_ANY_TABLE)
        return with_label_names(read_parquet(content, path.name, options.encoding), options)
    text, notes = decode(content, path, options.encoding)
    del content
    if is_arff(text):
        options.refuse("an ARFF file", but=FOR_ANY_TABLE)
        table = read_arff(text, path, options)
    else:
        table = with_label_names(_read_text(text, path, names, options), options)
    return replace(table, notes=(*notes, *table.notes))


def _read_text(text: str, path: Path, names: list[str] | None, options: Options) -> Table:
    if is_json(text):
        options.refuse("a JSON file", but=FOR_ANY_TABLE)
        return read_json(text, path.name)
    if is_libsvm(text):
        options.refuse("a LIBSVM file", but=FOR_ANY_TABLE)
        return read_libsvm(text, path.name)
    options.refuse(f"{path.name}, which is not a workbook", but=(*FOR_ANY_TABLE, "columns"))
    if names:
        refuse_if_partly_goemotions(text, path.name)
    if is_goemotions(text):
        return read_goemotions(text, path, names)
    return read_delimited(text, path.name, names, options)


def with_label_names(table: Table, options: Options) -> Table:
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
