"""The torch networks that studies know by name. Each maps a batch of cases to one logit for each label."""

import math

from torch import nn

from capc.errors import InputError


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


def cnn(input_shape: tuple[int, ...], outputs: int, *, channels: int = 16, hidden: int = 64) -> nn.Module:
    """Two convolutions with pooling, and one hidden layer."""
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise InputError('the model "cnn" needs images of 4 × 4 pixels or more, with no backbone')
    colours, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(colours, channels, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(channels, 2 * channels, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * channels * (height // 4) * (width // 4), hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )
