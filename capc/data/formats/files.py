"""From a path to text: compression is judged by content and not by the name."""

import io
from collections.abc import Iterator
from pathlib import Path

from capc import decoding
from capc.data.formats.unpacking import GZIP, unpack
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
