"""Cells that have several names, such as a code and its value label. A schema and a config may use any."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from capc.data.table import LIKE_THOUSANDS, Column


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
