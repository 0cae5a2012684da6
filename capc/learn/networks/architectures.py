"""The torch networks that studies know by name. Each maps a batch of cases to one logit for each label."""

import math

import torch
from torch import nn

from capc.errors import InputError
from capc.learn.settings import check_count


def logistic(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Logistic regression, from zero."""
    layer = nn.Linear(math.prod(input_shape), outputs)
    nn.init.normal_(layer.weight, std=1e-3)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layer)


def dense(input_shape: tuple[int, ...], outputs: int, *, hidden: int = 64) -> nn.Module:
    """One hidden layer."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(input_shape), hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )


def cnn(
    input_shape: tuple[int, ...],
    outputs: int,
    *,
    channels: int = 16,
    hidden: int = 64,
    normalise: bool = False,
) -> nn.Module:
    """Two convolutions with pooling, and one hidden layer. `normalise` adds batch normalisation."""
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise InputError('the model "cnn" needs images of 4 × 4 pixels or more, with no backbone')
    colours, height, width = input_shape
    layers: list[nn.Module] = []
    for narrow, wide in ((colours, channels), (channels, 2 * channels)):
        layers += [nn.Conv2d(narrow, wide, 5, padding=2), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(wide), nn.ReLU()] if normalise else [nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(2 * channels * (height // 4) * (width // 4), hidden)]
    layers += [nn.BatchNorm1d(hidden), nn.ReLU()] if normalise else [nn.ReLU()]
    network = nn.Sequential(*layers, nn.Linear(hidden, outputs))
    # On a CPU, normalisation is much faster in this layout.
    return network.to(memory_format=torch.channels_last) if normalise else network  # type: ignore[call-overload]


def strided(
    input_shape: tuple[int, ...], outputs: int, *, channels: int = 16, depth: int = 3, normalise: bool = True
) -> nn.Module:
    """Each convolution halves the sides and doubles the channels, so training and voting are cheap."""
    check_count("channels", channels, least=1)
    check_count("depth", depth, least=1)
    if len(input_shape) != 3:
        raise InputError('the model "strided" needs images, with no backbone')
    width, *sides = input_shape
    layers: list[nn.Module] = []
    for level in range(depth):
        size, wider = 3 if level else 5, channels << level
        layers.append(nn.Conv2d(width, wider, size, stride=2, padding=size // 2))
        layers += [nn.BatchNorm2d(wider), nn.ReLU()] if normalise else [nn.ReLU()]
        width, sides = wider, [-(-side // 2) for side in sides]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * math.prod(sides), outputs))
