"""Build an ONNX graph, and write a model's layers into it."""

from itertools import count
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from capc.errors import InputError
from capc.models import layers
from capc.models.clear import walk
from capc.models.ensemble import Ensemble
from capc.models.layers import Layer

OPSET, IR_VERSION = 20, 9  # onnxruntime has read these since 1.17

Value = str


class Graph:
    def __init__(self, taken: set[str]) -> None:
        """`taken` has the names of the inputs and outputs."""
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self._names = (name for number in count() if (name := f"_{number}") not in taken)

    def input(self, name: str, kind: int, shape: tuple[int, ...], about: str) -> Value:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape], about))
        return name

    def __call__(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> Value:
        """An input is a value's name, or else a constant: an int64 if it is whole, and a float32 if not."""
        names = [each if isinstance(each, Value) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [output or next(self._names)], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, value: Any, dtype: type | None = None) -> Value:
        array = np.asarray(value)
        dtype = dtype or {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
        self.constants.append(numpy_helper.from_array(array.astype(dtype), next(self._names)))
        return str(self.constants[-1].name)

    def columns(self, value: Value, places: Any) -> Value:
        return self("Gather", value, np.asarray(places, np.int64), axis=1)

    def clip(self, value: Value, low: Any, high: Any) -> Value:
        return self("Min", self("Max", value, low), high)


def logits(graph: Graph, model: Ensemble, x: Value) -> Value:
    """As `model.logits`, of flat rows."""
    architecture = model.architecture

    def step(at: int, layer: Layer, inputs: list[Value]) -> Value:
        weight = model.weights[at][0] if at in model.weights else np.empty(0)
        value = _unbiased(graph, layer, inputs, weight, architecture.shapes[layer.inputs[0]])
        if at not in model.biases:
            return value
        return graph("Add", value, _by_channel(model.biases[at][0], architecture.shapes[at + 1]))

    return walk(architecture, graph("Reshape", x, [-1, *architecture.input_shape]), step)


def _unbiased(
    graph: Graph, layer: Layer, inputs: list[Value], weight: np.ndarray, shape: layers.Shape
) -> Value:
    x = inputs[0]
    match layer:
        case layers.Linear():
            return graph("MatMul", graph("Flatten", x), weight.T)
        case layers.Conv():
            return graph(
                "Conv",
                x,
                weight.reshape(layer.outputs, -1, *layer.kernel),
                strides=layer.stride,
                dilations=layer.dilation,
                pads=np.transpose(layer.padding).ravel().tolist(),
                group=layer.groups,
            )
        case layers.Scale():
            return graph("Mul", x, _by_channel(weight[:, 0], shape))
        case layers.Sum():
            signed = zip(inputs, layer.signs, strict=True)
            return graph("Sum", *(each if sign > 0 else graph("Neg", each) for each, sign in signed))
        case layers.Concat():
            return graph("Concat", *inputs, axis=1)
        case layers.Relu():
            return graph("Relu", x)
        case layers.Reshape():
            return graph("Reshape", x, [-1, *layer.shape])
        case layers.MaxPool():
            # The windows may differ in size, as ONNX's own cannot. A short one repeats its cells.
            for axis, spans in ((2, layer.rows), (3, layer.columns)):
                windows = [np.arange(*span) for span in spans]
                cells = [np.resize(each, max(map(len, windows))) for each in windows]
                x = graph("ReduceMax", graph("Gather", x, cells, axis=axis), [axis + 1], keepdims=0)
            return x
        case layers.AveragePool():
            down, across = (
                np.array([[start <= cell < stop for cell in range(side)] for start, stop, _ in spans], float)
                for spans, side in ((layer.rows, shape[1]), (layer.columns, shape[2]))
            )
            return graph("Mul", graph("MatMul", down, graph("MatMul", x, across.T)), layer.factors())
    raise InputError(
        f"a model with a {layer.op} layer cannot be exported; export the one it was imported from"
    )


def _by_channel(numbers: np.ndarray, shape: layers.Shape) -> np.ndarray:
    return numbers.reshape(-1, *[1] * (len(shape) - 1))
