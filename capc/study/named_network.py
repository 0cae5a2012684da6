"""The torch module that a name stands for: one of capc's networks, or the user's own."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import nn

from capc.errors import InputError
from capc.learn.networks.supervised import logits_of, seeded
from capc.learn.registry import NETWORKS
from capc.schema import Schema
from capc.study.plugins import Plugin, plugin


def new_module(model: Plugin, input_shape: tuple[int, ...], outputs: int, seed: int) -> nn.Module:
    # Importing a user's file may draw random numbers, or seed them, so it comes first.
    made_already = isinstance(model.target(NETWORKS), nn.Module)
    with seeded(seed):
        module = None if made_already else model.call(NETWORKS, input_shape=input_shape, outputs=outputs)
    if not isinstance(module, nn.Module):
        raise InputError(f"{model.name} must be a class or function that makes a new torch.nn.Module")
    return module


def _named(name: str) -> Plugin:
    model = plugin(name, Path())
    if model.held or (model.built_in and name not in NETWORKS):
        raise InputError(f"`model` must be {', '.join(NETWORKS)} or file.py:name; got {name!r}")
    return model


def network_maker(name: str, seed: int) -> str | Callable[..., nn.Module]:
    """As `simulate` takes its `network`. The user's file is run here, so that a mistake in it shows early."""
    model = _named(name)
    if model.built_in:
        return name
    if isinstance(target := model.target(NETWORKS), nn.Module):
        return target

    def make(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
        return new_module(model, input_shape, outputs, seed % 2**63)

    make.__name__ = model.name
    return make


def network_named(name: str, schema: Schema, seed: int) -> tuple[str, nn.Module]:
    """With the name that the model file gives it, which has no folder."""
    model, shape, outputs = (
        _named(name),
        schema.image_shape or schema.input_shape,
        len(schema.labels),
    )
    module = new_module(model, shape, outputs, seed)
    try:
        if not model.built_in:
            logits_of(module.cpu(), np.zeros((2, *shape), np.float32), outputs, "cpu")
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{model.name} fails on cases of the shape {shape}: {error}") from None
    return model.name, module
