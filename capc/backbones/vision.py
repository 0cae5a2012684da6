"""Embed one image as the network's pooled features, which are what its classifier would have seen."""

import inspect
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, AutoModelForImageClassification

from capc.backbones.images import to_colour
from capc.backbones.network import UNUSED_POOLER, load_network
from capc.backbones.preprocessing import Preprocessing
from capc.backbones.processor import Processor
from capc.backbones.source import Source
from capc.backbones.timm_resnet import load_timm_resnet
from capc.schema import Recipe

_HEADS = ("fc", "classifier", "head")  # the library's names for a classifier's last layer
# A norm starts as ones and zeros, so every party fills in the same one.
_MAY_LACK = (*UNUSED_POOLER, "pooler.layernorm.", *(f"{name}." for name in _HEADS))


class ImageEncoder:
    samples = tuple(np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8))
    """Made-up records."""

    def __init__(self, source: Source, image_size: int | None, recipe: Recipe) -> None:
        self._source, self._recipe, self._head = source, recipe, None
        self._prepare: Preprocessing | Processor
        if timm := source.read("config.json").get("pretrained_cfg"):
            self.network = load_timm_resnet(source)
            if recipe > 1:
                _check_timm(source)
            self._prepare = Preprocessing.from_timm(timm, recipe)
        elif recipe == 1:
            self.network = load_network(source)
            self._prepare = Preprocessing.from_transformers(source.read("preprocessor_config.json"))
        else:
            self.network = self._load()
            self._prepare = Processor(source, image_size)
        self._options = {}
        if image_size:
            if isinstance(self._prepare, Preprocessing):
                self._prepare = self._prepare.at(image_size)
            # A classifier hands its arguments on to the network inside it.
            inside = self.network.children() if self._head is not None else ()
            forwards = [each.forward for each in (self.network, *inside)]
            if any("interpolate_pos_encoding" in inspect.signature(each).parameters for each in forwards):
                self._options = {"interpolate_pos_encoding": True}

    def __call__(self, image: Any, device: str) -> torch.Tensor:
        prepared = self._prepare(to_colour(image))
        inputs = prepared if isinstance(prepared, dict) else {"pixel_values": torch.tensor(prepared[None])}
        if self.network.config.model_type == "vit_mae":
            inputs["noise"] = self._patch_order(inputs["pixel_values"])
        arguments = {name: value.to(device) for name, value in inputs.items()} | self._options
        if self._head is not None:
            return self._classifier_features(arguments)
        output = self.network(**arguments)
        return self._first_features(output) if self._recipe == 1 else self._features(output)

    def _load(self) -> Any:
        config = self._source.read("config.json")
        if any(name.endswith("ForImageClassification") for name in config.get("architectures") or ()):
            # Some networks leave their last norm and their pooling to the classifier.
            network = load_network(self._source, AutoModelForImageClassification, may_lack=_MAY_LACK)
            self._head = next(getattr(network, name) for name in _HEADS if hasattr(network, name))
            return network
        options: dict[str, dict[str, Any]] = {
            "vit_mae": {"mask_ratio": 0.0},
            "data2vec-vision": {"add_pooling_layer": True},
        }
        return load_network(self._source, may_lack=_MAY_LACK, **options.get(config.get("model_type"), {}))

    def _patch_order(self, pixels: torch.Tensor) -> torch.Tensor:
        """ViT-MAE keeps the patches of least noise, which it would draw anew for each image."""
        rows, columns = np.array(pixels.shape[-2:]) // self.network.config.patch_size
        # Recipe 1 drops most patches, so those that it keeps must be spread over the image.
        return torch.rand(1, int(rows * columns), generator=torch.Generator().manual_seed(0))

    def _classifier_features(self, arguments: dict[str, Any]) -> torch.Tensor:
        pooled: list[torch.Tensor | None] = []
        assert self._head is not None
        with (
            self.network.base_model.register_forward_hook(
                lambda _, __, output: pooled.append(getattr(output, "pooler_output", None))
            ),
            self._head.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0])),
        ):
            self.network(**arguments)
        return next(each for each in pooled if each is not None).flatten()

    def _features(self, output: Any) -> torch.Tensor:
        pooled = getattr(output, "pooler_output", None)
        # A dense pooler is seldom trained, and no classifier reads it.
        if pooled is not None and not hasattr(getattr(self.network, "pooler", None), "dense"):
            return pooled.flatten()
        if (class_token := getattr(output, "cls_token_value", None)) is not None:
            return class_token.flatten()
        states = output.last_hidden_state[0]
        if states.ndim == 2 and any(
            name.endswith("cls_token") for name, _ in self.network.named_parameters()
        ):
            return states[0]
        if type(self.network.config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise self._source.unusable("transformers gives it no way to pool an image into one vector")
        return states.mean((1, 2)) if states.ndim == 3 else states.mean(0)

    def _first_features(self, output: Any) -> torch.Tensor:
        """Recipe 1's pooling, which stored schemas rely on."""
        states = output.last_hidden_state[0]
        if states.ndim == 3:  # channels, height, width
            pooled = getattr(output, "pooler_output", None)
            return states.mean((1, 2)) if pooled is None else pooled.flatten()
        has_class_token = hasattr(getattr(self.network, "embeddings", None), "cls_token")
        return states[0] if has_class_token else states.mean(0)


def _check_timm(source: Source) -> None:
    config = source.read("config.json")
    settings = config["pretrained_cfg"]
    unusual = {
        "global_pool": config.get("global_pool", "avg") != "avg",
        "model_args": config.get("model_args"),
        "crop_mode": settings.get("crop_mode", "center") != "center",
        "input_size": len(set(settings["input_size"][1:])) > 1,
    }
    if key := next(filter(unusual.get, unusual), None):
        raise source.unusable(f"capc cannot follow its timm setting {key}")
