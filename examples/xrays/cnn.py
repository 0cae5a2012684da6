from torch import nn


class XrayNet(nn.Sequential):
    def __init__(self, input_shape, outputs, width=8):
        super().__init__(
            nn.Conv2d(input_shape[0], width, 5, stride=2, padding=2),
            nn.GroupNorm(1, width),
            nn.GELU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(7),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, outputs),
        )
