"""Make a Table of arrays of images or feature vectors and their labels, as in MedMNIST's .npz files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from capc.data.formats.numpy_files import read_arrays
from capc.data.image_sets.columns import PARTS, image_column
from capc.data.memory import check_room
from capc.data.options import Options
from capc.data.parsing.label_lists import read_names
from capc.data.table import Column, Table, check_columns, from_frame
from capc.errors import InputError

Part = tuple[str, np.ndarray, np.ndarray]  # "train", "val", "test" or ""; its images; its labels
_BYTES_PER_IMAGE = 300  # beside its pixels


def from_parts(name: str, parts: Sequence[Part], options: Options) -> Table:
    # An array with a side of 0 takes no room, however many rows it claims.
    if any(len(array) and not array.nbytes for _, *arrays in parts for array in arrays):
        raise InputError(f"{name}: its images have no pixels, or its labels no column. Save it again.")
    if any(y.dtype.kind not in "biufSU" for _, _, y in parts):
        raise InputError(f"{name}: its labels must be numbers or texts.")
    count = sum(len(x) for _, x, _ in parts)
    check_room(count * _BYTES_PER_IMAGE, f"{name}: {count:,} images", "Take a part of them.")
    labels = [y[:, None] if y.ndim == 1 else y for _, _, y in parts]
    if len({y.shape[1] for y in labels}) > 1:
        raise InputError(f"{name}: every array of labels must have the same number of columns.")
    images = image_column([image for _, x, _ in parts for image in x])
    table = labelled(name, [images], np.concatenate(labels), options)
    if len(parts) == 1 or not all(part for part, _, _ in parts):
        return table
    return replace(table, part=np.repeat([part for part, _, _ in parts], list(map(len, labels))))


def labelled(name: str, features: list[Column], y: np.ndarray, options: Options) -> Table:
    """`y` is (rows, 1) of classes, or (rows, labels) of yes and no."""
    check_columns(name, y.shape[1])
    y = np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    y = y.astype(np.float32 if y.dtype == np.float16 else y.dtype.newbyteorder("="), copy=False)  # for pandas
    given = None if options.label_names is None else list(read_names(options.label_names))
    if y.shape[1] != 1:
        if given and len(given) != y.shape[1]:
            raise InputError(
                f"`label_names` gives {len(given):,} names, and {name} has {y.shape[1]:,} labels."
            )
        frame = pd.DataFrame(y, columns=given or [f"label_{index}" for index in range(y.shape[1])])
    elif given and len(given) == 1:
        frame = pd.DataFrame(y, columns=given)
    elif given:
        if not (numbered := np.isin(y[:, 0], np.arange(len(given)))).all():
            raise InputError(
                f"`label_names` names the classes 0 to {len(given) - 1}, and the row at position "
                f"{numbered.argmin()} of {name} has another. Name every class."
            )
        frame = pd.DataFrame({"label": pd.Categorical(np.array(given)[y[:, 0].astype(int)])})
    else:  # declared, since very many numbers would otherwise pass for measurements
        frame = pd.DataFrame({"label": y[:, 0] if y.dtype.kind == "f" else pd.Categorical(y[:, 0])})
    table = from_frame(frame, name)
    return replace(table, columns=[*features, *table.columns], labels=tuple(c.name for c in table.columns))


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
