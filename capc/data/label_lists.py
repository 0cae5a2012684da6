"""Labels as one column of lists: A|B, 3,17 or ['a', 'b']."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from capc.data.classes import looks_binary
from capc.data.files import read_text
from capc.data.table import Column, Table, check_size
from capc.data.text import fold, fold_code, natural, tidy
from capc.errors import InputError
from capc.files import user_path

_NOTHING = {"", "none", "no finding", "no findings"}
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)|\(\)|set\(\)")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_NUMBERS = re.compile(r"[\d.,; ]+")
_DECIMAL = re.compile(r"[-+]?[\d.]+(?:,\d+)?")
_MOST_COLLECTED = 2_000  # more different items than this are words or ids


def read_names(given: str | PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """--label-names: a file with a name on each line, a comma list, or a sequence."""
    if isinstance(given, str) and "," in given and not given.lower().endswith(".txt"):
        given = given.split(",")
    if isinstance(given, str | PathLike):
        given = read_text(user_path(given))[0].rstrip().splitlines()
    names = tuple(tidy(str(name)) for name in given)
    if not names or not all(names) or len({name.casefold() for name in names}) < len(names):
        raise InputError("--label-names: give each label one name of its own, with no empty line between.")
    return names


def holds_lists(table: Table, column: Column, classes: bool | None) -> bool:
    """Tell lists from classes whose names have commas. In doubt, only the user can say."""
    texts = {text for text in map(fold, column.texts) if text}
    if column.lists or (texts and all(map(_BRACKETED.fullmatch, texts)) and column.declared != "category"):
        return True
    if table.label_names:
        return classes is False or any(len(items) != 1 for items in _items(column, table.label_names))
    if classes or not (mark := _separator(texts)) or looks_binary(column):
        return False
    if mark == "|":
        return True
    lists = {tuple(item.strip() for item in text.split(mark)) for text in texts}
    together = Counter(item for items in lists if len(items) > 1 for item in items)
    alone = sum((item,) in lists for item in together)
    if mark == "," and all(map(_DECIMAL.fullmatch, texts)):
        if alone < len(together):
            return False  # decimal commas, which the reader of classes refuses
    elif all(map(_NUMBERS.fullmatch, texts)) or 2 * alone > len(together):
        return True
    elif not alone and max(together.values()) == 1:
        return False
    raise InputError(
        f"{table.locate(column, column.rows_where([mark in text for text in column.texts]))}: a cell with "
        f"{mark!r} could be several labels or one value. For lists, separate them with | or give "
        "--label-names. For classes, remove the mark or use --mechanism gnmax (classes=True)."
    )


def read_lists(
    table: Table, column: Column, notes: list[str], expected: tuple[str, ...] = ()
) -> tuple[tuple[str, ...], NDArray[np.bool_]]:
    """The declared labels, or else all that occur; and which of them each of the column's texts holds.

    The `expected` labels, a schema's, stand in where none are declared. A site may list others too.
    """
    declared = table.label_names or expected
    lists = _items(column, declared)
    _check_empty(table, column, notes)
    if len(rows := column.rows_where(["" in items for items in lists])):
        raise InputError(
            f"{table.locate(column, rows)}: the list has a missing value in it. For labels that can be "
            "unknown, use a column each."
        )
    found = {item for items in lists for item in items}
    # A sparse format always lists label numbers.
    if table.omitted is None and (width := _indicator_width(column, lists, found)) is not None:
        names = table.label_names or tuple(map(str, range(width)))
        if len(names) != width:
            raise InputError(f"--label-names has {len(names):,} names for lists of {width:,} zeros and ones.")
        notes.append(f"Each list in {column.name!r} is read as a 0 or 1 for each of {width:,} labels.")
        return names, np.array([[item == "1" for item in items] for items in lists])

    _check_items(table, column, lists, found, declared)
    names = declared or tuple(sorted(found - _NOTHING, key=natural))
    if not declared and not 0 < len(names) <= _MOST_COLLECTED:
        raise InputError(
            f"{table.name}: the lists in column {column.name!r} hold {len(names):,} different labels. "
            "Choose another column, or declare the labels with --label-names."
        )
    check_size(table.name, len(column.codes), len(names))
    places = {_key(name): place for place, name in enumerate(names)}
    if table.label_names and not any(map(str.isdigit, places)) and any(map(str.isdigit, found)):
        places |= {str(place): place for place in range(len(names))}
        notes.append(f"In {column.name!r}, the number 0 stands for the first label, {names[0]!r}.")
    others = found - places.keys() - _NOTHING
    if len(rows := column.rows_where([not others.isdisjoint(items) for items in lists])):
        problem = f"{table.locate(column, rows)}: a label is not among the {len(names):,} that are declared"
        if table.label_names or found - _NOTHING == others:
            raise InputError(f"{problem}. Correct it, or add it to --label-names. Numbers count from 0.")
        notes.append(f"{problem}, and was left out.")
    held = np.zeros((len(lists), len(names)), bool)
    for row, items in zip(held, lists, strict=True):
        row[[places[item] for item in items if item in places]] = True
    return names, held


def spread(table: Table, column: Column, expected: tuple[str, ...] = ()) -> Table:
    """Put a yes-or-no column for each label in place of the column of lists."""
    notes = list(table.notes)
    names, held = read_lists(table, column, notes, expected)
    labels = [
        Column(name, ["0", "1"], own.astype(np.int8)[column.codes])
        for name, own in zip(names, held.T, strict=True)
    ]
    rest = [other for other in table.columns if other is not column]
    return replace(table, columns=rest + labels, labels=names, label_names=(), notes=tuple(notes))


def _key(text: str) -> str:
    text = fold_code(text)
    return {"true": "1", "false": "0"}.get(text, text)


def _separator(texts: set[str] | list[str]) -> str | None:
    return next((mark for mark in "|;," if any(mark in text for text in texts)), None)


def _items(column: Column, declared: Sequence[str]) -> list[list[str]]:
    texts = [tidy(text) for text in column.texts]
    mark, whole = _separator(texts) or ",", set(map(_key, declared))

    def split(text: str) -> list[str]:
        if _key(text) in whole:
            return [text]
        if _BRACKETED.fullmatch(text):
            text = text.removeprefix("set")[1:-1]
            if quoted := _QUOTED.findall(text):
                return [_unquote(item) for item in quoted] + _QUOTED.sub("", text).split(",")
            # NumPy prints an array with no commas.
            return re.split("[, ]" if _NUMBERS.fullmatch(text) else "[|;,]", text)
        return re.split("[,; ]", text) if _NUMBERS.fullmatch(text) else text.split(mark)

    # NA as an item stays, as an empty one.
    return [[_key(item) for item in split(text) if item.strip()] if fold(text) else [] for text in texts]


def _unquote(item: str) -> str:
    try:
        return ast.literal_eval(item) if "\\" in item else item[1:-1]
    except (SyntaxError, ValueError):
        return item[1:-1]


def _indicator_width(column: Column, lists: list[list[str]], found: set[str]) -> int | None:
    """[0, 1, 0, 1] has a place for each label, and does not name the labels 0 and 1."""
    widths = set(map(len, lists))
    if not found <= {"0", "1"} or max(widths) < 2 or (max(widths) == 2 and len(widths) > 1):
        return None
    if len(widths) > 1:
        raise InputError(f"The lists of zeros and ones in column {column.name!r} differ in length.")
    return widths.pop()


def _check_items(
    table: Table, column: Column, lists: list[list[str]], found: set[str], declared: Sequence[str]
) -> None:
    """One odd cell must not change how the others are read."""
    numbers = [[item for item in items if _NUMBERS.fullmatch(item.removeprefix("-"))] for items in lists]
    if len(rows := column.rows_where([len(set(own)) < len(own) for own in numbers])):
        odd = column.rows_where([not set(own) <= {"0", "1"} for own in numbers])
        raise InputError(
            f"{table.locate(column, odd if len(odd) else rows)}: the lists are neither a 0 or 1 for each "
            "label, nor the numbers of different labels. Write one or the other in every row."
        )
    joined = {
        item
        for item in found - set(map(_key, declared))
        if len(pieces := re.split("[|;,]", item)) > 1 and all(_key(piece) in found for piece in pieces)
    }
    if len(rows := column.rows_where([not joined.isdisjoint(items) for items in lists])):
        raise InputError(
            f"{table.locate(column, rows)}: the labels are separated by another mark than in the other "
            "rows. Use | in all of them."
        )


def _check_empty(table: Table, column: Column, notes: list[str]) -> None:
    """A blank is a list of nothing, unless such a list is written []. NA never is."""
    bracketed = any(_BRACKETED.fullmatch(tidy(text)) for text in column.texts)
    unknown = [not fold(text) and (bracketed or bool(tidy(text))) for text in column.texts]
    if len(rows := column.rows_where(unknown)):
        raise InputError(
            f"{table.locate(column, rows)}: the list is missing, which could mean no label or unknown. "
            f"Write {'[]' if bracketed else 'none'} for no label, or remove the row."
        )
    if len(rows := column.rows_where([not tidy(text) for text in column.texts])):
        notes.append(f"{table.locate(column, rows)}: the empty cell is read as no label.")
