"""Fold each run of affine layers into one, in a network on vectors.

A converted pipeline has a layer for each step, and their widths can show how many components, columns or
classes a shard gave. What is left shows only the widths of the query and of the hidden units.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from capc.models import builder, layers
from capc.models.builder import Node
from capc.models.ensemble import Ensemble

_KNOWN = (
    layers.Linear | layers.Scale | layers.Sum | layers.Concat | layers.Reshape | layers.Relu | layers.Smooth
)


class _Affine(NamedTuple):
    """The sum of each matrix times its value, plus the offset."""

    matrices: dict[Node, Any]
    offset: np.ndarray

    @classmethod
    def of(cls, node: Node) -> "_Affine":
        return cls({node: sparse.eye_array(node.shape[0], format="csr")}, np.zeros(node.shape[0]))

    def node(self) -> Node:
        weight = sparse.hstack(list(map(sparse.csr_array, self.matrices.values()))).toarray()
        return builder.linear(builder.concat(list(self.matrices)), weight, self.offset)


def folded(model: Ensemble) -> Ensemble:
    """Any other kind of network stays as it is."""
    layout = model.architecture
    flat = all(shape[0] == size for shape, size in zip(layout.shapes, layout.sizes, strict=True))
    if len(layout.input_shape) > 1 or not flat or not all(isinstance(each, _KNOWN) for each in layout.layers):
        return model
    values = [_Affine.of(Node(layout.input_shape))]
    for at, layer in enumerate(layout.layers):
        inputs, width = [values[i] for i in layer.inputs], layout.sizes[at + 1]
        if isinstance(layer, layers.Relu):
            values.append(_Affine.of(builder.relu(inputs[0].node())))
        elif isinstance(layer, layers.Smooth):
            values.append(_Affine.of(builder.smooth(inputs[0].node(), layer.function)))
        else:
            matrices: dict[Node, Any] = {}
            offset = np.zeros(width) + (model.biases[at][0] if at in model.biases else 0)
            for step, each in zip(_steps(model, at), inputs, strict=True):
                offset += step @ each.offset
                for node, matrix in each.matrices.items():
                    matrices[node] = matrices[node] + step @ matrix if node in matrices else step @ matrix
            values.append(_Affine(matrices, offset))
    return builder.finish(values[-1].node())


def _steps(model: Ensemble, at: int) -> list[Any]:
    """What an affine layer multiplies each of its inputs by."""
    layer, sizes = model.architecture.layers[at], model.architecture.sizes
    if isinstance(layer, layers.Linear):
        return [model.weights[at][0].astype(np.float64)]
    if isinstance(layer, layers.Scale):
        return [sparse.diags_array(model.weights[at][0, :, 0].astype(np.float64))]
    if isinstance(layer, layers.Sum):
        return [sign * sparse.eye_array(sizes[at + 1]) for sign in layer.signs]
    starts = np.cumsum([0, *(sizes[i] for i in layer.inputs)])
    return [
        sparse.eye_array(sizes[at + 1], sizes[i], k=-int(k))
        for i, k in zip(layer.inputs, starts, strict=False)
    ]
