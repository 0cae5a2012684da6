"""Resize, crop and normalise an image with Pillow alone: for timm's models, and for all under recipe 1."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from capc.backbones.images import MAX_PIXELS, BadImage
from capc.schema import Recipe

_CONVNEXT_WARPS_FROM = 384

Size = tuple[int, int]  # width, height


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    resized: Size | int  # one number is the shorter side, and keeps the proportions
    crop: Size
    resample: Image.Resampling
    rescale: float = 1 / 255
    mean: Any
    deviation: Any
    as_torchvision: bool = False

    @classmethod
    def from_timm(cls, config: dict[str, Any], recipe: Recipe) -> Self:
        side = config["input_size"][-1]
        return cls(
            resized=int(side / config.get("crop_pct", 0.875)),
            crop=(side, side),
            resample=Image.Resampling[config.get("interpolation", "bicubic").upper()],
            mean=config["mean"],
            deviation=config["std"],
            as_torchvision=recipe > 1,
        )

    @classmethod
    def from_transformers(cls, config: dict[str, Any]) -> Self:
        size = config.get("size", 224)
        resized = _size(size.get("shortest_edge", size) if isinstance(size, dict) else size)
        crop = _pair(resized)
        if config.get("crop_pct") and isinstance(resized, int):
            resized = int(resized / config["crop_pct"]) if resized < _CONVNEXT_WARPS_FROM else crop
        elif config.get("do_center_crop", "crop_size" in config) and config.get("crop_size"):
            crop = _pair(_size(config["crop_size"]))
        elif isinstance(size, int):
            resized = crop
        normalise = config.get("do_normalize", True)
        return cls(
            resized=resized,
            crop=crop,
            resample=Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)),
            rescale=config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
            mean=config.get("image_mean", 0.5) if normalise else 0,
            deviation=config.get("image_std", 0.5) if normalise else 1,
        )

    def at(self, side: int) -> Self:
        """The same view of an image, in a square of `side` pixels."""
        width, height = (round(a * side / b) for a, b in zip(_pair(self.resized), self.crop, strict=True))
        resized = width if isinstance(self.resized, int) else (width, height)
        return replace(self, resized=resized, crop=(side, side))

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return (channels, height, width)."""
        size, crop = np.array(image.size), np.array(self.crop)
        resized = size * self.resized // size.min() if isinstance(self.resized, int) else self.resized
        whole = np.maximum(resized, crop)
        if self.as_torchvision:
            check_proportions(image, whole.min())
            corner = np.rint((whole - crop) / 2)
            kept = image.resize(whole.tolist(), self.resample).crop((*corner, *(corner + crop)))
        else:
            corner = (whole - crop) // 2
            left, top, right, bottom = np.concatenate([corner * size / whole, (corner + crop) * size / whole])
            kept = image.resize(self.crop, self.resample, box=(left, top, right, bottom))
        normalised = (np.asarray(kept) * self.rescale - self.mean) / self.deviation
        return np.ascontiguousarray(normalised.transpose(2, 0, 1), np.float32)


def check_proportions(image: Image.Image, shorter_side: int) -> None:
    """The libraries enlarge a whole image before they crop it, so a thin strip would fill the memory."""
    if shorter_side**2 * max(image.size) > MAX_PIXELS * min(image.size):
        raise BadImage("is too long and thin for this backbone. Crop it")


def _size(size: int | dict[str, int]) -> Size | int:
    return (size["width"], size["height"]) if isinstance(size, dict) else size


def _pair(size: Size | int) -> Size:
    return (size, size) if isinstance(size, int) else size
