"""skl2onnx's graphs, rewritten to give one score for each label. Each kind of classifier ends its own way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isnan
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from capc.errors import InputError
from capc.models.importers.imported import Imported
from capc.models.importers.onnx_file import attributes
from capc.models.importers.outputs import mixed, signs_of

_PASSING = ("Identity", "Cast", "ZipMap")
_SCORES = "capc_scores"


@dataclass(frozen=True)
class ManyLabels:
    """For each score of a rewritten graph, the classes of its label. Empty where all are 0 and 1."""

    classes: tuple[list[object], ...] = ()

    def __call__(self, imported: Imported) -> Imported:
        """A label with one class becomes a constant. Every shard gets this step, so that none stands out."""
        if not self.classes:
            return imported
        signs = [signs_of(each) for each in self.classes]
        factors = [each[1] if len(each) == 2 else 0.0 for each in signs]
        constants = [each[0] if len(each) == 1 else 0.0 for each in signs]
        return replace(imported, ensemble=mixed(imported.ensemble, np.diag(factors), np.array(constants)))


def rewrite(model: Any) -> ManyLabels | None:
    """Change the model in place. The result is None unless it has several yes-or-no labels."""
    try:
        return _rewritten(model)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(
            "the graph ends as a classifier of several labels, in a form that capc does not know; "
            "export it again, or import the classifier itself"
        ) from None


def _rewritten(model: Any) -> ManyLabels | None:
    graph = _Graph(model.graph)
    for node in graph.nodes:
        # A query has no empty value, so an imputer of NaN never acts.
        if node.op_type == "Imputer" and isnan(attributes(node).get("replaced_value_float", 0.0)):
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
    ends = [node for each in model.graph.output if (node := graph.source(each.name))]
    # A list of the classes may come last.
    by_kind = {node.op_type: node for node in reversed(ends)}
    if "SequenceConstruct" in by_kind and "Concat" in by_kind:
        return _multi_output(graph, by_kind["SequenceConstruct"], by_kind["Concat"])
    if "Binarizer" in by_kind:
        return _thresholded(graph, by_kind["Binarizer"])
    if "Concat" in by_kind and "Reshape" in by_kind:
        earlier = [node.op_type for node in graph.before(by_kind["Reshape"].output[0])]
        if earlier[:5] == ["Reshape", "Clip", "Cast", "Sign", "Sub"]:
            return _one_against_the_rest(graph, by_kind["Concat"])
    return None


def _thresholded(graph: "_Graph", binarizer: Any) -> ManyLabels | None:
    """MLPClassifier and RidgeClassifier."""
    scores = graph.source(binarizer.input[0])
    usual = {"Sigmoid": 0.5, "LinearClassifier": 0.0}.get(scores.op_type) if scores else None
    if attributes(binarizer).get("threshold", 0.0) != usual:
        return None
    given = attributes(scores)
    if len(given.get("intercepts", ())) == 2 * len(given.get("classlabels_ints", [0])):
        # Two labels are taken for two classes, so each score comes twice, and first with its sign turned.
        for listed in (each for each in scores.attribute if each.name in ("coefficients", "intercepts")):
            del listed.floats[: len(listed.floats) // 2]
    graph.give([binarizer.input[0]])
    return ManyLabels()


def _multi_output(graph: "_Graph", scores: Any, decisions: Any) -> ManyLabels:
    classes, columns = tuple(map(graph.classes, decisions.input)), []
    if len(classes) != len(scores.input) or not all(1 <= len(each) <= 2 for each in classes):
        raise InputError("each output of a MultiOutputClassifier must be a yes or no")
    for name, own in zip(scores.input, classes, strict=True):
        node = graph.source(name)
        if node.op_type == "Concat":  # an MLP's [1 - p, p]
            columns.append(node.input[-1])
        else:
            columns.append(graph.column(name, len(own) - 1))
    graph.give(columns)
    return ManyLabels(classes)


def _one_against_the_rest(graph: "_Graph", scores: Any) -> ManyLabels:
    """A label with one value in the shard has no model, so it gets a copy of another label's layers."""
    tiles = {name: graph.first("Tile", name) for name in scores.input}
    fitted = next((name for name, tile in tiles.items() if not tile), None)
    if fitted is None:
        raise InputError(
            "every label has one value in this shard, so it holds no model; import the classifier itself"
        )
    columns, classes = [], list[list[object]]()
    for name, tile in tiles.items():
        columns.append(graph.copy(fitted, graph.first("Shape", name).input[0], name) if tile else name)
        classes.append([int(graph.constant(tile.input[0])[-1])] if tile else [0, 1])
    graph.give(columns)
    return ManyLabels(tuple(classes))


class _Graph:
    def __init__(self, graph: Any) -> None:
        self._graph, self.nodes = graph, list(graph.node)
        self._makers = {name: node for node in self.nodes for name in node.output}
        self._initializers = {each.name: each for each in graph.initializer}

    def constant(self, name: str) -> list[Any]:
        return numpy_helper.to_array(self._initializers[name]).ravel().tolist()

    def source(self, name: str) -> Any:
        """The node that computes a value, past those that only pass it on."""
        while (node := self._makers.get(name)) and node.op_type in _PASSING:
            name = node.input[0]
        return node

    def before(self, name: str, start: str = "") -> Iterator[Any]:
        """The nodes that lead from `start` to a value, from the last to the first."""
        needed = {name}
        for node in reversed(self.nodes):
            if start not in node.output and not needed.isdisjoint(node.output):
                needed.update(node.input)
                yield node

    def first(self, kind: str, name: str) -> Any:
        return next((node for node in self.before(name) if node.op_type == kind), None)

    def classes(self, decision: str) -> list[object]:
        for node in self.before(decision):
            if listed := [value for key, value in attributes(node).items() if key.startswith("classlabels_")]:
                return listed[0]
            if node.op_type == "ArrayFeatureExtractor" and node.input[0] in self._initializers:
                return self.constant(node.input[0])
        return []

    def column(self, name: str, index: int) -> str:
        """One class's score. An L1 norm, which may follow the scores, changes no decision."""
        while (node := self._makers[name]).op_type in (*_PASSING, "Normalizer"):
            name = node.input[0]
        if index == 0 or node.op_type == "ArrayFeatureExtractor":
            return name
        self._graph.initializer.append(numpy_helper.from_array(np.array([index]), f"{name} index"))
        self._graph.node.append(helper.make_node("Gather", [name, f"{name} index"], [f"{name} yes"], axis=1))
        return f"{name} yes"

    def copy(self, name: str, start: str, suffix: str) -> str:
        """Compute a value a second time, from `start`."""
        nodes = list(self.before(name, start))[::-1]
        renamed = {each: f"{each} as {suffix}" for node in nodes for each in node.output}
        for node in nodes:
            self._graph.node.append(node)
            for names in (self._graph.node[-1].input, self._graph.node[-1].output):
                names[:] = [renamed.get(each, each) for each in names]
        return renamed[name]

    def give(self, columns: list[str]) -> None:
        self._graph.node.append(helper.make_node("Concat", columns, [_SCORES], axis=1))
        del self._graph.output[:]
        self._graph.output.append(helper.make_tensor_value_info(_SCORES, TensorProto.FLOAT, None))
