"""Read a NumPy archive of images and labels, as MedMNIST lays them out, into a Table."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from capc.data.image_sets.arrays import from_parts
from capc.data.image_sets.columns import PARTS
from capc.data.options import Options
from capc.data.table import Table
from capc.errors import InputError


def read_npz(path: Path, options: Options) -> Table:
    arrays = _arrays(path)
    parts = [name.removesuffix("images") for name in arrays if name.endswith("images")]
    if not parts:
        raise InputError(
            f"{path.name} needs the arrays 'images' and 'labels', or pairs such as 'train_images' and "
            f"'train_labels'. It has: {', '.join(map(repr, arrays)) or 'none'}."
        )
    found = []
    for part in parts:
        x, y = arrays[f"{part}images"], arrays.get(f"{part}labels")
        if x.ndim not in (3, 4):
            raise InputError(
                f"{path.name}: '{part}images' must have the shape (images, height, width), with or without "
                f"channels; got {x.shape}."
            )
        if y is None or y.ndim not in (1, 2) or len(y) != len(x):
            raise InputError(f"{path.name} needs '{part}labels', with a row for each of '{part}images'.")
        found.append((PARTS.get(part.rstrip("_").lower(), ""), x, y))
    return from_parts(path.name, found, options)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except FileNotFoundError:
        raise InputError(f"File not found: {path}. Check the path.") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        why = getattr(error, "strerror", None) or "it is damaged, too large, or holds pickled objects"
        raise InputError(f"Cannot read {path}: {why}. Save plain arrays with numpy.savez.") from None
