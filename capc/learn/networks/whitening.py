"""A fixed layer that label-private training fits to the features, which are public there."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_LENGTH = 4.0


class Whitening(nn.Module):
    """The main directions, evened out and brought to one length. Until it is fitted, random directions."""

    centre: Tensor
    axes: Tensor
    fitted: Tensor

    def __init__(self, inputs: int, components: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("axes", torch.randn(inputs, min(inputs, components)))
        self.register_buffer("fitted", torch.tensor(False))

    def fit(self, x: Tensor) -> None:
        """Only once: what was trained on these directions would be lost."""
        if self.fitted:
            return
        self.centre = x.mean(0)
        variances, axes = torch.linalg.eigh(((x - self.centre).T @ (x - self.centre)).cpu().double())
        variances, axes = variances.flip(0)[: self.axes.shape[1]], axes.flip(1)[:, : self.axes.shape[1]]
        # Not all the way, which would blow up the weak directions' noise.
        self.axes = (axes / (variances / variances[0]).nan_to_num(1).clamp(min=1e-4) ** 0.4).to(x)
        self.fitted.fill_(True)

    def forward(self, x: Tensor) -> Tensor:
        return _LENGTH * functional.normalize((x - self.centre) @ self.axes)


def whitened(input_shape: tuple[int, ...], outputs: int, *, components: int = 64) -> nn.Sequential:
    """Logistic regression on the main directions. Few weights take in little noise."""
    whitening = Whitening(math.prod(input_shape), components)
    layer = nn.Linear(whitening.axes.shape[1], outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), whitening, layer)
