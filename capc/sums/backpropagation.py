"""capc's layers in torch, so that they can be differentiated. A value is (records, *shape).

No layer mixes records: the format has no batch statistics.
"""

from collections.abc import Collection, Mapping
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from capc.models import clear, layers
from capc.models.architecture import Architecture
from capc.models.layers import Layer


def forward(
    architecture: Architecture,
    weights: Mapping[int, Tensor],
    biases: Mapping[int, Tensor],
    x: Tensor,
    watched: Collection[int] = (),
) -> tuple[Tensor, dict[int, tuple[Tensor, Tensor]]]:
    """The logits; and the input and the output of each `watched` layer, from which autograd then records."""
    seen = {}

    def step(at: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
        y = _apply(layer, inputs, weights.get(at, x), biases.get(at, x))
        if at in watched:
            seen[at] = inputs[0].detach(), y.requires_grad_()
        return y

    return clear.walk(architecture, x.reshape(len(x), *architecture.input_shape), step), seen


def patches(layer: Layer, x: Tensor) -> Tensor:
    """(records, groups, positions, inputs and a one): what a layer's weights and bias are multiplied with."""
    flat = functional.pad(x.flatten(1), (0, 2))
    flat[:, -2] = 1
    if not isinstance(layer, layers.Conv):
        return flat[:, None, None, :-1]
    places = _places(layer, x.shape[1:])
    # On a CPU this is several times as fast as `functional.unfold`.
    return flat.index_select(1, places.flatten()).unflatten(1, places.shape)


def _places(layer: layers.Conv, shape: torch.Size) -> Tensor:
    """Where each value of `patches` lies in a flat image that is followed by a one and a zero."""
    one = shape.numel()
    places = _padded(layer, torch.arange(one).reshape(shape), one + 1).unflatten(0, (layer.groups, -1))
    for axis, taps, step, gap in zip((2, 3), layer.kernel, layer.stride, layer.dilation, strict=True):
        places = places.unfold(axis, gap * (taps - 1) + 1, step)[..., ::gap]
    return functional.pad(places.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2), (0, 1), value=one)


def _apply(layer: Layer, inputs: list[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    x = inputs[0]
    by_channel = (-1, *[1] * (x.ndim - 2))
    match layer:
        case layers.Linear():
            return functional.linear(x.flatten(1), weight, bias)
        case layers.Conv():
            kernels = weight.reshape(layer.outputs, -1, *layer.kernel)
            return functional.conv2d(
                _padded(layer, x), kernels, bias, layer.stride, 0, layer.dilation, layer.groups
            )
        case layers.Scale():
            return x * weight.reshape(by_channel) + bias.reshape(by_channel)
        case layers.Sum():
            terms = (sign * each for sign, each in zip(layer.signs, inputs, strict=True))
            return reduce(torch.add, terms, bias.reshape(by_channel))
        case layers.Concat():
            return torch.cat(inputs, 1)
        case layers.Relu():
            return x.relu()
        case layers.Reshape():
            return x.reshape(len(x), *layer.shape)
        case layers.MaxPool():
            for axis, spans in ((2, layer.rows), (3, layer.columns)):
                x = _windows(x, axis, [range(*span) for span in spans])[0].max(axis + 1).values
            return x
        case layers.AveragePool():
            for axis, spans in ((2, layer.rows), (3, layer.columns)):
                values, inside = _windows(x, axis, [range(*span[:2]) for span in spans])
                x = (values * inside).sum(axis + 1)
            return x * torch.tensor(layer.factors(), dtype=x.dtype)
    raise AssertionError(f"a question with a {layer.op} layer is refused before this")


def _padded(layer: layers.Conv, x: Tensor, value: int = 0) -> Tensor:
    rows, columns = layer.padding
    return functional.pad(x, (*columns, *rows), value=value) if any(rows + columns) else x


def _windows(x: Tensor, axis: int, windows: list[range]) -> tuple[Tensor, Tensor]:
    """`axis` becomes (windows, taps). A short window repeats its first value, where the mask is False."""
    start, step, taps = torch.tensor([(each.start, each.step, len(each)) for each in windows]).T[..., None]
    tap = torch.arange(int(taps.max()))
    inside = tap < taps
    values = x.index_select(axis, (start + step * tap * inside).flatten()).unflatten(axis, inside.shape)
    return values, inside.reshape(*inside.shape, *[1] * (3 - axis))
