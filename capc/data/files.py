"""From a path to text: compression and character encoding, judged by content and not by the name."""

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from capc.data.memory import check_room
from capc.data.unpacking import GZIP, unpack
from capc.errors import InputError

_CHARACTERS_PER_BATCH = 1 << 16
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook (.xls), or one with a password",
    b"%PDF": "a PDF",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
}
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def lines_of(text: str) -> Iterator[str]:
    """With their ends. Unlike str.splitlines, this is lazy, and leaves a form feed in its cell."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHARACTERS_PER_BATCH) + 1 or len(text)
        yield from io.StringIO(text[start:end], newline="")
        start = end


def read_text(path: Path) -> tuple[str, list[str]]:
    """Return the file's text, and notes on what was assumed."""
    return decode(read_bytes(path), path)


def decode(content: bytes, path: Path) -> tuple[str, list[str]]:
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{path.name} is {kind}. Save the table as CSV (plain or gzipped).")

    notes = []
    encoding = _evident_encoding(content)
    try:
        text = content.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding:
            raise InputError(f"{path.name} is damaged {encoding} text. Save it again as UTF-8.") from None
        # Line by line, so that one person's stray byte changes nobody else's row.
        text = "".join(map(_western, content.splitlines(keepends=True)))
        notes.append("The file is not UTF-8, and was read as Western European text (Windows-1252).")
    if "\0" in text:
        raise InputError(f"{path.name} is not a text file. Save the table as CSV (plain or gzipped).")
    return text.rstrip("\x1a"), notes  # DOS's end-of-file mark


def _western(line: bytes) -> str:
    for encoding in ("utf-8", "cp1252"):
        with suppress(UnicodeDecodeError):
            return line.decode(encoding)
    # Latin-1 fills Windows-1252's five holes, so that distinct texts stay distinct.
    return line.decode("latin-1")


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


def _evident_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of every ASCII character.
    even, odd = content[0:200:2], content[1:200:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and 0 not in odd:
        return "utf-16-be"
    return None
