"""Run a torch module in full precision on the CPU.

A GPU convolves in TF32 by default, which keeps 10 bits. Beside that, a right import of a ResNet looks wrong.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn


@contextmanager
def full_precision(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or a copy if it is on a GPU or in half precision. The caller's own is never changed."""
    # Through oneDNN, `set_float32_matmul_precision` lowers a CPU's precision too.
    onednn: Any = torch.backends.mkldnn
    before, onednn.enabled = onednn.enabled, False
    try:
        with torch.autocast("cpu", enabled=False):
            yield _on_the_cpu(module.module if isinstance(module, nn.DataParallel) else module)
    finally:
        onednn.enabled = before


def _on_the_cpu(module: nn.Module) -> nn.Module:
    # `to` would miss the tensors that are plain attributes.
    plain = (each for part in module.modules() for each in vars(part).values() if torch.is_tensor(each))
    moved: dict[int, Any] = {}
    for tensor in chain(module.parameters(), module.buffers(), plain):
        half = tensor.is_floating_point() and tensor.element_size() < 4
        if half or not tensor.is_cpu:
            there = tensor.detach().to("cpu", torch.float32 if half else None)
            moved[id(tensor)] = nn.Parameter(there, False) if isinstance(tensor, nn.Parameter) else there
        elif not tensor.is_leaf:
            # As `weight_norm` leaves one. It cannot be copied.
            moved.setdefault(id(tensor), tensor)
    if all(id(each) == at for at, each in moved.items()):
        return module
    # TorchScript copies its tensors by itself.
    copied = copy.deepcopy(module, moved)
    return copied.to("cpu", torch.float32) if isinstance(copied, torch.jit.ScriptModule) else copied
