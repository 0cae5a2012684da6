"""A network for small images with very few weights to learn, which is what noisy gradients need."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from capc.errors import InputError
from capc.learn.networks.whitening import whitened

_DIRECTIONS, _REACH, _GRID = 6, 3, 6


class EdgeStrengths(nn.Module):
    """How strong the edges of each direction are, in each square of a grid. Nothing in it is learned."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        offsets = torch.arange(-_REACH, _REACH + 1.0)
        down, right = torch.meshgrid(offsets, offsets, indexing="ij")
        angles = (torch.arange(_DIRECTIONS) * math.pi / _DIRECTIONS)[:, None, None]
        # Derivatives of a Gaussian.
        filters = (right * angles.cos() + down * angles.sin()) * (-(down**2 + right**2) / 3).exp()
        self.register_buffer("filters", (filters / filters[0].abs().sum())[:, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        planes = functional.pad(images.flatten(0, 1)[:, None], [_REACH] * 4, mode="replicate")
        slopes = functional.conv2d(planes, self.filters, stride=2)
        strengths = functional.adaptive_avg_pool2d(torch.cat([slopes, -slopes], 1).relu(), _GRID)
        roots = strengths.reshape(len(images), -1).sqrt()
        return functional.layer_norm(roots, roots.shape[1:])


def edges(input_shape: tuple[int, ...], outputs: int, *, components: int = 64) -> nn.Module:
    """Logistic regression on the main directions of fixed edge detectors."""
    if len(input_shape) != 3:
        raise InputError('the model "edges" needs images, with no backbone')
    strengths = input_shape[0] * 2 * _DIRECTIONS * _GRID**2
    return nn.Sequential(EdgeStrengths(), *whitened((strengths,), outputs, components=components))
