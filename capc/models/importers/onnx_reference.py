"""Run an ONNX graph as it stands, for the check at import."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from capc.models.importers.onnx_operators import rounds_up, window


def as_function(model: Any, query: str, dtype: Any, rows: int) -> Callable[[np.ndarray], np.ndarray]:
    """`rows` is the graph's fixed batch, or 0."""
    evaluator = ReferenceEvaluator(model, new_ops=[BatchNormalization, *_POOLS])

    def run(x: np.ndarray) -> np.ndarray:
        size = rows or len(x)
        batches = np.resize(x, (-(-len(x) // size), size, *x.shape[1:])).astype(dtype)
        return np.concatenate([evaluator.run(None, {query: each})[0] for each in batches])[: len(x)]

    return run


class BatchNormalization(OpRun):
    """Before opset 14, onnx's own mixes the batch's statistics in."""

    def _run(self, x: np.ndarray, *statistics: np.ndarray, epsilon: float = 1e-5, **_: Any) -> Any:
        weight, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in statistics)
        return (((x - mean) / np.sqrt(variance + epsilon) * weight + bias).astype(x.dtype),)


class _FastPool(OpRun):
    """onnx's own pools visit each window in Python, which is too slow for images."""

    def _run(self, x: np.ndarray, **given: Any) -> Any:
        reduce = np.nanmax if self.onnx_node.op_type == "MaxPool" else np.nanmean
        return (reduce(_windows(x, 0 if given.get("count_include_pad") else np.nan, given), -1),)


# onnx finds the class of an operator by its name.
_POOLS = [type(name, (_FastPool,), {}) for name in ("MaxPool", "AveragePool")]


def _windows(x: np.ndarray, fill: float, given: dict[str, Any]) -> np.ndarray:
    """Each window along a last axis, with NaN for what does not count."""
    kernel, sides = given["kernel_shape"], x.shape[2:]
    stride, padding, dilation = window(sides, kernel, given)
    x = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)
    for axis, (side, taps, step, zeros, gap) in enumerate(
        zip(sides, kernel, stride, padding, dilation, strict=True), 2
    ):
        overhang = [(0, (step - 1) * (i == axis and rounds_up(given))) for i in range(x.ndim)]
        x = sliding_window_view(np.pad(x, overhang, constant_values=np.nan), gap * (taps - 1) + 1, axis)
        x = x[..., ::gap][*[slice(None)] * axis, : side + zeros[0] if rounds_up(given) else None : step]
    return x.reshape(*x.shape[: 2 + len(sides)], -1)
