"""Bytes to text, for every file that users give us."""

import json
import re

from capc.errors import InputError

# Python keeps each byte that is not UTF-8 as a lone surrogate. Latin-1 fills Windows-1252's five holes.
_WESTERN = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}
_STRAY = re.compile("[\udc80-\udcff]")
# A whole word of such bytes, or one that Windows-1252 lacks: common in other scripts, and not Western.
_NOT_WESTERN = re.compile(
    "(?<![A-Za-z])[\udca1-\udcff]{3,}(?![A-Za-z])"
    "|.[\udc81\udc8d\udc8f\udc90][^\0-?]|(?:[\udc81-\udc9f][^\0-?]{1,2}){3}"
)
_ENOUGH = 6  # bytes in different such words
_NAME_IT = 'such as cp1251 or shift_jis, with `encoding` (encoding = "..." in the config)'


def decode(content: bytes, name: object, encoding: str | None = None) -> tuple[str, list[str]]:
    """Return the text, and notes on what was assumed.

    With no `encoding`, the first bytes tell UTF-8, 16 and 32 apart, and a byte that is not UTF-8 is read as
    Windows-1252. That goes byte by byte, so one person's stray byte changes nobody else's row.
    """
    used = encoding or json.detect_encoding(content)
    errors = "surrogateescape" if encoding is None and used.startswith("utf-8") else "strict"
    try:
        text = content.decode(used, errors).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not a text file in {used}. "
            f"Correct that line, or name the encoding, {_NAME_IT}."
        ) from None
    except (LookupError, ValueError):
        raise InputError(f"There is no encoding {used!r}. Name one {_NAME_IT}.") from None
    if text.isascii() or not _STRAY.search(text):
        return text, []
    if sum(map(len, set(_NOT_WESTERN.findall(text)))) >= _ENOUGH and "\0" not in text:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8, or name its encoding, {_NAME_IT}.")
    note = (
        "The file is not UTF-8, and was read as Western European text (Windows-1252). "
        f"If it is in another encoding, name that, {_NAME_IT}."
    )
    return text.translate(_WESTERN), [note]
