"""Sums of per-row gradients, each clipped over all parameters and labels at once, by Opacus."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor, nn

from capc.errors import InputError
from capc.extras import require

RowLosses = Callable[[Tensor], Tensor]  # from logits (rows, labels) to losses (rows,)

_ADVICE = (
    "DP-SGD needs a model that treats each row alone and uses each layer once, by calling it. "
    "Use GroupNorm for BatchNorm, or freeze that layer; opacus.validators.ModuleValidator.fix converts most."
)


def _import_opacus() -> ModuleType:
    """Its import calls logging.basicConfig, which would void the user's own call. A handler stops that."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        return require("opacus", extra="baselines", purpose="DP-SGD")
    finally:
        logging.root.removeHandler(placeholder)


@contextmanager
def _quiet_hooks() -> Iterator[None]:
    """torch warns of Opacus's hook on a first layer, whose inputs need no gradient."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        yield


class Clipper:
    """Works on a copy of the model, so the caller's gets no hooks and keeps its mode and device."""

    def __init__(self, model: nn.Module, *, inputs: int, labels: int, clip_norm: float, device: str) -> None:
        opacus = _import_opacus()
        self.model = copy.deepcopy(model).to(device)
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        if not self.parameters:
            raise InputError("The model has no trainable parameter. Unfreeze at least its last layer.")
        self._set_modes()
        # Only Linear layers have their norms without the per-row gradients, which take memory.
        layers = [layer for layer in self.model.modules() if list(layer.parameters(recurse=False))]
        self.rows_at_once = 8192 if all(type(layer) is nn.Linear for layer in layers) else 128
        try:
            self._opacus = opacus.grad_sample.GradSampleModuleFastGradientClipping(
                self.model, loss_reduction="sum", max_grad_norm=clip_norm
            )
            self._check(inputs, labels, device)
        except InputError:
            raise
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise InputError(
                f"Opacus cannot train this model on float32 rows of {inputs} inputs ({error}). {_ADVICE}"
            ) from error

    @_quiet_hooks()
    def add(self, x: Tensor, losses_of: RowLosses) -> None:
        """Add these rows' clipped gradients to the parameters' `grad`."""
        losses = self._measure(x, losses_of)
        (losses * self._opacus.get_clipping_coef()).sum().backward()

    def _measure(self, x: Tensor, losses_of: RowLosses) -> Tensor:
        """The losses, after a backward pass in which Opacus notes each row's gradient norm."""
        self._opacus.enable_hooks()
        losses = losses_of(self.model(x))
        torch.autograd.grad(losses.sum(), self.parameters, retain_graph=True)
        self._opacus.disable_hooks()
        return losses

    def _set_modes(self) -> None:
        for name, layer in self.model.named_modules():
            # Opacus watches only layers in training mode. The rest must not learn statistics unnoised.
            layer.training = any(p.requires_grad for p in layer.parameters(recurse=False))
            if layer.training and list(layer.buffers()):
                raise InputError(
                    f"The trainable layer {name or 'model'} ({type(layer).__name__}) has buffers, "
                    f"which could learn from the records without noise. {_ADVICE}"
                )
            # Backward hooks forbid changing a layer's output in place.
            if "inplace" in vars(layer):
                vars(layer)["inplace"] = False

    @_quiet_hooks()
    def _check(self, inputs: int, labels: int, device: str) -> None:
        """Compare with autograd on made-up rows: Opacus misses rows that mix and weights used on the side."""
        generator = torch.Generator().manual_seed(0)
        x, pull = (torch.randn(3, width, generator=generator).to(device) for width in (inputs, labels))
        self._opacus.disable_hooks()
        if (shape := tuple(self.model(x).shape)) != pull.shape:
            raise InputError(f"The model must give {labels} logits a row, but gave shape {shape} for 3 rows.")
        alone = []
        for row in range(len(x)):
            gradients = torch.autograd.grad((self.model(x[row, None]) * pull[row]).sum(), self.parameters)
            alone.append(torch.cat([gradient.flatten() for gradient in gradients]).norm())
        self._measure(x, lambda logits: (logits * pull).sum(1))
        if not torch.allclose(self._opacus.get_norm_sample(), torch.stack(alone), rtol=5e-3):
            raise InputError(f"Opacus gets this model's per-row gradients wrong. {_ADVICE}")
