"""The papers' teachers in plain torch, with the parameter names of timm's and torchvision's weights."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn

VOC = Path(__file__).parents[2] / "shared/data/formats/voc"
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def conv(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        steps = (
            [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
            if bottleneck
            else [(inputs, width, 3, stride), (width, width, 3)]
        )
        self.depth = len(steps)
        for i, step in enumerate(steps, 1):
            self.add_module(f"conv{i}", conv(*step))
            self.add_module(f"bn{i}", nn.BatchNorm2d(step[1]))
        self.relu, self.downsample = nn.ReLU(inplace=True), nn.Identity()
        if (inputs, 1) != (self.outputs, stride):
            self.downsample = nn.Sequential(
                conv(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)
            )

    def forward(self, x):
        out = self.bn1(self.conv1(x))
        for i in range(2, self.depth + 1):
            out = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(self.relu(out)))
        out += self.downsample(x)
        return self.relu(out)


def resnet(depth, labels=1000):
    stages, channels = {}, 64
    for i, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        blocks = []
        for j in range(count):
            blocks.append(Residual(channels, 64 << i, 2 if i and not j else 1, bottleneck=depth == 50))
            channels = blocks[-1].outputs
        stages[f"layer{i + 1}"] = nn.Sequential(*blocks)
    return named(
        conv1=conv(3, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
        **stages,
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(channels, labels),
    )


class DenseBlock(nn.ModuleDict):
    def __init__(self, channels, count, growth=32):
        super().__init__()
        for i in range(count):
            self[f"denselayer{i + 1}"] = named(
                norm1=nn.BatchNorm2d(channels + i * growth),
                relu1=nn.ReLU(inplace=True),
                conv1=conv(channels + i * growth, 4 * growth, 1),
                norm2=nn.BatchNorm2d(4 * growth),
                relu2=nn.ReLU(inplace=True),
                conv2=conv(4 * growth, growth, 3),
            )

    def forward(self, x):
        features = [x]
        for layer in self.values():
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet121(labels=1000):
    stages, channels = {}, 64
    for i, count in enumerate((6, 12, 24, 16), 1):
        stages[f"denseblock{i}"] = DenseBlock(channels, count)
        channels += 32 * count
        if i < 4:
            stages[f"transition{i}"] = named(
                norm=nn.BatchNorm2d(channels),
                relu=nn.ReLU(inplace=True),
                conv=conv(channels, channels // 2, 1),
                pool=nn.AvgPool2d(2),
            )
            channels //= 2
    features = named(
        conv0=conv(3, 64, 7, 2),
        norm0=nn.BatchNorm2d(64),
        relu0=nn.ReLU(inplace=True),
        pool0=nn.MaxPool2d(3, 2, 1),
        **stages,
        norm5=nn.BatchNorm2d(channels),
    )
    return named(
        features=features,
        relu=nn.ReLU(inplace=True),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Linear(channels, labels),
    )


def pretrained(module, name):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    module.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    return module.eval()


def photographs():
    """Pascal VOC's, at 224×224 and normalised as for ImageNet."""
    from PIL import Image, ImageOps

    files = {path.name: path for path in sorted(VOC.glob("*/JPEGImages/*.jpg"))}.values()
    images = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)) for path in files])
    return ((images / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION).transpose(0, 3, 1, 2).astype(np.float32)
