"""Turn a torch module into an ensemble of one, by tracing its forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import fx, nn

from capc.errors import InputError
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.models.fixed_point import probes
from capc.models.layers import Layer, Linear, Relu

_RELUS = {nn.ReLU, torch.relu, nn.functional.relu, "relu"}
_NOTHING = {nn.Identity, nn.Dropout, nn.Flatten, torch.flatten, "flatten"}


def from_torch(module: nn.Module, input_shape: tuple[int, ...]) -> Ensemble:
    if not isinstance(module, nn.Module):
        raise InputError(
            f"a teacher must be a torch module or a capc.Ensemble, not {type(module).__name__}; "
            "any callable will do where the queries are public"
        )
    x = probes(input_shape, 1.0)
    try:
        # First, since pruning and weight normalisation refresh their weights in the forward pass.
        expected = as_function(module)(x)
    except Exception as error:
        raise InputError(
            f"{type(module).__name__} fails on inputs of the shape {input_shape}: {error}"
        ) from None
    with _evaluating(module):
        ensemble = _trace(module, input_shape)
    logits = ensemble.logits(x)[0]
    if logits.shape != expected.shape or np.abs(logits - expected).max() > 1e-3 * np.abs(expected).max():
        raise InputError(
            f"{type(module).__name__} computes something other than its chain of layers; "
            "remove its hooks, and return the last layer's output"
        )
    return ensemble


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def as_function(module: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    """The module in evaluation mode, on numpy arrays."""

    def run(x: np.ndarray) -> np.ndarray:
        with _evaluating(module), torch.no_grad():
            return module(torch.tensor(x).to(next(module.parameters(), torch.zeros(0)))).float().cpu().numpy()

    return run


def _trace(module: nn.Module, input_shape: tuple[int, ...]) -> Ensemble:
    # The tracer looks inside its root, even where that is a single layer.
    root = nn.Sequential(module)
    try:
        graph = fx.symbolic_trace(root).graph
    except Exception as error:
        raise InputError(f"cannot trace {type(module).__name__}'s forward pass: {error}") from None
    layers: list[Layer] = []
    weights, biases, refused = {}, {}, []
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        part = root.get_submodule(node.target) if node.op == "call_module" else node.target
        kind = type(part) if isinstance(part, nn.Module) else part
        if node.all_input_nodes != [node.prev] or kind not in {nn.Linear, *_RELUS, *_NOTHING}:
            refused.append(f"{node.name} ({getattr(kind, '__name__', kind)})")
        elif isinstance(part, nn.Linear):
            bias = torch.zeros(part.out_features) if part.bias is None else part.bias
            weights[len(layers)], biases[len(layers)] = _array(part.weight), _array(bias)
            layers.append(Linear(inputs=(len(layers),), outputs=part.out_features))
        elif kind in _RELUS:
            layers.append(Relu(inputs=(len(layers),)))
    if refused or not layers or not isinstance(layers[-1], Linear):
        raise InputError(
            "a teacher must be a chain of Linear, ReLU, Flatten and Dropout that ends in Linear"
            + (f"; remove {', '.join(refused)}" if refused else "")
        )
    return Ensemble(Architecture(input_shape=input_shape, layers=tuple(layers)), weights, biases)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()[None].copy()
