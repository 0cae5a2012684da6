"""A torch module as a function from rows to logits, for a teacher that is called and not imported."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from capc.models.importers.from_torch import as_function

_HEADS = {"sigmoid": "sigmoid", "sigmoid_": "sigmoid", "_softmax": "softmax", "softmax": "softmax"}
_LEAST = 1e-30


def wrap_module(
    module: nn.Module, labels: int, single_label: bool | None
) -> Callable[[np.ndarray], np.ndarray]:
    """A last sigmoid or softmax is undone, and two classes are matched to the labels, as in an import."""
    function = as_function(module)

    def logits(x: np.ndarray) -> np.ndarray:
        with _LastStep() as last:
            output = function(x)
        if last.head == "sigmoid":
            output = output - 0.5
        elif last.head == "softmax":
            output = np.log(output.clip(_LEAST))
        if last.head == "softmax" and (labels, output.shape[1:]) == (1, (2,)):
            return output[:, 1:] - output[:, :1]
        if single_label and (labels, output.shape[1:]) == (2, (1,)):
            return np.hstack([-output, output])
        return output

    return logits


class _LastStep(TorchDispatchMode):
    """Sees whether the last step that computed anything was a head. Outputs in 0 to 1 would not prove it."""

    head: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        joins_rows = name == "cat" and tuple(args[1:]) in ((), (0,))
        if not (func.is_view or joins_rows or name in ("_to_copy", "clone", "_unsafe_view")):
            self.head = _HEADS.get(name)
        elif (
            self.head == "softmax"
            and func.is_view
            and torch.is_tensor(result)
            and prod(result.shape[1:]) < prod(args[0].shape[1:])
        ):
            # One of two classes is a yes or no. Any other part of a softmax stays a probability.
            self.head = "sigmoid" if args[0].shape[1:] == (2,) else None
        return result
