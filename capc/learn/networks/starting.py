"""A user's network as the first model of a job of gradients, which every answerer sees."""

from copy import deepcopy
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn

from capc.errors import InputError
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.models.importers.from_torch import from_torch
from capc.models.layers import Relu, Reshape, Scale, Sum
from capc.sums.network import trainable

_SLOPE, _BOUND = 0.1, 6.0
_LAST_GAIN = 0.1
"""So that the first logits are near zero."""


def starting_model(
    network: Any, input_shape: tuple[int, ...], *, public_weights: bool, seed: int
) -> tuple[Ensemble, list[int]]:
    """The model, on flat rows, and the positions of the layers that are to learn."""
    if isinstance(network, nn.Module):
        model = _traced(network, input_shape)
        frozen = _frozen(network, model, input_shape)
    elif isinstance(network, Ensemble) and len(network) == 1:
        model, frozen = _on_flat_rows(network), set()
    else:
        given = f"{len(network):,} teachers" if isinstance(network, Ensemble) else type(network).__name__
        raise InputError(f'the model must be "linear", "mlp", a torch module or one network; got {given}')
    trained = [at for at in trainable(model.architecture) if at not in frozen]
    if not trained:
        raise InputError("the network has no dense or convolutional layer to train; add or unfreeze one")
    if frozen and not public_weights:
        raise InputError(
            "the network has frozen layers, and their weights would be replaced by random ones; unfreeze "
            "them, or say that its weights are public with `public_weights`"
        )
    return model if public_weights else initialised(model.architecture, seed), trained


def initialised(architecture: Architecture, seed: int) -> Ensemble:
    """It is given no number of the user's, so none can reach an answerer: not even a batch norm's mean.

    The layers that learn get He's weights, and scales do nothing. A ReLU's slope and bound were numbers too,
    so they are told by the layers that `builder.leaky_relu` and `builder.clip` made of them.
    """
    rng, layers, learning = np.random.default_rng(seed), architecture.layers, trainable(architecture)
    weights = {at: np.ones((1, *shape), np.float32) for at, shape in architecture.weight_shapes.items()}
    biases = {at: np.zeros((1, size), np.float32) for at, size in architecture.bias_sizes.items()}
    for at in learning:
        deviation = np.sqrt(2 / weights[at].shape[2]) * (_LAST_GAIN if at == learning[-1] else 1)
        weights[at] = rng.normal(0, deviation, weights[at].shape).astype(np.float32)

    made = dict(enumerate(layers, 1))
    for value, layer in made.items():
        if isinstance(layer, Sum) and layer.signs == (1, -1) and isinstance(made.get(layer.inputs[1]), Relu):
            (bent,) = made[layer.inputs[1]].inputs
            if bent == layer.inputs[0]:  # x − relu(x), which the slope then scales
                for at, later in enumerate(layers):
                    if isinstance(later, Scale) and later.inputs == (value,):
                        weights[at][:] = _SLOPE
            elif isinstance(shift := made.get(bent), Sum) and shift.signs == (1,):  # … − relu(x − bound)
                biases[bent - 1][:] = -_BOUND
    return Ensemble(architecture, weights, biases)


def _traced(module: nn.Module, input_shape: tuple[int, ...]) -> Ensemble:
    try:
        return _on_flat_rows(from_torch(module, input_shape))
    except InputError as error:
        if len(input_shape) > 1 or "fails on inputs" not in str(error):
            raise
        raise InputError(f"{error}. For images, start it with torch.nn.Unflatten.") from None


def _frozen(module: nn.Module, model: Ensemble, input_shape: tuple[int, ...]) -> set[int]:
    """The trace keeps no names, so these are the layers that stay as they were when all else moves."""
    if all(each.requires_grad for each in module.parameters()):
        return set()
    moved = deepcopy(module)
    for each in moved.parameters():
        if each.requires_grad and each.ndim > 1:
            each.data += torch.finfo(each.dtype).eps ** 0.5 * (each.data.abs() + 0.01)
    other = _traced(moved, input_shape)
    return {
        at for at in trainable(model.architecture) if np.array_equal(model.weights[at], other.weights[at])
    }


def _on_flat_rows(model: Ensemble) -> Ensemble:
    """Without anything else that its file said, such as whose records it saw."""
    shape = model.architecture.input_shape
    if len(shape) == 1:
        return Ensemble(model.architecture, model.weights, model.biases)
    layers = [
        layer.model_copy(update={"inputs": tuple(i + 1 for i in layer.inputs)})
        for layer in model.architecture.layers
    ]
    return Ensemble(
        Architecture(input_shape=(prod(shape),), layers=(Reshape(inputs=(0,), shape=shape), *layers)),
        {at + 1: each for at, each in model.weights.items()},
        {at + 1: each for at, each in model.biases.items()},
    )
