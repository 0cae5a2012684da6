"""Read Weka's ARFF, dense or sparse. SciPy's reader has neither sparse rows nor strings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from defusedxml import DefusedXmlException, ElementTree

from capc.data.formats.header import Row, gather
from capc.data.formats.joining import without_part
from capc.data.options import Options
from capc.data.parsing.label_lists import read_names
from capc.data.table import Column, Kind, Table, check_columns, check_size
from capc.data.text import tidy
from capc.data.unpacking import lines_of, read_bytes
from capc.errors import InputError
from capc.files import user_path

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_START = re.compile(r"(?:\s*+%[^\r\n]*+)*+\s*@(?:relation|attribute)\s", re.IGNORECASE)
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_CODE = re.compile(rf"(?:{_QUOTED}|[^%])*+")  # all before a comment
_CELL = re.compile(rf"""\s*((?:\d+\s+)?(?:{_QUOTED})|(?!['"\s])[^,]*)\s*(,|$)""")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_ROWS_PER_BATCH = 5_000

_Line = tuple[int, str]
_MEKA = re.compile(r"(?:^|[\s:])-[Cc]\s+(-?\d{1,9})\b")


@dataclass(frozen=True)
class _Attribute:
    name: str
    kind: Kind | None
    omitted: str  # what a sparse row means by leaving it out
    values: frozenset[str] | None = None  # of a nominal one


def is_arff(text: str) -> bool:
    return bool(_START.match(text))


def read_arff(text: str, path: Path, options: Options) -> Table:
    lines = _lines(text)
    relation, attributes = _read_header(lines, path.name)
    check_columns(path.name, len(attributes))
    names = [attribute.name for attribute in attributes]
    labels, notes = find_labels(path, relation, names, options.label_names)
    body = list(lines)
    if any(line.startswith("{") for _, line in body):
        columns = _read_sparse(body, attributes, path.name)
    else:
        columns, _ = gather((_dense(line, len(names), path.name) for line in body), names)
    table = Table(path.name, columns, np.array([number for number, _ in body]), notes=notes, labels=labels)
    return replace(table, columns=[_typed(table, *pair) for pair in zip(columns, attributes, strict=True)])


def _lines(text: str) -> Iterator[_Line]:
    for number, line in enumerate(lines_of(text), start=1):
        if "%" in line and (code := _CODE.match(line)):
            line = code[0]
        if line := line.strip():
            yield number, line


def _read_header(lines: Iterator[_Line], name: str) -> tuple[str, list[_Attribute]]:
    relation, attributes = "", []
    for number, line in lines:
        if line.lower().startswith("@relation"):
            relation = _unquote(line[len("@relation") :])
        elif found := _ATTRIBUTE.fullmatch(line):
            attributes.append(_attribute(tidy(_unquote(found[1])), found[2], f"{name}, line {number}"))
        elif line.lower() == "@data" and attributes:
            return relation, attributes
        else:
            raise InputError(f"{name}, line {number}: expected @attribute NAME TYPE or, after those, @data.")
    raise InputError(f"{name} has no @data line. Copy the whole file again.")


def _attribute(name: str, written: str, where: str) -> _Attribute:
    if written.startswith("{") and written.endswith("}"):
        values = [_unquote(cell) for cell in _cells(written[1:-1], where)]
        return _Attribute(
            name, "numeric" if {*values} <= {"0", "1"} else "category", values[0], frozenset(values)
        )
    kind = re.split(r"[\s\[(]", written.lower())[0]
    if kind in ("numeric", "real", "integer"):
        return _Attribute(name, "numeric", "0")
    if kind in ("string", "date"):
        return _Attribute(name, None, "")
    raise InputError(
        f"{where}: the type of {name!r} must be numeric, string, date or a list of values in braces. "
        "Relational attributes are not read."
    )


def _cells(line: str, where: str) -> list[str]:
    """Still quoted."""
    if "'" not in line and '"' not in line:
        return line.split("," if "," in line or "\t" not in line else "\t")
    cells, at = [], 0
    while found := _CELL.match(line, at):
        cells.append(found[1])
        if not found[2]:
            return cells
        at = found.end()
    raise InputError(f"{where}: a quoted value does not end where it should. Close the quote.")


def _unquote(cell: str) -> str:
    cell = cell.strip()
    if len(cell) < 2 or cell[0] not in "'\"" or cell[-1] != cell[0]:
        return cell
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), cell[1:-1])


def _dense(line: _Line, width: int, name: str) -> Row:
    number, text = line
    cells = _cells(text, f"{name}, line {number}")
    if len(cells) != width:
        raise InputError(
            f"{name}, line {number}: there are {width:,} attributes, but this row has {len(cells):,} values. "
            "Write ? for a missing one, quote any that holds a comma, and remove any weight."
        )
    return number, cells


def _pairs(line: _Line, width: int, name: str) -> list[str]:
    """A row's cells as "index value". A sparse file may hold dense rows too."""
    number, text = line
    if not text.startswith("{"):
        return [f"{index} {cell}" for index, cell in enumerate(_dense(line, width, name)[1])]
    if not text.endswith("}"):
        raise InputError(f"{name}, line {number}: the row's brace does not close. Is the file cut short?")
    return _cells(inner, f"{name}, line {number}") if (inner := text[1:-1].strip()) else []


def _read_sparse(body: list[_Line], attributes: list[_Attribute], name: str) -> list[Column]:
    width = len(attributes)
    check_size(name, len(body), width)
    codes = np.zeros((width, len(body)), np.int32)
    known = [{attribute.omitted: 0} for attribute in attributes]
    lines, start = iter(body), 0
    while batch := [_pairs(line, width, name) for line in islice(lines, _ROWS_PER_BATCH)]:
        rows = start + np.repeat(np.arange(len(batch)), [len(pairs) for pairs in batch])
        which, distinct = pd.factorize(np.array([pair for pairs in batch for pair in pairs], dtype=object))
        column, code = np.full((2, len(distinct)), -1)
        for at, pair in enumerate(distinct):
            index, *value = pair.split(None, 1) or [""]
            if value and index.isdecimal() and len(index) < 10 and int(index) < width and value[0][-1] != "}":
                seen = known[int(index)]
                column[at], code[at] = int(index), seen.setdefault(value[0], len(seen))
        places = column[which]
        if (wrong := (places < 0) | pd.Index(rows * width + places).duplicated()).any():
            raise InputError(
                f"{name}, line {body[rows[wrong.argmax()]][0]}: a sparse row must hold pairs of an index "
                f"(0 to {width - 1:,}, each once) and a value, and no weight."
            )
        codes[places, rows] = code[which]
        start += len(batch)
    return [
        Column(attribute.name, list(seen), own)
        if not own.all()
        else Column(attribute.name, list(seen)[1:], own - 1)
        for attribute, seen, own in zip(attributes, known, codes, strict=True)
    ]


def _typed(table: Table, column: Column, attribute: _Attribute) -> Column:
    texts = ["" if text.strip() == "?" else _unquote(text) for text in column.texts]
    if attribute.values and len(
        rows := column.rows_where([t not in attribute.values and t != "" for t in texts])
    ):
        raise InputError(
            f"{table.locate(column, rows)}: the value is not one that its @attribute line lists. "
            "Correct it, or write ? if it is missing."
        )
    levels = tuple(sorted(filter(None, attribute.values or ()))) if attribute.kind == "category" else ()
    return replace(column, texts=texts, declared=attribute.kind, levels=levels)


def find_labels(
    path: Path, relation: str, names: list[str], given: str | PathLike[str] | Sequence[str] | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels in the attributes' order, and a note on who said so."""
    if given is None:
        stem = re.sub(r"(?i)(\.arff)?(\.gz)?$", "", path.name)
        beside = (path.with_name(f"{name}.xml") for name in (stem, without_part(stem)))
        given = next((file for file in beside if file.is_file()), None)
    if given is None:
        return _by_count(path, relation, names)
    if isinstance(given, str | PathLike) and Path(given).suffix.lower() == ".xml":
        origin, wanted = Path(given).name, _read_xml(user_path(given))
    else:
        origin, wanted = "`label_names`", set(read_names(given))
    if absent := sorted(wanted - set(names)):
        raise InputError(
            f"{origin} names the label {absent[0]!r}, and {path.name} has no such attribute. "
            "Give the file's own XML with `label_names`."
        )
    return tuple(name for name in names if name in wanted), (f"The labels are those of {origin}.",)


def _by_count(path: Path, relation: str, names: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not (found := _MEKA.search(relation)):
        return (), ()
    count = int(found[1])
    if not 0 < abs(count) < len(names):
        raise InputError(
            f"{path.name}: -C {count} in @relation does not fit {len(names):,} attributes. "
            "Correct it, or give `label_names`."
        )
    end, labels = ("first", names[:count]) if count > 0 else ("last", names[count:])
    note = f"The {end} {abs(count):,} attributes are labels, by -C in @relation. No XML was found."
    return tuple(labels), (note,)


def _read_xml(path: Path) -> set[str]:
    try:
        root = ElementTree.fromstring(read_bytes(path))
    except (ElementTree.ParseError, DefusedXmlException, ValueError, LookupError):
        raise InputError(f"{path.name} is damaged XML, or declares entities. Copy it again.") from None
    # Labels nest where they form a hierarchy, and every level is an attribute.
    labels = {tidy(node.get("name", "")) for node in root.iter() if node.tag.rpartition("}")[2] == "label"}
    if not labels:
        raise InputError(f'{path.name} has no <label name="...">. Give Mulan\'s XML with `label_names`.')
    return labels
