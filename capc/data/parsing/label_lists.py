"""Labels as one column of lists: A|B, 3,17 or ['a', 'b']."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from capc.data.options import INDICATORS
from capc.data.parsing.codes import Vocabulary, spell
from capc.data.parsing.labels import looks_binary
from capc.data.table import Column, Table, check_size
from capc.data.text import fold, fold_code, natural, tidy
from capc.data.unpacking import read_text
from capc.errors import InputError
from capc.files import user_path

_NOTHING = {"", "none", "no finding", "no findings"}
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)|\(\)|set\(\)")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_NUMBERS = re.compile(r"[\d.,; ]+")
_DECIMAL = re.compile(r"[-+]?[\d.]+(?:,\d+)?")
_MAX_COLLECTED = 2_000  # more different items than this are words or ids


@dataclass(frozen=True, eq=False, repr=False)
class Lists:
    """Which labels each of a column's texts holds."""

    names: tuple[str, ...]
    held: NDArray[np.bool_]  # (texts, labels)
    known: NDArray[np.bool_]  # (texts,): False where the whole list is missing


def read_names(given: str | PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """`label_names`: a file with a name on each line, a comma list, or a sequence."""
    if isinstance(given, str) and "," in given and not given.lower().endswith(".txt"):
        given = given.split(",")
    if isinstance(given, str | PathLike):
        given = read_text(user_path(given))[0].rstrip().splitlines()
    names = tuple(tidy(str(name)) for name in given)
    if not names or not all(names) or len({spell(name) or name for name in names}) < len(names):
        raise InputError("`label_names`: give each label one name of its own, with no empty line between.")
    return names


def holds_lists(table: Table, column: Column, classes: bool | None) -> bool:
    """Tell lists from classes whose names have commas. In doubt, only the user can say."""
    texts = {text for text in map(fold, column.texts) if text}
    if column.lists or (table.lists and not classes):
        return True
    if texts and all(map(_BRACKETED.fullmatch, texts)) and column.declared != "category":
        return True
    if table.label_names:
        cells = _items(column, Vocabulary(table.label_names), _separator(texts) or ",")
        return classes is False or any(len(items) > 1 for items in cells)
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
        "`label_names`. For classes, remove the mark or use `mechanism=gnmax` (classes=True)."
    )


def read_lists(
    table: Table, column: Column, notes: list[str], expected: tuple[str, ...] = (), *, alone: bool = False
) -> Lists:
    """The declared labels, or else all that occur.

    The `expected` labels, a schema's, stand in where none are declared. A site may list others too.
    With `alone`, the file is refused unless each cell means what it would mean with no other beside it.
    """
    declared = table.label_names or expected
    vocabulary = Vocabulary(declared)
    marks = None if table.lists == INDICATORS else table.lists
    lists = _items(column, vocabulary, marks or _separator(column.texts) or ",")
    known = _known(table, column, lists, notes, alone)
    keys = [[_key(item, vocabulary) for item in items] for items in lists]
    if len(rows := column.rows_where(["" in items for items in keys])):
        raise InputError(
            f"{table.locate(column, rows)}: the list has a missing value in it. For labels that can be "
            "unknown, use a column each."
        )
    width = _indicator_width(table, column, [own for own, given in zip(keys, known, strict=True) if given])
    if alone and not table.lists and table.omitted is None:
        _check_indicators(table, column, keys, len(declared), width is not None)
    if width is not None:
        # A site's lists follow the schema's order only if the site says that they are indicators.
        names = (declared if table.lists else table.label_names) or tuple(map(str, range(width)))
        if len(names) != width:
            raise InputError(f"{len(names):,} labels are declared for lists of {width:,} zeros and ones.")
        notes.append(f"Each list in {column.name!r} is read as a 0 or 1 for each of {width:,} labels.")
        return Lists(names, np.array([[key == "1" for key in own] or [False] * width for own in keys]), known)

    found = {key for own in keys for key in own}
    _check_items(table, column, keys, found, vocabulary)
    names = declared or tuple(sorted(found - _NOTHING, key=natural))
    if not declared and not 0 < len(names) <= _MAX_COLLECTED:
        raise InputError(
            f"{table.name}: the lists in column {column.name!r} hold {len(names):,} different labels. "
            "Choose another column, or declare the labels with `label_names`."
        )
    check_size(table.name, len(column.codes), len(names))
    places = _places(table, column, keys, found, names, notes)
    held = _held(keys, places, len(names))
    if alone and not marks:
        own = [[_key(item, vocabulary) for item in items] for items in _items(column, vocabulary, None)]
        places |= {key: at for items in own for key in items if (at := vocabulary.find(key)) is not None}
        if len(rows := column.rows_where((_held(own, places, len(names)) != held).any(axis=1))):
            raise _other_mark(table, column, rows)
    return Lists(names, held, known)


def spread(table: Table, column: Column, expected: tuple[str, ...] = ()) -> Table:
    """Put a yes-or-no column for each label in place of the column of lists."""
    notes = list(table.notes)
    read = read_lists(table, column, notes, expected, alone=True)
    labels = [
        Column(name, ["0", "1", ""], np.where(read.known, own, 2).astype(np.int8)[column.codes])
        for name, own in zip(read.names, read.held.T, strict=True)
    ]
    columns = [other for other in table.columns if other is not column] + labels
    return replace(
        table, columns=columns, labels=read.names, label_names=(), notes=tuple(notes), blank_is_no=False
    )


def _places(
    table: Table,
    column: Column,
    keys: list[list[str]],
    found: set[str],
    names: tuple[str, ...],
    notes: list[str],
) -> dict[str, int]:
    """Which of the labels each item is."""

    def rows_with(items: set[str]) -> NDArray[np.intp]:
        return column.rows_where([not items.isdisjoint(own) for own in keys])

    vocabulary, items = Vocabulary(names), sorted(found)
    places = {item: at for item in items if (at := vocabulary.find(item)) is not None}
    if table.label_names and not any(fold_code(name).isdigit() for name in names):
        numbers = {str(at): at for at in range(len(names))}
        if numbered := {item: numbers[fold_code(item)] for item in items if fold_code(item) in numbers}:
            notes.append(f"In {column.name!r}, the number 0 stands for the first label, {names[0]!r}.")
        places |= numbered
    merged = {item for item, merges in zip(items, vocabulary.merges(items), strict=True) if merges}
    if len(rows := rows_with(merged | set(filter(vocabulary.is_ambiguous, items)))):
        raise InputError(
            f"{table.locate(column, rows)}: codes that differ only in their zeros or their case, such as 042 "
            "and 0042, cannot be told apart by the declared labels. Spell both exactly; a site gives its own "
            'spelling of a label as `column = "042"` under [data.columns.LABEL].'
        )
    others = found - places.keys() - _NOTHING
    if len(rows := rows_with(others)):
        problem = f"{table.locate(column, rows)}: a label is not among the {len(names):,} that are declared"
        if table.label_names or found - _NOTHING == others:
            raise InputError(
                f"{problem}. Correct it, or add it to `label_names`. Numbers count from 0. To find a label "
                'by its codes, a site sets `any_of = ["E11*"]` under [data.columns.LABEL].'
            )
        notes.append(f"{problem}, and was left out.")
    return places


def _held(keys: list[list[str]], places: dict[str, int], labels: int) -> NDArray[np.bool_]:
    held = np.zeros((len(keys), labels), bool)
    for row, items in zip(held, keys, strict=True):
        row[[places[item] for item in items if item in places]] = True
    return held


def _key(item: str, declared: Vocabulary) -> str:
    """NA as an item gives an empty one."""
    if declared.holds(item):
        return tidy(item)
    key = spell(item)
    return {"true": "1", "false": "0"}.get(key, key) if declared.find(key) is None else key


def _separator(texts: set[str] | list[str]) -> str | None:
    return next((mark for mark in "|;," if any(mark in text for text in texts)), None)


def _items(column: Column, declared: Vocabulary, marks: str | None) -> list[list[str]]:
    """With no `marks`, each cell goes by its own."""

    def split(text: str) -> list[str]:
        if declared.find(text) is not None and not (_NUMBERS.fullmatch(text) and "," in text):
            return [text]
        if not fold(text):
            return []
        if _BRACKETED.fullmatch(text):
            text = text.removeprefix("set")[1:-1]
            if quoted := _QUOTED.findall(text):
                return [_unquote(item) for item in quoted] + _QUOTED.sub("", text).split(",")
            # NumPy prints an array with no commas.
            return re.split("[, ]" if _NUMBERS.fullmatch(text) else "[|;,]", text)
        if _NUMBERS.fullmatch(text):
            return re.split("[,; ]", text)
        return re.split(f"[{re.escape(marks or _separator([text]) or ',')}]", text)

    return [[item for item in split(tidy(text)) if item.strip()] for text in column.texts]


def _unquote(item: str) -> str:
    try:
        return ast.literal_eval(item) if "\\" in item else item[1:-1]
    except (SyntaxError, ValueError):
        return item[1:-1]


def _indicator_width(table: Table, column: Column, lists: list[list[str]]) -> int | None:
    """[0, 1, 0, 1] has a place for each label, and does not name the labels 0 and 1."""
    widths, binary = set(map(len, lists)), all({*items} <= {"0", "1"} for items in lists)
    if table.lists != INDICATORS:
        # A sparse format always lists label numbers.
        if table.lists or table.omitted is not None or not binary:
            return None
        if max(widths, default=0) < 2 or (max(widths) == 2 and len(widths) > 1):
            return None
    if len(widths) != 1 or not binary:
        raise InputError(
            f"The lists of zeros and ones in column {column.name!r} differ in length, or hold something else."
        )
    return widths.pop()


def _check_indicators(table: Table, column: Column, lists: list[list[str]], labels: int, are: bool) -> None:
    """On its own, [0, 1] is a no and a yes if there are two labels, and 0,1 names the labels 0 and 1."""
    differ = [
        sorted(items) == ["0", "1"] and are != (labels == 2 and bool(_BRACKETED.fullmatch(tidy(text))))
        for text, items in zip(column.texts, lists, strict=True)
    ]
    if len(rows := column.rows_where(differ)):
        raise InputError(
            f"{table.locate(column, rows)}: this could be a no and a yes, or the labels 0 and 1. Say which: "
            f'`lists = "{INDICATORS}"` or `lists = ","` under [data] in the config, or `lists`.'
        )


def _check_items(
    table: Table, column: Column, lists: list[list[str]], found: set[str], declared: Vocabulary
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
        for item in found
        if not table.lists and len(pieces := re.split("[|;,]", item)) > 1 and declared.find(item) is None
        if all(_key(piece, declared) in found for piece in pieces)
    }
    if len(rows := column.rows_where([not joined.isdisjoint(items) for items in lists])):
        raise _other_mark(table, column, rows)


def _other_mark(table: Table, column: Column, rows: NDArray[np.intp]) -> InputError:
    marks = "".join(mark for mark in "|;" if any(mark in text for text in column.texts))
    return InputError(
        f"{table.locate(column, rows)}: the labels are separated by another mark than in other rows. Use | "
        f'in all of them, or give the marks that separate labels: `lists = "{marks}"` under [data] in the '
        "config, or `lists`. Add a comma if it separates too; leave out a mark that is part of a name."
    )


def _known(
    table: Table, column: Column, lists: list[list[str]], notes: list[str], alone: bool
) -> NDArray[np.bool_]:
    """NA is an unknown list. A blank is a list of nothing, unless such a list is written []."""
    blank = np.array([not tidy(text) for text in column.texts])
    missing = np.array(
        [not fold(text) and not items for text, items in zip(column.texts, lists, strict=True)]
    )
    rows = column.rows_where(blank)
    if table.blank_is_no or not len(rows):
        return ~missing | table.blank_is_no
    if not any(_BRACKETED.fullmatch(tidy(text)) for text in column.texts):
        notes.append(f"{table.locate(column, rows)}: the empty cell is read as no label.")
        return ~missing | blank
    if alone:
        raise InputError(
            f"{table.locate(column, rows)}: the list is missing, which could mean no label or unknown. "
            "Write [] for no label and NA for unknown, or give `unmentioned=no`."
        )
    return ~missing
