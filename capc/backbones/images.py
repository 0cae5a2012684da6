"""Make 8-bit colour of an image in any form, by that image alone."""

import hashlib
import io
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

# Pillow knows more, but hands some of them (EPS) to outside programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000")
_CHANNELS = (1, 3, 4)


class BadImage(Exception):
    """Its text goes on from "the image", and names neither the file nor what it shows."""


def digest(image: Any) -> bytes:
    """A hash of the content. A file is only read, which is far cheaper than decoding it."""
    if isinstance(image, str | PathLike):
        return hashlib.sha256(b"file\0" + _read(image)).digest()
    colour = to_colour(image)
    return hashlib.sha256(f"pixels {colour.size}\0".encode() + colour.tobytes()).digest()


def to_colour(image: Any) -> Image.Image:
    """`image` is a file's path, a PIL image or an array."""
    if isinstance(image, str | PathLike):
        image = _decode(_read(image))
    elif not isinstance(image, Image.Image):
        image = _from_array(np.asarray(image))
    try:
        image = ImageOps.exif_transpose(image)
        # Pillow's own conversion would clip these at 255.
        if image.mode.startswith(("I", "F")):
            image = _from_array(np.asarray(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError):
        raise BadImage("is damaged, or in an unusual colour space. Save it again as PNG") from None


def _read(path: str | PathLike[str]) -> bytes:
    try:
        if not Path(path).is_file():
            raise BadImage("is not found. Correct the path")
        return Path(path).read_bytes()
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None


def _decode(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        # A camera's JPEG (MPO) may hold a preview as its second frame.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        image.load()
    except Image.DecompressionBombError:
        raise BadImage("has too many pixels. Scale it down") from None
    except Exception:  # Pillow's decoders raise many kinds
        raise BadImage(f"is damaged, or is none of {', '.join(_FORMATS)}. Replace or convert it") from None
    if frames > 1:
        raise BadImage(f"has {frames:,} frames. Save the one that is meant")
    return image


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if not shaped or not pixels.size or pixels.dtype.kind not in "biuf":
        raise BadImage(
            "must be a path, a PIL image, or numbers of shape (height, width) or (height, width, 1, 3 or 4); "
            f"got {pixels.dtype} of shape {pixels.shape}"
        )
    if pixels.dtype != np.uint8:
        pixels = _eight_bits(pixels)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Scanners fill 10, 12 or 16 of a file's 16 bits and do not say which, so use the image's own range."""
    values = pixels.astype(np.float64)
    if not np.isfinite(values).all():
        raise BadImage("holds NaN or infinity. Correct those pixels")
    low, high = values.min(), values.max()
    if pixels.dtype.kind in "bf" and low >= 0 and high <= 1:
        low, high = 0, 1
    return np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)
