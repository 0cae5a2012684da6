"""Decode an image in any form, by that image alone."""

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
_FILE = str | PathLike | bytes
_PHOTOMETRIC = 262
_BARE_DICOM = (b"\x02\0\0\0", b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0")  # usual first tags
MAX_PIXELS = 1 << 26
DICOM_MARK_ENDS = 132
DICOM = (
    "is DICOM, which capc does not read, as its windowing is yours to choose. Convert it to 8-bit or 16-bit "
    "PNG, with pydicom or with DCMTK's dcmj2pnm"
)


class BadImage(Exception):
    """Its text goes on from "the image", and names neither the file nor what it shows."""


def is_dicom(start: bytes) -> bool:
    return start[128:DICOM_MARK_ENDS] == b"DICM"


def digest(image: Any) -> bytes:
    """A hash of the content. A file is only read, which is far cheaper than decoding it."""
    if isinstance(image, _FILE):
        return hashlib.sha256(b"file\0" + _read(image)).digest()
    colour = to_colour(image)
    return hashlib.sha256(f"pixels {colour.size}\0".encode() + colour.tobytes()).digest()


def to_colour(image: Any) -> Image.Image:
    """8-bit RGB, for a backbone."""
    pixels = to_array(image)
    pixels = on_white(pixels if pixels.dtype == np.uint8 else _eight_bits(pixels))
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def to_array(image: Any) -> np.ndarray:
    """Upright (height, width, channels) at its own depth, from a path, a file's bytes, PIL or an array."""
    if isinstance(image, BadImage):
        raise image
    if isinstance(image, _FILE):
        image = _decode(_read(image))
    if not isinstance(image, Image.Image):
        return _channels_last(np.asarray(image))
    try:
        # Pillow turns an 8-bit TIFF whose zero is white, and leaves a 16-bit one.
        inverted = image.mode.startswith("I;16") and getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
        deep_pgm = image.mode == "I" and image.format == "PPM"
        image = ImageOps.exif_transpose(image)
        # Pillow's own conversion would clip these at 255.
        if not image.mode.startswith(("I", "F")):
            plain = "L" if image.mode in ("1", "L") else "RGB"
            image = image.convert("RGBA" if image.has_transparency_data else plain)
        pixels = np.asarray(image, np.uint16 if deep_pgm else None)
    except (OSError, ValueError, SyntaxError):
        raise BadImage("is damaged, or in an unusual colour space. Save it again as PNG") from None
    return np.atleast_3d(~pixels if inverted else pixels)


def on_white(pixels: np.ndarray) -> np.ndarray:
    """Unsigned (height, width, channels), less any fourth channel, which is the opacity."""
    if pixels.shape[2] != 4:
        return pixels
    white = np.iinfo(pixels.dtype).max
    return np.rint(white - (white - pixels[..., :3]) * (pixels[..., 3:] / white)).astype(pixels.dtype)


def _read(path: str | PathLike[str] | bytes) -> bytes:
    if isinstance(path, bytes):
        return path
    try:
        if not Path(path).is_file():
            raise BadImage("is not found. Correct the path")
        return Path(path).read_bytes()
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None


def _decode(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # A camera's JPEG (MPO) may hold a preview as its second frame.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        image.load()
    except Image.DecompressionBombError:
        raise BadImage(f"has too many pixels: more than {MAX_PIXELS:,}. Scale it down") from None
    except Exception:  # Pillow's decoders raise many kinds
        if is_dicom(content) or content.startswith(_BARE_DICOM):
            raise BadImage(DICOM) from None
        raise BadImage(f"is damaged, or is none of {', '.join(_FORMATS)}. Replace or convert it") from None
    if frames > 1:
        raise BadImage(f"has {frames:,} frames. Save the one that is meant")
    return image


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if not shaped or not pixels.size or pixels.dtype.kind not in "biuf":
        raise BadImage(
            "must be a path, a PIL image, or numbers of shape (height, width) or (height, width, 1, 3 or 4); "
            f"got {pixels.dtype} of shape {pixels.shape}"
        )
    return pixels if pixels.ndim == 3 else pixels[..., None]


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Scanners fill 10, 12 or 16 of a file's 16 bits and do not say which, so use the image's own range."""
    values = pixels.astype(np.float64)
    if not np.isfinite(values).all():
        raise BadImage("holds NaN or infinity. Correct those pixels")
    low, high = values.min(), values.max()
    if pixels.dtype.kind in "bf" and low >= 0 and high <= 1:
        low, high = 0, 1
    return np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)
