"""The network that `--model` names: a built-in one, or the user's own."""

from pathlib import Path

import numpy as np
from torch import nn

from capc.errors import InputError
from capc.label_dp.model_file import NETWORKS, shape_of
from capc.learn.networks.supervised import logits_of, seeded
from capc.schema import Schema
from capc.study.methods.networks import new_module
from capc.study.plugins import plugin


def network_named(name: str, schema: Schema, seed: int) -> tuple[str, nn.Module]:
    """With the name that the model file gives it, which has no folder."""
    shape, outputs = shape_of(schema), len(schema.labels)
    if name in NETWORKS:
        with seeded(seed):
            return name, NETWORKS[name](shape, outputs)
    own = plugin(name, Path())
    if own.built_in or own.held:
        raise InputError(f"--model must be {', '.join(NETWORKS)} or file.py:name; got {name!r}")
    module = new_module(own, shape, outputs, seed)
    _check_outputs(module, own.name, shape, outputs)
    return own.name, module


def _check_outputs(module: nn.Module, name: str, shape: tuple[int, ...], outputs: int) -> None:
    try:
        logits_of(module.cpu(), np.zeros((2, *shape), np.float32), outputs, "cpu")
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{name} fails on cases of the shape {shape}: {error}") from None
