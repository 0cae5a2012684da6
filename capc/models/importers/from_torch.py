"""Turn a torch module into an ensemble of one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from capc.errors import InputError
from capc.models.ensemble import Ensemble
from capc.models.importers.imported import TOLERANCE, Imported, finish, refusal, verify
from capc.models.importers.torch_trace import Trace

_TRACED_ROWS = 2  # with one, a step that mixes rows would look harmless


def from_torch(module: nn.Module, input_shape: Sequence[int]) -> Ensemble:
    """The module's logits, as it computes them in evaluation mode. A last sigmoid or softmax is dropped."""
    return read_torch(module, input_shape).ensemble


def read_torch(module: nn.Module, input_shape: Sequence[int], input_bound: float = 4.0) -> Imported:
    name, shape = type(module).__name__, tuple(input_shape)
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch module, and got {name}")
    x = _tensor(module, np.random.default_rng(0).uniform(-1, 1, (_TRACED_ROWS, *shape)))
    trace = Trace(x)
    with _failures(name, shape), _evaluating(module), trace.watching(module):
        output = module(x)
    output = _logits(output)
    value = trace.value(output) if trace.follows(output) else None
    if trace.problems:
        raise refusal(name, (f"{place}: {problem}" for place, problem in trace.problems.items()))
    if value is None:
        raise InputError(f"{name} must return logits that are computed from its input")
    imported = finish(value)
    del trace
    with _failures(name, shape):
        verify(name, imported, as_function(module), input_bound, max(TOLERANCE, 8 * torch.finfo(x.dtype).eps))
    return imported


def as_function(module: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    """The module in evaluation mode, on numpy arrays."""

    def run(x: np.ndarray) -> np.ndarray:
        with _evaluating(module):
            return _logits(module(_tensor(module, x))).float().cpu().numpy()

    return run


def _tensor(module: nn.Module, x: np.ndarray) -> torch.Tensor:
    own = (each for each in chain(module.parameters(), module.buffers()) if each.is_floating_point())
    like = next(own, torch.zeros(0))
    return torch.tensor(x, dtype=like.dtype, device=like.device)


def _logits(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    if isinstance(output, tuple | list) and len(output) == 1:
        (output,) = output
    if not isinstance(output, torch.Tensor):
        raise InputError("the module must return one tensor of logits; wrap it in one that picks them")
    return output


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


@contextmanager
def _failures(name: str, shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} fails on inputs of the shape {shape}: {error}") from None
