"""Read the real, numeric arrays of a MATLAB 5 file. SciPy's reader crashes the process on a damaged one."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from capc.data.formats.unpacking import check_growth
from capc.errors import InputError

_HEADER = 128
_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_MATRIX, _COMPRESSED = 14, 15
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_NUMERIC_CLASSES, _COMPLEX = range(6, 16), 0x800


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
