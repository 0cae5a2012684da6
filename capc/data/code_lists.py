"""Find codes such as E11* in a cell that lists diagnoses, procedures or drugs."""

import re
from collections.abc import Sequence

from capc.data.text import tidy

_MARKS = re.compile(r"""[|;,\[\]{}"']""")
_BETWEEN_CODES = re.compile(r"[\s/]+")
# ICD-10's dagger and asterisk, and what stands around a code in a sentence.
_AROUND = "†‡*+!():. "
# Not 0002-8215, which is a drug.
_RANGE = re.compile(r"(?!\d{4}-)([A-Za-z]?\d[\w.]+)\*? ?[-–] ?([A-Za-z]?\d[\w.]+)\*?")
_LIKE_A_RANGE = re.compile(r"(?:[A-Za-z]\d\d|\d{3})(?:\.\d+)?\*? ?[-–] ?[A-Za-z]?\d{2,3}(?:\.\d+)?\*?")
# These join two codes, as in E11.2†N08.3, or a system's name and a code. The others may be part of one code.
_JOINS, _MAY_JOIN = re.compile(r"[+†‡*&~:\\]"), re.compile(r"[-_^#]")
_ICD = re.compile(r"[A-Za-z]\d\d|\d{3}\.\d")
_SHORT_OF_ZEROS = re.compile(r"^\d{1,2}(?=\.)")
_AS_FLOAT = re.compile(r"(?<=^\d{4})\.0$|(?<=^\d{5})\.0$")


class CodeList:
    """E11 is that code alone, E11* is all that start so, and I20-I25 is all from I20* to I25*.

    Dots count only where the pattern and the code both have one.
    """

    def __init__(self, any_of: Sequence[str], but_not: Sequence[str] = (), *, match_case: bool = False):
        self._case = (lambda text: text) if match_case else str.upper
        self._wanted, self._barred = ([self._pattern(each) for each in own] for own in (any_of, but_not))

    def has(self, code: str) -> bool:
        code = self._case(code)
        return any(_fits(code, *each) for each in self._wanted) and not any(
            _fits(code, *each) for each in self._barred
        )

    def _pattern(self, text: str) -> tuple[str, str, bool]:
        """The first and the last code, and whether longer codes count."""
        text = self._case(tidy(text))
        if ends := _ends(text):
            return *ends, True
        stem = text.rstrip("*") if text.endswith("*") else text.rstrip(".")
        return stem, stem, text.endswith("*")


def is_broken_range(pattern: str) -> bool:
    """I20-25 or C97-C00 would be taken for one code, which nobody has."""
    text = tidy(pattern).upper()
    return bool(_LIKE_A_RANGE.fullmatch(text)) and not _ends(text)


def _ends(text: str) -> tuple[str, str] | None:
    ends = _RANGE.fullmatch(text)
    return (ends[1], ends[2]) if ends and len(ends[1]) == len(ends[2]) >= 3 and ends[1] <= ends[2] else None


def codes_in(cell: str) -> tuple[list[str], list[str]]:
    """A cell's codes or names, and the words of its descriptions that only may be codes, such as B12."""
    codes: list[str] = []
    doubtful: list[str] = []
    for item in _MARKS.split(tidy(cell.replace("\n", "|"))):
        words = [word for word in _BETWEEN_CODES.split(item) if word.strip(_AROUND)]
        numbered = [word for word in words if any(map(str.isdigit, word))]
        if len(numbered) < len(words):
            codes.append(item)
        for word in numbered:
            sure = len(numbered) == len(words) or word == words[0] or word.startswith("(")
            (codes if sure else doubtful).extend(filter(None, {word, *_JOINS.split(word)}))
            if _MAY_JOIN.search(word):
                doubtful.extend(filter(_ICD.match, _MAY_JOIN.split(word)))
    return [_bare(code) for code in codes], [_bare(code) for code in doubtful]


def _bare(code: str) -> str:
    return _AS_FLOAT.sub("", code.strip(_AROUND))


def _fits(code: str, first: str, last: str, longer: bool) -> bool:
    if "." in code:
        # A spreadsheet writes ICD-9's 038.9 as 38.9, which is not 389.
        code, first, last = (
            _SHORT_OF_ZEROS.sub(lambda m: m[0].zfill(3), each) for each in (code, first, last)
        )
    if not ("." in code and "." in first):
        code, first, last = (each.replace(".", "") for each in (code, first, last))
    # C* is cancer, and not "chronic".
    if longer and len(first) == 1 and first.isalpha() and not code[1:2].isdigit():
        return False
    start = code[: len(first)] if longer else code
    return len(start) == len(first) and first <= start <= last
