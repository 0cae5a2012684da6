"""Tables as Markdown and as LaTeX. Whatever a name holds, it stays text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from capc.spreadsheets import as_text
from capc.study.results.tables import TextTable
from capc.wording import printable

# The last three would make GitHub turn a name into a link.
_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|&~#$!@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_GREEK = dict(
    zip(
        "αβγδεϵζηθικλμµνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        "alpha beta gamma delta varepsilon epsilon zeta eta theta iota kappa lambda mu mu nu xi pi rho "  # noqa: SIM905
        "sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega".split(),
        strict=True,
    )
)
_MATHS = {"±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "×": "times", "∞": "infty", "→": "rightarrow"}
_NAMED = {
    **{"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "|": "textbar"},
    **{"<": "textless", ">": "textgreater", "`": "textasciigrave"},
    **{"–": "textendash", "—": "textemdash", "…": "dots", "°": "textdegree"},
    **{"‘": "textquoteleft", "’": "textquoteright", "“": "textquotedblleft", "”": "textquotedblright"},
    **{"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "ı": "i"},
}
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # the \\ of the row above would take these as its options
    **{sign: f"$\\{name}$" for sign, name in (_GREEK | _MATHS).items()},
    **{sign: f"\\{name}{{}}" for sign, name in _NAMED.items()},
    '"': '\\texttt{"}',
    "−": "$-$",
    "†": "$^\\dagger$",
    "‡": "$^\\ddagger$",
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_ROWS_ON_A_PAGE = 40


def markdown(title: str, tables: Sequence[TextTable]) -> str:
    blocks = [f"# {_markdown_text(title)}"]
    for table in tables:
        blocks.append(f"## {_markdown_text(table.title)}")
        if table.rows:
            rule = ["---" if at < table.keys else "---:" for at in range(len(table.header))]
            header, *rows = (list(map(_markdown_text, row)) for row in (table.header, *table.rows))
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
        blocks.append(_markdown_text(" ".join(table.notes)))
    return "\n\n".join(blocks) + "\n"


def latex(tables: Sequence[TextTable]) -> str:
    return "\n\n".join(["% Needs \\usepackage{booktabs,longtable}", *map(_latex_table, tables)]) + "\n"


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", _one_line(text))


def _latex_table(table: TextTable) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(_latex_text, cells)) + " \\\\"

    columns = "l" * table.keys + "r" * (len(table.header) - table.keys) or "l"
    caption = f"\\caption{{{_latex_text(' '.join([table.title.rstrip('.') + '.', *table.notes]))}}}"
    head, body = ["\\toprule", line(table.header), "\\midrule"], [*map(line, table.rows), "\\bottomrule"]
    if len(table.rows) > _ROWS_ON_A_PAGE:
        start = [f"{{\\small\\begin{{longtable}}{{{columns}}}", f"{caption} \\\\"]
        return "\n".join([*start, *head, "\\endfirsthead", *head, "\\endhead", *body, "\\end{longtable}}"])
    start = ["\\begin{table}[htbp]", "\\centering\\small", caption, f"\\begin{{tabular}}{{{columns}}}"]
    return "\n".join([*start, *head, *body, "\\end{tabular}", "\\end{table}"])


def _latex_text(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", _one_line(text))))
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", re.sub("-(?=-)", "-{}", escaped))


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    # pdflatex stops at a character that it has no font for.
    return f"{{[}}U+{ord(character):04X}{{]}}"


def to_csv(frame: pd.DataFrame) -> str:
    """Each distinct value is formatted once, which is several times faster than `DataFrame.to_csv`."""
    columns = []
    for _, column in frame.items():
        if column.dtype == object:  # mixed types: `factorize` takes true for 1, and cannot hash a dict
            columns.append([_field(value) for value in column])
        else:
            codes, values = pd.factorize(column)
            columns.append(np.array([*map(_field, values.tolist()), ""], object)[codes].tolist())
    rows = map(",".join, zip(*columns, strict=True))
    return "\n".join([",".join(map(_field, frame.columns)), *rows, ""])


def _field(value: Any) -> str:
    if isinstance(value, int | float) or value is None:
        return "" if pd.isna(value) else str(value)
    # Always quoted, so that a spreadsheet which splits at semicolons finds no new cell inside a name.
    return '"' + as_text(str(value)).replace('"', '""') + '"'
