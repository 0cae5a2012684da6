"""Read a party's texts, and deal them into shards."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from capc.data.formats.delimited import records
from capc.data.formats.typed_files import PARQUET, is_json
from capc.data.formats.workbook import is_workbook
from capc.data.options import Options
from capc.data.parsing.hashing import Hashes, hash_texts, rehash
from capc.data.parsing.people import hash_ids
from capc.data.records import shard_of
from capc.data.sources import paths_in, read_table
from capc.data.table import Column, Table
from capc.data.text import fold, tidy
from capc.data.unpacking import decode, lines_of, read_bytes
from capc.errors import InputError

_MAX_TITLE_LINES = 6


@dataclass(frozen=True, eq=False, repr=False)
class Texts:
    texts: Sequence[str]
    person: Hashes

    def shards(self, count: int) -> list[list[str]]:
        """A text's shard depends on its person alone, and its place there on its content."""
        shards: list[list[str]] = [[] for _ in range(count)]
        shard = shard_of(self.person, count)
        for row in np.argsort(rehash(hash_texts(self.texts), "prompt")):
            shards[shard[row]].append(self.texts[row])
        return shards


def read_texts(
    source: Any, column: str | None = None, person: str | None = None, options: Options | None = None
) -> Texts:
    """From a table's column, a list, or a text file's lines. With no `person`, a text stands for one."""
    options = replace(options or Options(), expected=tuple(tidy(name) for name in (column, person) if name))
    if isinstance(source, list | tuple) and column is None and all(isinstance(each, str) for each in source):
        raw, ids, name = list(source), None, "the list"
    elif (
        isinstance(source, str | PathLike)
        and len(paths := paths_in(source)) == 1
        and (lines := _lines(paths[0], column, options)) is not None
    ):
        raw, ids, name = lines, None, paths[0].name
    else:
        table = read_table(source, options)
        texts, name = _column(table, column, "`column`"), table.name
        raw = [texts.texts[code] for code in texts.codes]
        ids = None if person is None else hash_ids(table, _column(table, person, "`person`"))
    if person is not None and ids is None:
        raise InputError(f"`person` needs a table, and {name} holds only texts; leave it out")
    # JSON can hold half an emoji, which no tokenizer takes.
    raw = [text.encode(errors="replace").decode() for text in raw]
    folded = list(map(fold, raw))
    if not (rows := [row for row, text in enumerate(folded) if text]):
        raise InputError(f"{name} holds no text there; check the file, and `column`")
    return Texts([tidy(raw[row]) for row in rows], (hash_texts(folded) if ids is None else ids)[rows])


def _lines(path: Path, column: str | None, options: Options) -> list[str] | None:
    """None for a table of several columns. A table of one is its lines, less the heading."""
    if path.is_dir() or is_workbook(content := read_bytes(path)) or content.startswith(PARQUET):
        return None
    text = decode(content, path, options.encoding)[0]
    lines = [line for line in lines_of(text) if line.strip()]
    if is_json(text):
        return None
    suffixes = set(map(str.lower, path.suffixes))
    # Read as plain lines, these would put every column into the prompts.
    if lines and (suffixes & {".json", ".jsonl", ".ndjson"} or all(map(is_json, lines[1:] or [""]))):
        raise InputError(f"{path.name} does not begin with JSON; remove what stands before the first record")
    if column is None:
        if suffixes & {".csv", ".tsv"}:
            raise InputError(f"give `column`: the heading of the texts in {path.name}")
        return lines
    # The first line that names the column decides, so no record can.
    for at, line in enumerate(lines[:_MAX_TITLE_LINES]):
        headings = [fold(each.strip().strip('"')) for each in (line, *re.split("[,;|\t]", line))]
        if fold(column) in headings:
            if headings[0] != fold(column):
                return None
            rows = records(lines_of(text), path.name, "\0", range(1, 2), options.spans_lines)
            return [row[0] for _, row in list(rows)[at + 1 :] if row[0].strip() != "```"]
    if not re.search("[,;|\t]", "".join(lines[:_MAX_TITLE_LINES])):
        raise InputError(f"{path.name} has no heading {column!r}; check `column`")
    return None


def _column(table: Table, name: str | None, setting: str) -> Column:
    found = [each for each in table.columns if name is None or fold(each.name) == fold(name)]
    if len(found) != 1:
        names = ", ".join(repr(each.name) for each in table.columns[:20])
        raise InputError(f"{setting} must name one column of {table.name}: {names}")
    return found[0]
