"""What the models of the transformers library and of torchxrayvision need before they can be traced."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from capc.errors import InputError


def call(module: nn.Module, x: torch.Tensor) -> Any:
    """A text model of transformers gets the mask that its tokenizer would have made."""
    padding = getattr(getattr(module, "config", None), "pad_token_id", None)
    if x.is_floating_point() or padding is None or not _takes_mask(module):
        return module(x)
    return module(x, attention_mask=x != padding)


@contextmanager
def added_masks(module: nn.Module) -> Iterator[None]:
    """transformers branches on a mask of ones and zeros, but adds one of four axes to the scores as it is."""

    def hook(part: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        mask = kwargs.get("attention_mask")
        if mask is None or mask.ndim != 2:
            return None
        scores = torch.where(mask[:, None, None] == 0, -torch.inf, 0.0).to(next(part.parameters()).dtype)
        return args, kwargs | {"attention_mask": scores}

    with ExitStack() as stack:
        for part in filter(_takes_mask, module.modules()):
            stack.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
        yield


@contextmanager
def plain_x_rays(module: nn.Module) -> Iterator[bool]:
    """torchxrayvision's models branch on their inputs' range and on their outputs. Here they do not.

    `op_threshs` bends each probability so that its threshold lies at a half, and a shift of the logit gives
    the same decisions. Yields whether there was such a shift.
    """
    with ExitStack() as stack:
        shifted = False
        for part in module.modules():
            if not _is_from(part, "torchxrayvision"):
                continue
            if (side := getattr(part, "input_resolution", None)) is not None:
                stack.callback(setattr, part, "input_resolution", side)
                del part.input_resolution
                stack.enter_context(part.register_forward_pre_hook(partial(_resized, side)))
            if (thresholds := getattr(part, "op_threshs", None)) is not None:
                if getattr(part, "apply_sigmoid", False):
                    raise InputError(
                        f"{type(part).__name__} has both `apply_sigmoid` and `op_threshs`, and older "
                        "releases of torchxrayvision then take two sigmoids; set apply_sigmoid to False"
                    )
                stack.callback(setattr, part, "op_threshs", thresholds)
                setattr(part, "op_threshs", None)  # noqa: B010 (torch's types allow no None)
                stack.enter_context(part.register_forward_hook(partial(_shifted, thresholds), prepend=True))
                shifted = True
        yield shifted


def _resized(side: int, _: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    (x,) = args
    fits = x.shape[2:] == (side, side)
    return x if fits else nn.functional.interpolate(x, (side, side), mode="bilinear", antialias=True)


def _shifted(thresholds: torch.Tensor, _: nn.Module, __: Any, logits: torch.Tensor) -> torch.Tensor:
    """A label with no threshold was never trained, and its probability is never above a half."""
    thresholds = thresholds.to(logits.device)
    return torch.sigmoid(logits * ~thresholds.isnan() - thresholds.logit().nan_to_num(1.0))


def _takes_mask(module: nn.Module) -> bool:
    return (
        _is_from(module, "transformers.modeling_utils")
        and "attention_mask" in inspect.signature(module.forward).parameters
    )


def _is_from(module: nn.Module, library: str) -> bool:
    return any(kind.__module__.startswith(library) for kind in type(module).__mro__)
