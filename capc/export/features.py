"""From raw values to a model's inputs, in ONNX, as `capc.data.encode` has it."""

import re
from itertools import product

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

_SPACE = "[\\s\u00a0]"
_EDGE = "[\\s\u00a0\ufeff\u200b]*"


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
        stems, zeros = {name, fold_code(name) or name}, ("", "0", "00") if name[0].isdigit() else ("",)
        ends = ("", ".", "0", ".0", ".00", ",0", ",00") if name[-1].isdigit() else ("", ".")
        spellings: list[str] = []
        for text in sorted({"".join(parts) for parts in product(zeros, stems, ends)}):
            cases = {text, text.lower(), text.upper(), text.title(), text.swapcase()}
            meant = sorted(each for each in cases if vocabulary.find(each) == place)
            spellings += [f"(?i:{_literal(text)})"] if len(meant) == len(cases) else map(_literal, meant)
        patterns.append(f"{_EDGE}(?:{'|'.join(spellings or [_literal(name)])}){_EDGE}")
    return patterns


def _literal(text: str) -> str:
    escaped = f"{_SPACE}+".join(map(re.escape, text.split()))
    return escaped.replace("'", "['‘’]").replace('"', '["“”]')
