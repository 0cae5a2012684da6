"""Read a NumPy archive of images and labels, as MedMNIST lays them out, into a Table."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from capc.data.table import Column, Table, from_frame
from capc.errors import InputError

IMAGE, LABELS = "image", "label*"


def read_npz(path: Path) -> Table:
    arrays = _arrays(path)
    parts = [name.removesuffix("images") for name in arrays if name.endswith("images")]
    if not parts:
        raise InputError(
            f"{path.name} needs the arrays 'images' and 'labels', or pairs such as 'train_images' and "
            f"'train_labels'. It has: {', '.join(map(repr, arrays)) or 'none'}."
        )
    images, labels = [], []
    for part in parts:
        x, y = arrays[f"{part}images"], arrays.get(f"{part}labels")
        if x.ndim not in (3, 4):
            raise InputError(
                f"{path.name}: '{part}images' must have the shape (images, height, width), with or without "
                f"channels; got {x.shape}."
            )
        if y is None or y.ndim not in (1, 2) or len(y) != len(x):
            raise InputError(f"{path.name} needs '{part}labels', with a row for each of '{part}images'.")
        images += list(x)
        labels.append(y[:, None] if y.ndim == 1 else y)
    if len({y.shape[1] for y in labels}) > 1:
        raise InputError(f"{path.name}: every array of labels must have the same number of columns.")

    y = np.concatenate(labels)
    y = np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    names = ["label"] if y.shape[1] == 1 else [f"label_{index}" for index in range(y.shape[1])]
    table = from_frame(pd.DataFrame(y, columns=names), path.name)
    column = Column(IMAGE, [str(row) for row in range(len(y))], np.arange(len(y)), images=images)
    joined = f"{', '.join(f'{part}images' for part in parts)} were joined in this order, to be split anew."
    return replace(table, columns=[column, *table.columns], notes=(joined,) if len(parts) > 1 else ())


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except FileNotFoundError:
        raise InputError(f"File not found: {path}. Check the path.") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        why = getattr(error, "strerror", None) or "it is damaged, too large, or holds pickled objects"
        raise InputError(f"Cannot read {path}: {why}. Save plain arrays with numpy.savez.") from None
