"""Read the files of SAS, Stata and SPSS. What a column means follows from the file's header alone."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from capc.data.formats.aliases import AliasedColumn
from capc.data.parsing.labels import is_no, is_yes
from capc.data.table import Column, Table, check_columns
from capc.data.text import tidy
from capc.errors import InputError
from capc.extras import require_installed
from capc.processes import output_of, python

# By pyreadstat's function: what the format is called, and how its files start.
_FORMATS = {
    "read_xport": ("SAS transport", re.compile(rb"HEADER RECORD\*{7}LIB|\*\*COMPRESSED\*\* ")),
    "read_sas7bdat": ("SAS", re.compile(rb"\0{12}\xc2\xea\x81\x60")),
    "read_dta": ("Stata", re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01")),
    "read_sav": ("SPSS", re.compile(rb"\$FL[23]@\(#\)")),
}
_XPT_RECORD = 80
_NO_ANSWER = re.compile(
    r"(?:refus|declined|prefer not|(?:do ?n[o']?t|not) (?:know|sure)|not (?:known|ascertained|applicable"
    r"|asked|answered|stated|recorded|reported|measured)|no (?:answer|response|data)\b|unknown|missing"
    r"|inapplicable|dk\b|n/a$)"
)
_NEGATIVE = re.compile(r"(?:no|not|non|none|never|absent|negative|healthy|normal|alive|control|censored)\b")
# Surveys keep 77, 998, -9 and the like for what is no measurement.
_RESERVED = re.compile(r"-[1789]|-?([6-9])\1+[6-9]?|-?9+[5-8]")


def is_stats_file(content: bytes) -> bool:
    return any(start.match(content) for _, start in _FORMATS.values())


def read_stats_file(content: bytes, name: str, encoding: str | None) -> Table:
    """Values that the file declares as missing are empty."""
    found = _parse(content, name, encoding)
    check_columns(name, len(found))
    notes: list[str] = []
    columns = [_column(each, notes) for each in found]
    rows = len(columns[0].codes) if columns else 0
    return Table(name, columns, np.arange(1, rows + 1), position_word="row", notes=tuple(notes))


def _parse(content: bytes, name: str, encoding: str | None) -> list[dict[str, Any]]:
    reader, kind = next((key, kind) for key, (kind, start) in _FORMATS.items() if start.match(content))
    require_installed("pyreadstat", extra="tables", purpose=f"Reading a {kind} file")
    damaged = InputError(f"{name} is a damaged or incomplete {kind} file. Copy it again.")
    if content.startswith(b"**"):
        raise InputError(
            f"{name} is from SAS's PROC CPORT, which only SAS reads. Save it with LIBNAME XPORT."
        )
    # ReadStat would take a second data set for rows of the first, and a part of a file for the whole.
    if reader == "read_xport" and content.count(b"HEADER RECORD*******MEMB") > 1:
        raise InputError(f"{name} holds several data sets. Save each in a file of its own.")
    if reader == "read_xport" and len(content) % _XPT_RECORD:
        raise damaged
    if content.startswith(b"<stata_dta>") and b"</stata_dta>" not in content[-100:]:
        raise damaged
    worker = Path(__file__).with_name("readstat_worker.py")
    found = json.loads(output_of(python(str(worker), reader, _iconv_name(encoding)), content) or "{}")
    if found.get("encoding"):
        raise InputError(
            f"{name} holds text that is not {encoding or 'in the encoding that its header implies'}. "
            "Name its encoding with `encoding`, such as cp1252, cp1251 or shift_jis."
        )
    if "columns" not in found or len({len(column["codes"]) for column in found["columns"]}) > 1:
        raise damaged
    return found["columns"]


def _iconv_name(encoding: str | None) -> str:
    try:
        return codecs.lookup(encoding).name.removesuffix("-sig").replace("_", "-") if encoding else ""
    except LookupError:
        raise InputError(f"`encoding`: {encoding!r} is not known. Name one such as cp1252.") from None


def _column(found: dict[str, Any], notes: list[str]) -> Column:
    name, stored, codes = tidy(found["name"]), found["type"], np.array(found["codes"], np.int32)
    texts = [_text(value, stored) for value in found["values"]]
    # Stata also labels its missing values .a to .z, which are given as letters.
    labels = {
        _text(code, stored): tidy(label)
        for code, label in found["labels"]
        if label and tidy(label) and (stored == "string" or not isinstance(code, str))
    }
    if labels:
        return _labelled(Column(name, texts, codes), labels, stored, found["measure"], notes)
    # A date is stored as a number, and given as a text.
    numeric = stored != "string" and not any(isinstance(value, str) for value in found["values"])
    return Column(name, texts, codes, "numeric" if numeric else None)


def _text(value: Any, stored: str) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    # In single precision, 70.3 would be 70.30000305175781.
    return str(np.float32(value) if stored == "float" and isinstance(value, float) else value)


def _labelled(column: Column, labels: dict[str, str], stored: str, measure: str, notes: list[str]) -> Column:
    unanswered = {code for code, label in labels.items() if _NO_ANSWER.match(label.casefold())}
    answers = {code: label for code, label in labels.items() if code not in unanswered}
    category = stored == "string" or _is_category(answers, measure)
    # The label "99 or older" names an amount, and 99 "not weighed" does not.
    reserved = {code for code in answers if _RESERVED.fullmatch(code) and not re.search(r"\d", answers[code])}
    if not category:
        unanswered |= reserved
    # 0 "absent" and 1 "present" are a yes-or-no label as they stand.
    indicator = answers.keys() == {"0", "1"} and _NEGATIVE.match(answers["0"].casefold())
    shown = answers if category and (not indicator or _is_yes_and_no(answers)) else {}
    shown = shown | dict.fromkeys(unanswered, "")
    if unanswered:
        listed = ", ".join(f"{code} ({labels[code]})" for code in labels if code in unanswered)
        notes.append(f"In {column.name!r}, these codes are read as empty: {listed}.")
    return AliasedColumn(
        column.name,
        [shown.get(code, code) for code in column.texts],
        column.codes,
        "category" if category else "numeric",
        levels=tuple(answers.values()) if category else (),
        aliases=[(shown.get(code, code), labels.get(code, code), code) for code in column.texts],
        numbers=["" if code in unanswered else code for code in column.texts],
    )


def _is_yes_and_no(answers: dict[str, str]) -> bool:
    words = [label.casefold() for label in answers.values()]
    return any(map(is_yes, words)) and any(map(is_no, words))


def _is_category(answers: dict[str, str], measure: str) -> bool:
    """Whether the labels name the column's values, or only mark a few points of a measurement."""
    if _is_yes_and_no(answers):
        return True
    codes = [float(code) for code in answers if code and not _RESERVED.fullmatch(code)]
    if len(codes) < 2:
        return False
    if measure == "nominal" or 2 * len(codes) > max(codes) - min(codes) + 1:
        return True
    # Two labels far apart are the ends of a scale.
    return len(codes) > 2 and measure != "scale"
