"""From a path to bytes and text. Compression is judged by content, and must not grow beyond honest data."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from capc import decoding
from capc.data.memory import check_room
from capc.errors import InputError

_CHARACTERS_PER_BATCH = 1 << 16
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook (.xls), or one with a password",
    b"%PDF": "a PDF",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
}
GZIP = b"\x1f\x8b"
ALWAYS_UNPACKED = 1 << 25
MAX_GROWTH = 200
# zipfile raises the last three for a password, for an unknown method and for a name that is no text.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, ValueError)

_OPENERS = {GZIP: gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
COMPRESSED = tuple(_OPENERS)
_STEP = 1 << 22
_UNPACK = "If you trust it, unpack it yourself."


def lines_of(text: str) -> Iterator[str]:
    """With their ends. Unlike str.splitlines, this is lazy, and leaves a form feed in its cell."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHARACTERS_PER_BATCH) + 1 or len(text)
        yield from io.StringIO(text[start:end], newline="")
        start = end


def read_text(path: Path, encoding: str | None = None) -> tuple[str, list[str]]:
    """Return the file's text, and notes on what was assumed."""
    return decode(read_bytes(path), path, encoding)


def decode(content: bytes, path: Path, encoding: str | None = None) -> tuple[str, list[str]]:
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{path.name} is {kind}. Save the table as CSV (plain or gzipped).")
    text, notes = decoding.decode(content, path.name, encoding)
    if "\0" in text:
        raise InputError(
            f"{path.name} is not a text file. Save the table as CSV (plain or gzipped), or, if it is text, "
            "name its encoding with `encoding`."
        )
    return text.rstrip("\x1a"), notes  # DOS's end-of-file mark


def read_bytes(path: Path) -> bytes:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a CSV file.")
    try:
        check_room(2 * path.stat().st_size, f"Reading {path.name}", "Take a part of it.")
        content = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"File not found: {path}. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return unpack(content, path.name) if content.startswith(GZIP) else content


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
