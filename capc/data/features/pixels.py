"""Use an image's own pixels as the feature, for a model that needs no backbone.

A row's hash and inputs depend on its image and the schema alone. Images are stored at the most channels and
bits that any of them has, but widening is exact, and encode takes it back.
"""

import hashlib
import math
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from capc.backbones.backbone import MAX_IMAGE_SIZE
from capc.backbones.images import BadImage, on_white, to_array
from capc.data.features.embedding import Embedding, by_digest
from capc.data.features.image_column import blame, images_of
from capc.data.memory import check_room
from capc.data.table import Column, Table
from capc.errors import InputError
from capc.progress import Progress
from capc.schema import PixelFeature

PHASE = "reading of images"
_LUMA = np.array([299.0, 587.0, 114.0])  # ITU-R 601. Whole numbers, so that grey stays exactly as it was
_BYTES_PER_INPUT = 8  # a split holds two copies in float32
_VALUES_PER_BATCH = 1 << 20


class NeedsImageSize(InputError):
    """The images are sound, but cannot be held together at their own sizes."""


def read_pixels(
    table: Table, column: Column, image_size: int | tuple[int, int] | None, progress: Progress
) -> tuple[pd.Categorical, Embedding]:
    """Return each row's content hash, and the pixels. `image_size` is a side, or (height, width)."""
    size = _size(image_size)
    used, images = images_of(table, column)
    decoded: list[np.ndarray] = []
    widest = 0
    for index, image in enumerate(images):
        if index % 100 == 0:
            progress(PHASE, index, len(images))
        try:
            pixels = _pixels(image, size)
        except BadImage as error:
            raise blame(table, column, used[index], f"the image {error}") from None
        if decoded and pixels.shape[1:] != decoded[0].shape[1:]:
            problem = (
                f"the image has {_sides(pixels.shape)} pixels, and the first has {_sides(decoded[0].shape)}. "
                "Bring all to one size with `image_size`, such as 64"
            )
            raise NeedsImageSize(str(blame(table, column, used[index], problem)))
        if pixels.nbytes > widest:
            widest = pixels.nbytes
            _check_room(table, len(column.codes), pixels)
        decoded.append(pixels)
    rows, first = by_digest(column, used, [_digest(pixels) for pixels in decoded])
    stack = _stack([decoded[index] for index in first])
    progress(PHASE, len(images), len(images))
    return rows, Embedding(column.name, None, stack[0].size, rows.categories, stack)


def draft_pixels(embedding: Embedding, public: pd.Series) -> PixelFeature:
    """Colour only if a public image has some: an answerer's image must not show in the schema."""
    images = (embedding.vectors[place] for place in embedding.places(public))
    colour = embedding.vectors.shape[1] == 3 and any(map(_has_colour, images))
    height, width = embedding.vectors.shape[2:]
    return PixelFeature(name=embedding.column, shape=(3 if colour else 1, height, width))


def encode_pixels(
    feature: PixelFeature, embedding: Embedding | None, series: pd.Series
) -> NDArray[np.float32]:
    if (
        embedding is None
        or embedding.column != feature.name
        or embedding.vectors.shape[2:] != feature.shape[1:]
    ):
        raise InputError(
            f"The schema needs the pixels of column {feature.name!r}, at {_sides(feature.shape)}. "
            "Give capc.load that image_size and no backbone, and pass its `embedding` to encode."
        )
    places, white = embedding.places(series), np.iinfo(embedding.vectors.dtype).max
    inputs = np.empty((len(places), *feature.shape), np.float32)
    step = _VALUES_PER_BATCH // math.prod(feature.shape) + 1
    for start in range(0, len(places), step):
        batch = embedding.vectors[places[start : start + step]]
        if batch.shape[1] > feature.shape[0]:
            inputs[start : start + step, 0] = np.einsum("nchw,c->nhw", batch, _LUMA) / (_LUMA.sum() * white)
        else:
            inputs[start : start + step] = batch / white
    inputs[places < 0] = 0
    return inputs.reshape(len(places), math.prod(feature.shape))


def _check_room(table: Table, count: int, pixels: np.ndarray) -> None:
    try:
        check_room(
            count * (pixels.nbytes + _BYTES_PER_INPUT * pixels.size),
            f"{table.name}: {count:,} images of {_sides(pixels.shape)} pixels",
            "Give a smaller `image_size`, or use `backbone`.",
        )
    except InputError as error:
        raise NeedsImageSize(str(error)) from None


def _size(image_size: Any) -> tuple[int, int] | None:
    if image_size is None or isinstance(image_size, tuple):
        return image_size
    if not isinstance(image_size, Integral) or not 1 <= int(image_size) <= MAX_IMAGE_SIZE:
        raise InputError(f"`image_size` must be 1 to {MAX_IMAGE_SIZE:,} pixels; got {image_size!r}.")
    return int(image_size), int(image_size)


def _sides(shape: tuple[int, ...]) -> str:
    return f"{shape[2]}×{shape[1]}"


def _pixels(image: Any, size: tuple[int, int] | None) -> np.ndarray:
    """(1 or 3, height, width) of uint8 or uint16."""
    pixels = on_white(_unsigned(to_array(image))).transpose(2, 0, 1)
    if len(pixels) == 3 and not _has_colour(pixels):
        pixels = pixels[:1]
    if size and pixels.shape[1:] != size:
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in pixels)
        resized = [np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR)) for plane in planes]
        pixels = np.rint(resized).astype(pixels.dtype)
    return np.ascontiguousarray(pixels)


def _has_colour(pixels: np.ndarray) -> bool:
    return bool((pixels[1:] != pixels[0]).any())


def _unsigned(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return pixels.astype(f"u{pixels.itemsize}", copy=False)  # in this machine's byte order
    fractions = pixels.dtype.kind in "bf"
    if not (pixels.min() >= 0 and pixels.max() <= (1 if fractions else 255)):
        raise BadImage(
            f"holds {pixels.dtype} values beyond 0 to {1 if fractions else 255}, so white is not known. "
            "Give uint8, uint16 or floats from 0 to 1, and leave any normalisation to your model"
        )
    return np.rint(pixels * np.float64(65535)).astype(np.uint16) if fractions else pixels.astype(np.uint8)


def _digest(pixels: np.ndarray) -> bytes:
    little = pixels.astype(f"<u{pixels.itemsize}", copy=False)
    return hashlib.sha256(b"%d %d %d\0" % pixels.shape + little.tobytes()).digest()[:16]


def _stack(images: list[np.ndarray]) -> np.ndarray:
    depth = max(image.itemsize for image in images)
    stack = np.empty((len(images), max(map(len, images)), *images[0].shape[1:]), f"u{depth}")
    for index, image in enumerate(images):
        stack[index] = image if image.itemsize == depth else image * np.uint16(257)  # 255 · 257 = 65,535
    return stack
