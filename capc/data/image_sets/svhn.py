"""Read SVHN's cropped digits: MATLAB files with X of (height, width, 3, images), and y, where 10 means 0."""

import re
from collections.abc import Mapping

import numpy as np

from capc.data.image_sets.arrays import Part, from_parts
from capc.data.image_sets.columns import noting
from capc.data.image_sets.matlab import read_matlab
from capc.data.image_sets.tree import File, content_of
from capc.data.options import Options
from capc.data.table import Table
from capc.errors import InputError

SVHN_NAME = re.compile(r"(?:.*/)?(train|extra|test)(?:_32x32)?\.mat", re.IGNORECASE)


def read_svhn(name: str, files: Mapping[str, File], options: Options) -> Table:
    parts = sorted((_part(*file) for file in files.items()), key=lambda part: part[0] != "train")
    note = "Read as SVHN: the label 10 is the digit 0, and any extra images count as training images."
    return noting(from_parts(name, parts, options), note)


def _part(name: str, file: File) -> Part:
    arrays = read_matlab(content_of(file, name), name)
    x, y = np.asarray(arrays.get("X")), np.ravel(arrays.get("y", ()))
    if x.ndim != 4 or x.shape[2:] != (3, len(y)) or y.dtype.kind not in "iuf":
        raise InputError(
            f"{name} needs SVHN's arrays: X of shape (height, width, 3, images), and y with a digit "
            "for each. Save other images as .npz, and a table as CSV."
        )
    if not np.isin(y, range(11)).all() or (0 in y and 10 in y):
        raise InputError(f"{name}: y must hold SVHN's labels, 1 to 10. Save other images as .npz.")
    match = SVHN_NAME.fullmatch(name)
    part = "" if not match else "test" if match[1].lower() == "test" else "train"
    return part, x.transpose(3, 0, 1, 2), y.astype(int) % 10
