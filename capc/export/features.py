"""From raw values to a model's inputs, in ONNX, as `capc.data.encode` has it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from capc.data.parsing.codes import Vocabulary
from capc.data.text import fold_code
from capc.export.graph import Graph, Value
from capc.schema import (
    INDICATOR_SCALE,
    CategoryFeature,
    EmbeddedFeature,
    NumericFeature,
    PixelFeature,
    Schema,
)

# What `capc.data.text.tidy` drops, in the syntax of RE2, whose \s is only ASCII.
_SPACE = "[\\s\\pZ\v\x85]"
_EDGE = f"(?:{_SPACE}|[\ufeff\u200b\u200e\u200f\u00ad])*"
_DASHES = "-−–—"
_QUOTES = {"'": "‘’", '"': "“”"}
_FULL_WIDTH = 0xFEE0  # above the ASCII character


def encoded(graph: Graph, schema: Schema) -> tuple[Value, Value]:
    """The (rows, inputs), and for each row whether it has any feature."""
    numeric = [feature for feature in schema.features if isinstance(feature, NumericFeature)]
    for feature in schema.features:
        _declare(graph, feature)
    # All numbers go through the same few nodes, however many there are.
    parts = [_numbers(graph, numeric)] if numeric else []
    parts += [_other(graph, each) for each in schema.features if not isinstance(each, NumericFeature)]
    values, present = (graph("Concat", *each, axis=1) for each in zip(*parts, strict=True))
    is_number = np.concatenate([[each.kind == "numeric"] * len(each.columns) for each in schema.features])
    values = graph.columns(values, np.argsort(np.argsort(~is_number, kind="stable")))
    has_any = graph("Greater", graph("ReduceMax", present, [1]), 0.0)
    return graph.clip(values, -schema.input_bound, schema.input_bound), has_any


def _declare(
    graph: Graph, feature: NumericFeature | CategoryFeature | PixelFeature | EmbeddedFeature
) -> None:
    match feature:
        case NumericFeature():
            graph.input(feature.name, TensorProto.FLOAT, (1,), f"{feature.unit or 'a number'}; NaN for empty")
        case CategoryFeature():
            about = f"one of {', '.join(feature.categories)}; any other text counts as empty"
            graph.input(feature.name, TensorProto.STRING, (1,), about)
        case PixelFeature():
            graph.input(feature.name, TensorProto.FLOAT, feature.shape, "pixels, from 0 (black) to 1")
        case EmbeddedFeature():
            about = f"the embedding by {feature.backbone}; NaN for empty"
            graph.input(feature.name, TensorProto.FLOAT, (len(feature.centre),), about)


def _numbers(graph: Graph, features: list[NumericFeature]) -> tuple[Value, Value]:
    # In doubles, since a centre may be large beside its scale.
    raw = graph("Cast", graph("Concat", *(each.name for each in features), axis=1), to=TensorProto.DOUBLE)
    rows = [(*(each.bounds or (-np.inf, np.inf)), each.centre, each.scale) for each in features]
    low, high, centre, scale = (graph.constant(each, np.float64) for each in np.transpose(rows))
    scaled = graph("Div", graph("Sub", graph.clip(raw, low, high), centre), scale)
    return _unless_empty(graph, graph("Cast", scaled, to=TensorProto.FLOAT), graph("IsNaN", raw))


def _other(graph: Graph, feature: CategoryFeature | PixelFeature | EmbeddedFeature) -> tuple[Value, Value]:
    if isinstance(feature, CategoryFeature):
        matches = (graph("RegexFullMatch", feature.name, pattern=each) for each in _patterns(feature))
        found = graph("Cast", graph("Concat", *matches, axis=1), to=TensorProto.FLOAT)
        known = graph("ReduceMax", found, [1])
        return graph("Mul", graph("Div", graph("Sub", found, feature.shares), INDICATOR_SCALE), known), known
    values = graph("Flatten", feature.name)
    if isinstance(feature, EmbeddedFeature):
        values = graph("MatMul", graph("Sub", values, feature.centre), np.transpose(feature.axes))
    return _unless_empty(graph, values, graph("IsNaN", values))


def _unless_empty(graph: Graph, values: Value, empty: Value) -> tuple[Value, Value]:
    return graph("Where", empty, 0.0, values), graph("Cast", graph("Not", empty), to=TensorProto.FLOAT)


def _patterns(feature: CategoryFeature) -> list[str]:
    """For each category, the spellings that a table's reader takes for it: Male, " male", 7.0 or 007.

    The reader's own vocabulary says which, so that the codes 042 and 0042 stay apart here too.
    """
    vocabulary, patterns = Vocabulary(feature.categories), []
    for place, name in enumerate(feature.categories):
        ends = ["", ".", *["0", "00", ".0", ".00", ".000", ",0", ",00"] * name[-1].isdigit()]
        # Grouped by the ends that they may have, to keep the pattern short.
        starts: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for start in sorted(_starts(name)):
            cases = sorted({start, start.lower(), start.upper(), start.title(), start.swapcase()})
            found = {
                each: tuple(end for end in ends if vocabulary.find(each + end) == place) for each in cases
            }
            if len({*found.values()}) == 1:
                starts[found[start]].append(f"(?i:{_literal(start)})")
            else:
                for each, own in found.items():
                    starts[own].append(_literal(each))
        spellings = [_any(each) + _any(map(_literal, own)) for own, each in starts.items() if own]
        cell = _EDGE + _any(spellings or [_literal(name)]) + _EDGE
        # Exports guard a cell from a spreadsheet as ="007", and pandas writes bytes as b'y'.
        patterns.append(f"""{cell}|="{cell}"|b'{cell}'""")
    return patterns


def _starts(name: str) -> set[str]:
    """What a cell that means `name` might be, but for its case and its end."""
    stems = {re.sub(f"[{_DASHES}]", dash, name) for dash in _DASHES} | {name, fold_code(name) or name}
    stems |= {unicodedata.normalize(form, each) for each in stems for form in ("NFC", "NFD")}
    if not re.fullmatch(r"-?[\d.]+", name):
        return stems
    stems |= {each.replace(".", ",") for each in stems}
    stems = {sign + each for sign in ("", "+", "0", "00", "000") for each in stems}
    return stems | {f"'{each}" for each in stems}


def _any(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def _literal(text: str) -> str:
    def forms(letter: str) -> str:
        wide = chr(ord(letter) + _FULL_WIDTH) if "!" <= letter <= "~" else ""
        return f"[{re.escape(letter)}{wide}{_QUOTES.get(letter, '')}]"

    return f"{_SPACE}+".join("".join(map(forms, word)) for word in text.split())
