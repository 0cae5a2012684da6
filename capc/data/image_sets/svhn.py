"""Read SVHN's cropped digits: MATLAB files with X of (height, width, 3, images), and y, where 10 means 0.

SciPy's reader crashes the process on a damaged MATLAB 5 file, so the numeric arrays are parsed here.
"""

import re
import struct
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from capc.data.image_sets.arrays import Part, from_parts
from capc.data.image_sets.columns import noting
from capc.data.image_sets.tree import File, content_of
from capc.data.options import Options
from capc.data.table import Table
from capc.data.unpacking import check_growth
from capc.errors import InputError

SVHN_NAME = re.compile(r"(?:.*/)?(train|extra|test)(?:_32x32)?\.mat", re.IGNORECASE)
_HEADER = 128
_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_MATRIX, _COMPRESSED = 14, 15
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_NUMERIC_CLASSES, _COMPLEX = range(6, 16), 0x800


def read_svhn(name: str, files: Mapping[str, File], options: Options) -> Table:
    parts = sorted((_part(*file) for file in files.items()), key=lambda part: part[0] != "train")
    note = "Read as SVHN: the label 10 is the digit 0, and any extra images count as training images."
    return noting(from_parts(name, parts, options), note)


def _part(name: str, file: File) -> Part:
    arrays = read_matlab(content_of(file, name), name)
    x, y = np.asarray(arrays.get("X")), np.ravel(arrays.get("y", ()))
    if x.ndim != 4 or x.shape[2:] != (3, len(y)) or y.dtype.kind not in "iuf":
        raise InputError(
            f"{name} needs SVHN's arrays: X of shape (height, width, 3, images), and y with a digit "
            "for each. Save other images as .npz, and a table as CSV."
        )
    if not np.isin(y, range(11)).all() or (0 in y and 10 in y):
        raise InputError(f"{name}: y must hold SVHN's labels, 1 to 10. Save other images as .npz.")
    match = SVHN_NAME.fullmatch(name)
    part = "" if not match else "test" if match[1].lower() == "test" else "train"
    return part, x.transpose(3, 0, 1, 2), y.astype(int) % 10


def read_matlab(content: bytes, name: str) -> dict[str, np.ndarray]:
    arrays, total = {}, 0
    try:
        order = _ORDERS[content[_HEADER - 4 : _HEADER]]
        for kind, body in _elements(memoryview(content)[_HEADER:], order):
            if kind == _COMPRESSED:
                _, size = struct.unpack(f"{order}II", zlib.decompressobj().decompress(body[:4096], 8))
                check_growth(total := total + size, len(content), name, "If you trust it, save it with -v6.")
                stream = zlib.decompressobj()
                # Room to spare, so that zlib reaches the checksum.
                ((kind, body),) = _elements(memoryview(stream.decompress(body, size + 16)), order)
                if not stream.eof:
                    raise ValueError
            if kind == _MATRIX:
                arrays.update(_array(body, order))
    except InputError:
        raise
    except (KeyError, ValueError, StopIteration, struct.error, zlib.error):
        raise InputError(
            f"{name} is damaged, or is not a MATLAB file of version 5 to 7.2. Of SVHN, take the cropped "
            "digits, such as train_32x32.mat."
        ) from None
    return arrays


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    while data:
        kind, size = struct.unpack_from(f"{order}II", data)
        start = 8
        if kind >> 16:  # up to four bytes lie in the tag itself
            kind, size, start = kind & 0xFFFF, kind >> 16, 4
        if (end := start + size) > len(data):
            raise ValueError
        yield kind, data[start:end]
        data = data[end if kind == _COMPRESSED else end + -end % 8 :]


def _array(body: memoryview, order: str) -> dict[str, np.ndarray]:
    parts = _elements(body, order)
    (flags,) = struct.unpack_from(f"{order}I", next(parts)[1])
    if flags & 0xFF not in _NUMERIC_CLASSES or flags & _COMPLEX:
        return {}
    (_, sides), (_, title), (kind, values) = next(parts), next(parts), next(parts)
    shape = tuple(np.frombuffer(sides, f"{order}u4"))
    array = np.frombuffer(values, order + _TYPES[kind]).reshape(shape, order="F")
    return {bytes(title).decode(): array}
