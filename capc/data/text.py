"""Spellings that mean the same. Each cell is treated alone, so nobody's row changes another's."""

import re
import unicodedata

# Marks for a missing value: those of people, R, pandas and databases; spreadsheets' and SPSS's errors; and
# the special missing values of SAS and Stata.
EMPTY = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "nat", "null", "(null)", "<null>", "[null]", "\\n"}
    | {".", "?", "-", "--", "–", "—"}
    | {"#n/a", "#na", "#nv", "#n/d", "#null!", "#nul!", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
    | {"#wert!", "#zahl!", "#valeur!", "#valor!", "#¡valor!", "#¡nulo!", "#¡div/0!", "#н/д", "#знач!"}
    | {f".{letter}" for letter in "_abcdefghijklmnopqrstuvwxyz"}
)
SAS_ZERO = "5.397605346934028e-79"  # what pandas.read_sas makes of 0

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u00ad"))
# Not NFKC, which would also turn 10² into 102.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_QUOTES = str.maketrans("‘’“”", "''\"\"")
_PLAIN = {**_INVISIBLE, **_FULL_WIDTH, **_QUOTES}
# How exports stop a spreadsheet from reformatting a cell, ="007" or '007; and how pandas writes bytes, b'y'.
_GUARDED = re.compile(r"""="(.*)"|'([-+]?[\d.,]+)|b'([^'\\]*)'""")
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0{1,2})?")


def tidy(text: str) -> str:
    """Drop stray spaces and invisible characters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_PLAIN))
    text = " ".join(text.split())
    if text.startswith(("=", "'", "b'")) and (guarded := _GUARDED.fullmatch(text)):
        return guarded[1] or guarded[2] or (guarded[3] or "").strip()
    return "0.0" if text == SAS_ZERO else text


def fold(text: str) -> str:
    """The form in which cells are compared: tidy, lower case, and "" for every spelling of empty."""
    text = tidy(text).casefold()
    return "" if text in EMPTY else text


def fold_code(text: str) -> str:
    """As `fold`, less a full stop; and 7, 007 and 7.0 are one, as spreadsheets turn each into the others.

    This is for ids, which it is safe to merge. `codes.spell` keeps categories and labels apart.
    """
    if text.isascii() and text.isdigit():  # a million ids need this to be quick
        return text.lstrip("0") or "0"
    text = fold(text)
    if text.endswith("."):
        text = fold(text.rstrip(". "))
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def natural(text: str) -> list[tuple[int, str]]:
    """A sort key under which "stage 2" comes before "stage 10"."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", text)]
