"""Read a NumPy archive of images and labels, as MedMNIST lays them out, into a Table."""

from pathlib import Path

from capc.data.formats.numpy_files import read_arrays
from capc.data.image_sets.arrays import from_parts
from capc.data.image_sets.columns import PARTS
from capc.data.options import Options
from capc.data.table import Table
from capc.errors import InputError


def read_npz(path: Path, options: Options) -> Table:
    arrays = read_arrays(path)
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
