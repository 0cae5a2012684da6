"""GoEmotions' layout: a text, its labels' numbers and the comment's id, with no header and no quoting."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from capc.data.formats.delimited import split_at_tabs
from capc.data.formats.header import SAMPLE_ROWS, from_rows
from capc.data.parsing.label_lists import read_names
from capc.data.table import Table
from capc.errors import InputError

_COLUMNS = ("text", "labels", "id")
_NAME_FILES = ("labels.txt", "emotions.txt")
_LABELS_AND_ID = re.compile(r"\d+(?:,\d+)*\t[a-z][a-z0-9]{6}")


def is_goemotions(text: str) -> bool:
    # Lazy, so any other file is turned down at its first line.
    rows = islice(split_at_tabs(text), SAMPLE_ROWS)
    return bool(text.strip()) and all(_fits(cells) for _, cells in rows)


def refuse_if_partly_goemotions(text: str, name: str) -> None:
    """For a file with no header, where one odd row would decide whether everybody's quotes are text."""
    if '"' in text and len({_fits(cells) for _, cells in split_at_tabs(text)}) > 1:
        line = next(line for line, cells in split_at_tabs(text) if not _fits(cells))
        raise InputError(
            f"{name}, line {line}: other rows are in GoEmotions' layout, and this one is not. "
            "Correct it, or put a row of column names first and leave out `columns`."
        )


def _fits(cells: list[str]) -> bool:
    return bool(_LABELS_AND_ID.fullmatch("\t".join(cells[1:]).strip()))


def read_goemotions(text: str, path: Path, names: Sequence[str] | None) -> Table:
    notes = ["This is GoEmotions' layout, with no header: a text, its labels' numbers, and an id."]
    table = from_rows(split_at_tabs(text), path.name, names or _COLUMNS, notes)
    words, labels, ids = table.columns[:3]
    beside = [file for name in _NAME_FILES if (file := path.with_name(name)).is_file()]
    return replace(
        table,
        columns=[words, replace(labels, lists=True), ids],
        labels=(labels.name,),
        ignore=(ids.name,),
        label_names=read_names(beside[0]) if beside else (),
    )
