"""Turn an ONNX graph around TreeEnsemble, or its older Classifier and Regressor, into an ensemble of one."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from scipy import special

from capc.errors import InputError
from capc.models.forest import Tree, below
from capc.models.importers import converted, onnx_file, trees
from capc.models.importers.imported import Imported
from capc.models.importers.trees import TIE, Declared, Rows

_PLAIN = ("TreeEnsemble", "TreeEnsembleRegressor")
_KINDS = (*_PLAIN, "TreeEnsembleClassifier")
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT")
"""In the order of TreeEnsemble's numbers for them."""
_STEPS = {"Identity", "Cast", "Scaler", "Imputer", "Add", "Sub", "Mul", "Div", "Constant"}
_STEPS |= {"ArrayFeatureExtractor", "Gather", "Concat", "Slice", "Reshape"}
_HEADS: tuple[Rows, ...] = (
    np.asarray,
    special.expit,
    lambda logits: special.expit(logits / 2),
    lambda logits: special.softmax(logits, 1),
    lambda logits: logits / 4 + 0.5,
)
"""What a graph may make of the logits."""


def read_onnx_trees(
    path: Path, input_shape: Sequence[int] | None, input_bound: float, declared: Declared
) -> Imported | None:
    """None if the graph has no trees."""
    model = onnx_file.load(path)
    if not any(node.op_type in _KINDS for node in model.graph.node):
        return None
    size, (query, sizes, dtype) = declared.size(path.name, None, None), onnx_file.query_of(model)
    shape = tuple(sizes[1:] if input_shape is None else input_shape)
    if len(sizes) != 2 or len(shape) != 1 or not shape[0] or sizes[1] not in (None, shape[0]):
        raise InputError(f"{path.name} must take rows of one fixed width, which must be the query's")
    inputs, classes = shape[0], onnx_file.classes_of(model)
    softmax = any([_drop_head(node) for node in model.graph.node if node.op_type in _PLAIN])
    # The rewriting drops imputers, which only trees can meet with an empty value.
    imputers = [(node, deepcopy(node)) for node in model.graph.node if node.op_type == "Imputer"]
    many = converted.rewrite(model)
    for node, whole in imputers:
        node.CopyFrom(whole)
    onnx_file.keep_scores(model)
    reading: Rows = trees.decimals if dtype == np.float64 else np.asarray
    output = model.graph.output[0].name
    try:
        ends = _before(model, output)[-1].input if many else [output]
        read = [_branch(model, query, end, inputs, reading) for end in ends]
        if many:
            grown = [
                t.giving(trees.only(at, len(read), t.values)) for at, (own, _) in enumerate(read) for t in own
            ]
        else:
            grown = read[0][0]
        bias = np.concatenate([start for _, start in read])
        ensemble = trees.teacher(size, grown, inputs, bias, declared.zero_is_empty)
        x = trees.probes(grown, inputs, empty=True)
        given = np.where(x == 0, np.nan, x) if declared.zero_is_empty else x
        expected, logits = _function(model, query, output)(reading(given)), ensemble.logits(x)[0]
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None
    except Exception as error:
        raise InputError(f"{path.name} has damaged trees ({type(error).__name__}); export it again") from None
    if expected.shape[1] == 2 and len(bias) == 1:
        expected = expected[:, 1:]
    matches = (np.allclose(head(logits), expected, 1e-3, 2 * TIE) for head in _HEADS)
    if len(classes or "  ") > 1 and not (expected.shape == logits.shape and any(matches)):
        raise trees.differs(path.name)
    if many:
        return many(Imported(ensemble))
    ranks = len(bias) > 1 and (softmax or np.allclose(special.softmax(logits, 1), expected, 1e-3, 2 * TIE))
    return Imported(ensemble, "softmax" if ranks else None, classes)


def _drop_head(node: Any) -> bool:
    """onnx's evaluator applies one only in a classifier. The result says whether it was a softmax."""
    head = onnx_file.attributes(node).get("post_transform", 0)
    if head not in (0, 1, 2, "NONE", "SOFTMAX", "LOGISTIC"):
        raise InputError("trees may end in a sigmoid or a softmax; export them with no other post_transform")
    for each in [each for each in node.attribute if each.name == "post_transform"]:
        node.attribute.remove(each)
    return head in (1, "SOFTMAX")


def _before(model: Any, name: str) -> list[Any]:
    """The nodes that a value needs, in order."""
    needed, nodes = {name}, []
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def _function(model: Any, query: str, name: str) -> Rows:
    ends = ([helper.make_empty_tensor_value_info(each)] for each in (query, name))
    graph = helper.make_graph(_before(model, name), "part", *ends, model.graph.initializer)
    evaluator = ReferenceEvaluator(graph, opsets={each.domain: each.version for each in model.opset_import})
    return lambda x: np.asarray(evaluator.run(None, {query: x})[0]).reshape(len(x), -1)


def _branch(model: Any, query: str, end: str, inputs: int, reading: Rows) -> tuple[list[Tree], np.ndarray]:
    """The trees behind one output, on the graph's own input, and the logits that they start from."""
    nodes = [node for node in _before(model, end) if node.op_type in _KINDS]
    if len(nodes) != 1:
        raise InputError("each output must come from one ensemble of trees; import the classifier itself")
    (node,) = nodes
    steps = {each.op_type for each in _before(model, node.input[0])}
    if unknown := sorted(steps - _STEPS):
        raise InputError(f"only scalers, imputers and choices of columns may precede trees, not {unknown[0]}")
    given = {
        name.removesuffix("_as_tensor"): numpy_helper.to_array(value)
        if isinstance(value, TensorProto)
        else value
        for name, value in onnx_file.attributes(node).items()
    }
    if given.get("aggregate_function", 1) not in (0, 1, "AVERAGE", "SUM"):
        raise InputError("its trees must be summed or averaged")
    grown, bias = _flat(given) if node.op_type == "TreeEnsemble" else _listed(given)
    if given.get("aggregate_function") in (0, "AVERAGE"):
        grown = [tree.giving(tree.values / len(grown)) for tree in grown]
    if node.op_type == "TreeEnsembleClassifier":
        grown, bias = _as_logits(given, grown, bias)
    if steps or reading is trees.decimals:
        transform = _function(model, query, node.input[0]) if steps else np.asarray
        grown, _ = trees.before(grown, transform, inputs, reading)
    return grown, bias


def _split(given: dict[str, Any], at: int, limit: float, yes: int, no: int) -> tuple[Any, ...]:
    """The first five fields of a Tree."""
    mode = given["nodes_modes"][at]
    if mode not in (*_MODES, *range(len(_MODES))):
        raise InputError(
            "it splits on categories; give it one 0/1 column for each category, as a schema does"
        )
    mode = _MODES.index(mode) if isinstance(mode, str) else int(mode)
    tracks = given.get("nodes_missing_value_tracks_true")
    empty_yes, threshold = bool(tracks and tracks[at]), below(limit) if mode in (1, 2) else limit
    if mode < 2:
        return yes, no, given["nodes_featureids"][at], threshold, not empty_yes
    return no, yes, given["nodes_featureids"][at], threshold, empty_yes


_LEAF = -1, -1, 0, 0.0, False


def _tree(rows: Sequence[tuple[Any, ...]], values: np.ndarray) -> Tree:
    left, right, feature, threshold, empty = map(np.array, zip(*rows, strict=True))
    return Tree(left, right, feature, threshold, empty, values)


def _listed(given: dict[str, Any]) -> tuple[list[Tree], np.ndarray]:
    """The older operators list every node under its tree's number and its own. A tree's root comes first."""
    kind = "class" if "class_ids" in given else "target"
    outputs = given.get("n_targets") or max(given[f"{kind}_ids"]) + 1
    if (
        kind == "class"
        and (count := len(given.get("classlabels_int64s") or given["classlabels_strings"])) > 2
    ):
        outputs = count
    listed: dict[int, dict[int, int]] = defaultdict(dict)
    for at, (tree, node) in enumerate(zip(given["nodes_treeids"], given["nodes_nodeids"], strict=True)):
        listed[tree][node] = at
    values = np.zeros((len(given["nodes_modes"]), outputs))
    votes = (given[f"{kind}_{name}"] for name in ("treeids", "nodeids", "ids", "weights"))
    for tree, node, output, weight in zip(*votes, strict=True):
        values[listed[tree][node], output] += weight
    grown = []
    for nodes in listed.values():
        place, rows = {node: i for i, node in enumerate(nodes)}, []
        for at in nodes.values():
            if given["nodes_modes"][at] == "LEAF":
                rows.append(tuple[Any, ...](_LEAF))
            else:
                sides = (place[given[f"nodes_{side}nodeids"][at]] for side in ("true", "false"))
                rows.append(_split(given, at, given["nodes_values"][at], *sides))
        grown.append(_tree(rows, values[list(nodes.values())]))
    return grown, np.zeros(outputs) + np.asarray(given.get("base_values", [0.0]))[:outputs]


def _flat(given: dict[str, Any]) -> tuple[list[Tree], np.ndarray]:
    """TreeEnsemble keeps splits and leaves in two lists."""
    outputs, grown = given.get("n_targets") or max(given["leaf_targetids"]) + 1, []
    for root in given["tree_roots"]:
        nodes, rows, values = [(root, 0)], list[tuple[Any, ...]](), []
        for at, leaf in nodes:
            if len(rows) > 2 * len(given["nodes_modes"]):
                raise InputError("a tree of the model runs in a circle; export it again")
            values.append(np.zeros(outputs))
            if leaf:
                rows.append(_LEAF)
                values[-1][given["leaf_targetids"][at]] = given["leaf_weights"][at]
            else:
                rows.append(_split(given, at, given["nodes_splits"][at], len(nodes), len(nodes) + 1))
                nodes += [
                    (given[f"nodes_{s}nodeids"][at], given[f"nodes_{s}leafs"][at]) for s in ("true", "false")
                ]
        grown.append(_tree(rows, np.array(values)))
    return grown, np.zeros(outputs)


def _as_logits(given: dict[str, Any], grown: list[Tree], bias: np.ndarray) -> tuple[list[Tree], np.ndarray]:
    """Two classes get one logit. As in ONNX Runtime, plain scores that are never negative are shares."""
    shares = given.get("post_transform", "NONE") == "NONE" and min(given["class_weights"]) >= 0
    if len(bias) > 2:
        return grown, bias - shares * np.linspace(0, TIE / 2, len(bias))
    if len(set(given["class_ids"])) == 1:
        mix, start = np.eye(len(bias))[:, -1:] * (4 if shares else 1), -2.0 * shares
    else:
        mix, start = np.array([[-1.0], [1.0]]) * (2 if shares else 1), 0.0
    return [replace(tree, values=tree.values @ mix) for tree in grown], bias @ mix + start - shares * TIE
