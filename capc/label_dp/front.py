"""A model's fixed first layers see only public features, so they run once and not at every step."""

import torch
from torch import Tensor, nn

from capc.learn.whitening import Whitening

_ROWS_AT_ONCE = 256


def split_front(model: nn.Module) -> tuple[nn.Sequential, nn.Module]:
    """The layers before the first that learns or drops out, and the rest. Both share the model's weights."""
    if type(model) is not nn.Sequential:
        return nn.Sequential(), model
    at = next((at for at, layer in enumerate(model) if not _is_fixed(layer)), 0)
    return nn.Sequential(*list(model)[:at]), nn.Sequential(*list(model)[at:])


def through(front: nn.Sequential, x: Tensor) -> Tensor:
    """On the way, it fits any `Whitening` that is new."""
    with torch.no_grad():
        for layer in front.eval():
            if isinstance(layer, Whitening):
                layer.fit(x)
            x = torch.cat([layer(part) for part in x.split(_ROWS_AT_ONCE)])
    return x


def _is_fixed(layer: nn.Module) -> bool:
    drops_out = any("Dropout" in type(each).__name__ for each in layer.modules())
    return not drops_out and not any(each.requires_grad for each in layer.parameters())
