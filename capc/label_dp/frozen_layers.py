"""A model's fixed first layers see only public features, so they run once and not at every step."""

import torch
from torch import Tensor, nn

from capc.errors import InputError
from capc.learn.networks.whitening import Whitening

_ROWS_AT_ONCE = 256


def split_frozen(model: nn.Module) -> tuple[nn.Sequential, nn.Module]:
    """The first layers that neither learn nor draw, and the rest. Both share the model's weights."""
    layers = _chain(model)
    at = next((at for at, layer in enumerate(layers) if not _is_fixed(layer)), 0)
    rest = nn.Sequential(*layers[at:])
    if any(isinstance(each, Whitening) and not each.fitted for each in rest.modules()):
        raise InputError("a Whitening layer must follow only fixed layers, in an nn.Sequential")
    return nn.Sequential(*layers[:at]), rest


def _chain(model: nn.Module) -> list[nn.Module]:
    return [each for part in model for each in _chain(part)] if type(model) is nn.Sequential else [model]


def run_frozen(frozen: nn.Sequential, x: Tensor) -> Tensor:
    """On the way, it fits any `Whitening` that is new."""
    with torch.no_grad():
        for layer in frozen.eval():
            if isinstance(layer, Whitening):
                layer.fit(x)
            x = torch.cat([layer(part) for part in x.split(_ROWS_AT_ONCE)])
    return x


def _is_fixed(layer: nn.Module) -> bool:
    """A layer of the user's own might augment, so only those that are known count."""
    leaves = [each for each in layer.modules() if not any(True for _ in each.children())]
    known = all(
        type(each).__module__.startswith(("torch.nn.", "capc."))
        and not isinstance(each, nn.RNNBase | nn.RReLU)
        and "Dropout" not in type(each).__name__
        for each in leaves
    )
    return known and not any(each.requires_grad for each in layer.parameters())
