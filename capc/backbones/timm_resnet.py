"""Run timm's plain ResNets as transformers' ResNetModel, which is the same network under other names."""

import re
from typing import Any

from safetensors.torch import load_file
from transformers import ResNetConfig, ResNetModel

from capc.backbones.source import Source

_DEPTHS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
_PARTS = {"conv": "convolution", "bn": "normalization"}
_SHORTCUT = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}


def load_timm_resnet(source: Source) -> Any:
    architecture = source.read("config.json").get("architecture")
    if architecture not in _DEPTHS:
        raise source.unusable(
            f"of timm's models, capc runs {', '.join(_DEPTHS)}", "Choose one in transformers' format."
        )
    block, depths = _DEPTHS[architecture]
    widths = [(64 if block == "basic" else 256) << stage for stage in range(4)]
    network = ResNetModel(ResNetConfig(layer_type=block, depths=depths, hidden_sizes=widths))
    weights = load_file(source.folder / "model.safetensors")
    network.load_state_dict({_rename(key): w for key, w in weights.items() if not key.startswith("fc.")})
    return network.eval()


def _rename(key: str) -> str:
    if stem := re.fullmatch(r"(conv|bn)1\.(\w+)", key):
        return f"embedder.embedder.{_PARTS[stem[1]]}.{stem[2]}"
    if inner := re.fullmatch(r"layer(\d)\.(\d+)\.(?:(conv|bn)(\d)|(downsample\.[01]))\.(\w+)", key):
        stage, block, part, step, shortcut, name = inner.groups()
        place = _SHORTCUT[shortcut] if shortcut else f"layer.{int(step) - 1}.{_PARTS[part]}"
        return f"encoder.stages.{int(stage) - 1}.layers.{block}.{place}.{name}"
    return key
