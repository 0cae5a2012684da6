"""Cells that have several names, such as a code and its value label. A schema and a config may use any."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from capc.data.codes import Vocabulary
from capc.data.labels import is_no, is_yes
from capc.data.site_map import SiteMap
from capc.data.table import LIKE_THOUSANDS, Column, Table
from capc.data.text import fold
from capc.errors import InputError
from capc.schema import CategoryFeature, NumericFeature, Schema


@dataclass(frozen=True, eq=False)
class AliasedColumn(Column):
    """Its `texts` are what is read without a schema."""

    # For each text, its names, best first. They follow from the cell and the file's header alone.
    aliases: list[tuple[str, ...]] = field(default_factory=list, repr=False)
    # For each text, what it is as a measurement, or "" for none.
    numbers: list[str] = field(default_factory=list, repr=False)
    # If set, a cell whose text is not the name that the schema knows is refused with this advice.
    conflict: str | None = None

    def take(self, rows: NDArray[np.intp]) -> Column:
        used = np.unique(self.codes[rows])
        aliases, numbers = [self.aliases[code] for code in used], [self.numbers[code] for code in used]
        taken = super().take(rows)
        return replace(self, texts=taken.texts, codes=taken.codes, aliases=aliases, numbers=numbers)


def with_stored_numbers(column: Column, stored: NDArray[np.bool_]) -> Column:
    """A column of a format whose cells have types. `stored` says which rows hold a number, or nothing.

    A stored 1.234 is a fraction, also where somebody else's cell is a text and has a decimal comma.
    """
    if stored.all():
        return replace(column, declared="numeric")
    doubtful = np.array([bool(LIKE_THOUSANDS.fullmatch(text)) for text in column.texts])
    if not (marked := stored & doubtful[column.codes]).any():
        return column
    kinds, codes = np.unique(2 * (column.codes % len(column.texts)) + marked, return_inverse=True)
    texts = [column.texts[kind // 2] for kind in kinds]
    numbers = [f"{text}0" if kind % 2 else text for text, kind in zip(texts, kinds, strict=True)]
    aliases: list[tuple[str, ...]] = [(text,) for text in texts]
    return AliasedColumn(column.name, texts, codes, lists=column.lists, aliases=aliases, numbers=numbers)


def as_agreed(table: Table, name: str, column: Column, schema: Schema, site_map: SiteMap) -> Column:
    """Write each cell by the name that the config knows it by, or else the schema's `name` does."""
    if not isinstance(column, AliasedColumn):
        return column
    own = site_map.of(name)
    configured = Vocabulary([*own.codes, *own.missing, *site_map.missing])
    feature = next((feature for feature in schema.features if feature.name == name), None)
    listed = feature.categories if isinstance(feature, CategoryFeature) else ()
    classes = schema.labels if feature is None and schema.single_label else ()
    known = Vocabulary([*listed, *classes])
    numeric = isinstance(feature, NumericFeature)
    yes_or_no = feature.bounds == (0, 1) if isinstance(feature, NumericFeature) else not (listed or classes)

    def named(aliases: tuple[str, ...]) -> str:
        return _first(aliases, configured) or _first(aliases, known)

    def choose(aliases: tuple[str, ...], number: str) -> str:
        if found := named(aliases):
            return found
        # Only a word will do: the code 1 may well be labelled "no".
        words = [word for word in aliases if word.isalpha() and (is_yes(fold(word)) or is_no(fold(word)))]
        if yes_or_no and words:
            return words[0]
        return number if numeric else aliases[0]

    texts = list(map(choose, column.aliases, column.numbers))
    if column.conflict:
        pairs = zip(texts, column.texts, strict=True)
        differ = [text != usual and bool(named((text,))) for text, usual in pairs]
        if len(rows := column.rows_where(differ)):
            raise InputError(f"{table.locate(column, rows)}: {column.conflict}")
    return replace(column, texts=texts)


def _first(aliases: tuple[str, ...], wanted: Vocabulary) -> str:
    return next((alias for alias in aliases if alias and wanted.find(alias) is not None), "")
