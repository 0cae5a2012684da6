"""Embed one image as what the network's classifier would have seen."""

import inspect
from typing import Any

import torch

from capc.backbones.images import to_colour
from capc.backbones.network import load_network
from capc.backbones.preprocessing import Preprocessing
from capc.backbones.source import Source
from capc.backbones.timm_resnet import load_timm_resnet


class ImageEncoder:
    def __init__(self, source: Source, image_size: int | None) -> None:
        if timm := source.read("config.json").get("pretrained_cfg"):
            self.network = load_timm_resnet(source)
            self._prepare = Preprocessing.from_timm(timm)
        else:
            self.network = load_network(source)
            self._prepare = Preprocessing.from_transformers(source.read("preprocessor_config.json"))
        self._options = {}
        if image_size:
            self._prepare = self._prepare.at(image_size)
            if "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters:
                self._options = {"interpolate_pos_encoding": True}

    def __call__(self, image: Any, device: str) -> torch.Tensor:
        pixels = torch.tensor(self._prepare(to_colour(image))[None], device=device)
        output = self.network(pixel_values=pixels, **self._options)
        states = output.last_hidden_state[0]
        if states.ndim == 3:  # channels, height, width
            pooled = getattr(output, "pooler_output", None)
            return states.mean((1, 2)) if pooled is None else pooled.flatten()
        has_class_token = hasattr(getattr(self.network, "embeddings", None), "cls_token")
        return states[0] if has_class_token else states.mean(0)
