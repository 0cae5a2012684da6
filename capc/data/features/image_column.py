"""A table's column of images: which it is, what its cells stand for, and where a bad one lies."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capc.data.table import Column, Table
from capc.data.text import fold
from capc.errors import InputError

# DICOM is among them, so that it is refused by name and not passed over.
IMAGE_NAME = re.compile(r".*\.(?:jpe?g|png|tiff?|bmp|gif|webp|p[bgp]m|jp2|dcm|dicom)\s*", re.IGNORECASE)
FILE = "file"  # the position_word of a table that is a folder's listing


def names_images(column: Column) -> bool:
    texts = [text for text in column.texts[:1000] if fold(text)]
    return 2 * sum(bool(IMAGE_NAME.fullmatch(text)) for text in texts) > len(texts)


def as_path(text: str) -> str:
    # A table that was written on Windows has its separators.
    return text.strip().replace("\\", "/")


def images_of(table: Table, column: Column) -> tuple[NDArray[np.intp], list[Any]]:
    """The codes that some row has, and the image of each."""
    if len(rows := column.rows_where([not fold(text) for text in column.texts])):
        raise InputError(f"{table.locate(column, rows)}: no image is named. Fill it in, or remove the row.")
    used = np.unique(column.codes).astype(np.intp)
    if column.images is None:
        return used, [table.folder / as_path(column.texts[code]) for code in used]
    return used, [column.images[code] for code in used]


def blame(table: Table, column: Column, code: int, problem: str) -> InputError:
    if table.position_word == FILE:  # there is no line to point to
        return InputError(f"{table.name}, file {column.texts[code]!r}: {problem}.")
    if "not found" in problem:
        problem += f" (paths start from {table.folder.absolute()}, or from `images`)"
    return InputError(f"{table.locate(column, np.flatnonzero(column.codes == code))}: {problem}.")
