"""A model's layers in JAX, for SPU to compile. A value is (teachers or 1, queries, *shape)."""

from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn


class Unsupported(Exception):
    pass


def logits(architecture: dict[str, Any], arrays: dict[str, Array], x: Array) -> Array:
    values = [x[None]]
    for at, layer in enumerate(architecture["layers"]):
        y = _unbiased(layer, [values[i] for i in layer["inputs"]], arrays.get(f"{at}.weight"))
        values.append(y + _by_channel(arrays[f"{at}.bias"], y) if f"{at}.bias" in arrays else y)
    return values[-1]


def _by_channel(numbers: Array, like: Array) -> Array:
    return numbers.reshape(len(numbers), 1, -1, *[1] * (like.ndim - 3))


def _unbiased(layer: dict[str, Any], inputs: list[Array], weight: Any) -> Array:
    x = inputs[0]
    match layer["op"]:
        case "linear" if len(x) == 1:
            # One product for the whole stack, so that the shared input is masked once.
            y = x.reshape(x.shape[1], -1) @ weight.reshape(-1, weight.shape[2]).T
            return y.reshape(len(y), len(weight), -1).swapaxes(0, 1)
        case "linear":
            return x.reshape(*x.shape[:2], -1) @ weight.swapaxes(1, 2)
        case "conv" if len(weight) == layer["groups"] == 1 and _is_pointwise(layer):
            return jnp.moveaxis(jnp.moveaxis(x, 2, -1) @ weight[0].T, -1, 2)
        case "conv" if len(weight) == layer["groups"] == 1:
            kernels = weight.reshape(layer["outputs"], -1, *layer["kernel"])
            return lax.conv_general_dilated(
                x[0], kernels, layer["stride"], layer["padding"], rhs_dilation=layer["dilation"]
            )[None]
        case "scale":
            return x * _by_channel(weight, x)
        case "sum":
            return reduce(jnp.add, (y if s > 0 else -y for s, y in zip(layer["signs"], inputs, strict=True)))
        case "concat":
            return jnp.concatenate(inputs, 2)
        case "relu":
            return jnp.maximum(x, 0)
        case "reshape":
            return x.reshape(*x.shape[:2], *layer["shape"])
        case "max_pool":
            return _largest(_largest(x, layer["rows"], 3), layer["columns"], 4)
        case "average_pool":
            for axis, spans in ((3, layer["rows"]), (4, layer["columns"])):
                x = jnp.stack([lax.slice_in_dim(x, a, b, axis=axis).sum(axis) for a, b, _ in spans], axis)
            return x * (1 / np.outer(*(np.array(layer[side])[:, 2] for side in ("rows", "columns"))))
        case "smooth" if layer["function"] == "gelu":
            # The tanh form. PUMA's polynomial pieces were no faster here, and err three times as much.
            return nn.gelu(x)
        case "normalize":
            centred = x - x.mean(layer["axis"] + 2, keepdims=True)
            return centred * lax.rsqrt(
                jnp.square(centred).mean(layer["axis"] + 2, keepdims=True) + layer["epsilon"]
            )
        case "softmax":
            powers = jnp.exp(x - x.max(layer["axis"] + 2, keepdims=True))
            # One reciprocal for a row, where a division would take one for each entry.
            return powers * (1 / powers.sum(layer["axis"] + 2, keepdims=True))
        case "matmul":
            return x @ inputs[1]
        case "transpose":
            return x.transpose(0, 1, *(axis + 2 for axis in layer["order"]))
        case "slice":
            return lax.slice_in_dim(x, *layer["span"], axis=layer["axis"] + 2)
    raise Unsupported(f"SPU's benchmark has no such {layer['op']} layer")


def _is_pointwise(layer: dict[str, Any]) -> bool:
    return layer["kernel"] == layer["stride"] == [1, 1] and not np.any(layer["padding"])


def _largest(x: Array, spans: list[list[int]], axis: int) -> Array:
    windows = [np.arange(*span) for span in spans]
    places = np.stack([np.resize(window, max(map(len, windows))) for window in windows], 1)
    return reduce(jnp.maximum, (_take(x, each.tolist(), axis) for each in places))


def _take(x: Array, places: list[int], axis: int) -> Array:
    """As strided slices, since SPU turns a gather into a loop."""
    parts = []
    while places:
        step, count = max(1, places[1] - places[0]) if places[1:] else 1, 1
        while count < len(places) and places[count] == places[0] + count * step:
            count += 1
        parts.append(lax.slice_in_dim(x, places[0], places[count - 1] + 1, step, axis))
        places = places[count:]
    return jnp.concatenate(parts, axis)
