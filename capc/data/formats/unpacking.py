"""Unpack compressed files, and refuse one that would grow far more than honest data does."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib

from capc.data.memory import check_room
from capc.errors import InputError

GZIP = b"\x1f\x8b"
ALWAYS_UNPACKED = 1 << 25
MAX_GROWTH = 200
# zipfile raises the last three for a password, for an unknown method and for a name that is no text.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, ValueError)

_OPENERS = {GZIP: gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
COMPRESSED = tuple(_OPENERS)
_STEP = 1 << 22
_UNPACK = "If you trust it, unpack it yourself."


def check_growth(unpacked: int, packed: int, name: str, fix: str = _UNPACK) -> None:
    if unpacked > max(ALWAYS_UNPACKED, MAX_GROWTH * packed):
        raise InputError(f"{name} unpacks to more than {MAX_GROWTH} times its size. {fix}")
    check_room(2 * unpacked, f"Reading {name}", "Unpack it yourself, or take a part of it.")


def unpack(content: bytes, name: str) -> bytes:
    """`content` starts with one of `COMPRESSED`."""
    opener = next(opener for mark, opener in _OPENERS.items() if content.startswith(mark))
    packed, unpacked = io.BytesIO(content), io.BytesIO()
    try:
        with opener(packed) as file:  # type: ignore[operator]
            while unpacked.write(file.read(_STEP)):
                # Against what has been read, so that a large bomb is stopped as early as a small one.
                check_growth(unpacked.tell(), packed.tell(), name)
    except InputError:
        raise
    except (*DAMAGE, MemoryError):
        raise InputError(
            f"{name} is a damaged or incomplete {opener.__module__} file. Copy it again."
        ) from None
    return unpacked.getvalue()


def check_zip(archive: zipfile.ZipFile, packed: int, name: str, fix: str = _UNPACK) -> None:
    """zipfile holds a member to its declared size, but with other methods only after unpacking it all."""
    members = archive.infolist()
    if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in members):
        raise InputError(f"{name} is packed by a method other than zip's usual one, Deflate. {fix}")
    check_growth(sum(each.file_size for each in members), packed, name, fix)
