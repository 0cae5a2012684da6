"""The small CNN of the DP-SGD literature, with 26,010 weights on MNIST."""

from torch import Tensor, nn


class Standardised(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - 0.13) / 0.31


def small_cnn(outputs: int) -> nn.Module:
    return nn.Sequential(
        Standardised(),
        nn.Conv2d(1, 16, 8, stride=2, padding=2),
        nn.Tanh(),
        nn.AvgPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.Tanh(),
        nn.AvgPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, outputs),
    )
