"""A saved model as ONNX: raw values in, and the risks of `capc predict` out."""

import json

import numpy as np
from onnx import TensorProto, helper

from capc import __version__
from capc.errors import InputError
from capc.export.features import encoded
from capc.export.graph import IR_VERSION, OPSET, Graph, Value, logits
from capc.learn.saved import SavedModel
from capc.learn.stacking import EDGE, Stack
from capc.schema import Schema
from capc.spreadsheets import unused

OUTPUT = "risk"


def as_onnx(model: SavedModel) -> bytes:
    schema, calibration, stack = model.schema, model.calibration, model.use.stack
    features = [feature.name for feature in schema.features]
    if OUTPUT in features:
        raise InputError(
            f"ONNX cannot have both an input and an output named {OUTPUT!r}; rename that feature"
        )
    inputs = {name: unused(name, [*features, OUTPUT]) for name in (stack.names if stack else ()) if name}
    graph = Graph({*features, *inputs.values()})

    x, has_any = encoded(graph, schema)
    scores = logits(graph, model.layers, x)
    if schema.single_label and not model.balanced:
        scores = graph("LogSoftmax", scores, axis=1)
    if stack:
        scores = _stacked(graph, stack, scores, inputs)
    slope, intercept = (calibration.of(each) for each in ("slope", "intercept"))
    log_odds = graph("Add", graph("Mul", scores, np.nan_to_num(slope)), np.nan_to_num(intercept))
    chances = graph("Softmax", log_odds, axis=1) if schema.single_label else graph("Sigmoid", log_odds)
    # Where `capc predict` leaves a cell empty.
    has_risk = ~np.isnan(schema.risks(model.probabilities(model.scores(np.zeros((1, *schema.input_shape))))))
    graph(
        "Where", graph("And", has_any, has_risk), _by_horizon(graph, schema, chances), np.nan, output=OUTPUT
    )

    output = helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["rows", len(schema.labels)])
    whole = helper.make_model(
        helper.make_graph(graph.nodes, "capc", graph.inputs, [output], graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="capc",
        producer_version=__version__,
        doc_string=" ".join(["Each row's risk of each label, in the order of `labels`.", *model.caveats]),
    )
    thresholds = [None if np.isnan(each) else each for each in model.thresholds.tolist()]
    facts = {"labels": schema.labels, "thresholds": thresholds, "sensitivity": model.use.sensitivity}
    helper.set_model_props(
        whole, {key: json.dumps(value) for key, value in facts.items()} | {"risks": model.risks_are}
    )
    return bytes(whole.SerializeToString())


def _stacked(graph: Graph, stack: Stack, scores: Value, inputs: dict[str, str]) -> Value:
    """As `Stack.scores`. In doubles, since the log odds of a probability near 1 need them."""

    def double(value: float) -> Value:
        return graph.constant(value, np.float64)

    def affine(value: Value, factor: float, offset: float) -> Value:
        return graph("Add", graph("Mul", value, double(factor)), double(offset))

    given, columns = {}, []
    for name, own in inputs.items():
        about = "the existing model's score, on the scale that this one was built on; NaN for none"
        given[name] = graph("Cast", graph.input(own, TensorProto.FLOAT, (1,), about), to=TensorProto.DOUBLE)
    scores = graph("Cast", scores, to=TensorProto.DOUBLE)
    for at, blend in enumerate(stack.blends):
        ours = graph.columns(scores, [at])
        if blend:
            raw = theirs = given[blend.column]
            if blend.top:
                chance = graph.clip(graph("Div", raw, double(blend.top)), double(EDGE), double(1 - EDGE))
                theirs = graph("Log", graph("Div", chance, graph("Sub", double(1), chance)))
            theirs = affine(graph.clip(theirs, *map(double, blend.bounds)), blend.weight, 0)
            both = graph("Add", affine(ours, blend.own, blend.offset), theirs)
            if blend.top:
                # `capc predict` refuses these, as being on another scale.
                beyond = graph("Or", graph("Less", raw, double(0)), graph("Greater", raw, double(blend.top)))
                both = graph("Where", beyond, double(np.nan), both)
            ours = graph("Where", graph("IsNaN", raw), affine(ours, *blend.lone), both)
        columns.append(ours)
    return graph("Cast", graph("Concat", *columns, axis=1), to=TensorProto.FLOAT)


def _by_horizon(graph: Graph, schema: Schema, chances: Value) -> Value:
    """As `Schema.risks`."""
    parts, places = [chances], np.arange(len(schema.labels))
    for chain in schema.chains:
        spared = graph.constant(1.0)
        for at in map(schema.labels.index, chain.labels):
            spared = graph("Mul", spared, graph("Sub", 1.0, graph.columns(chances, [at])))
            places[at] = len(schema.labels) + len(parts) - 1
            parts.append(graph("Sub", 1.0, spared))
    return graph.columns(graph("Concat", *parts, axis=1), places) if schema.chains else chances
