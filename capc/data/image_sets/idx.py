"""Read MNIST's IDX files: two zero bytes, a type, a number of sizes, the sizes, then the values."""

import math
import re
from pathlib import Path

import numpy as np

from capc.data.image_sets.arrays import Part, from_parts
from capc.data.image_sets.tree import File, Tree, content_of
from capc.data.options import Options
from capc.data.table import Table
from capc.errors import InputError

IDX_NAME = re.compile(r"(.*)(images|labels)[-._]idx\d(?:-\w+)?(?:\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

_Sets = dict[str, dict[str, tuple[str, File]]]  # by how names start: the "images" and the "labels"


def read_idx_file(path: Path, options: Options) -> Table:
    """`path` is the images or the labels, and the other lies beside it."""
    if not path.is_file():
        raise InputError(f"File not found: {path}. Check the path.")
    sets = _sets({file.name: file for file in [path, *sorted(path.parent.iterdir())]})
    return from_parts(path.name, [_part(*next(iter(sets.items())))], options)


def read_idx_folder(tree: Tree, options: Options) -> Table:
    parts = [_part(start, files) for start, files in _sets(tree.files).items()]
    if len({part for part, _, _ in parts}) < len(parts):
        raise InputError(f"{tree.name} holds the IDX files of several sets. Give each set its own folder.")
    return from_parts(tree.name, sorted(parts, key=lambda part: part[0] != "train"), options)


def _sets(files: dict[str, File]) -> _Sets:
    sets: _Sets = {}
    for name, file in files.items():
        # torchvision keeps each file both gzipped and not.
        if match := IDX_NAME.fullmatch(name):
            sets.setdefault(match[1], {}).setdefault(match[2].lower(), (name, file))
    return sets


def _part(start: str, files: dict[str, tuple[str, File]]) -> Part:
    if len(files) < 2:
        ((name, _),) = files.values()
        other = "labels-idx1" if "images" in files else "images-idx3"
        raise InputError(f"{name} needs {start}{other}-ubyte beside it, gzipped or not.")
    x, y = _array(*files["images"]), _array(*files["labels"])
    if x.ndim not in (3, 4) or y.ndim not in (1, 2) or len(x) != len(y):
        raise InputError(
            f"{files['images'][0]} has the shape {x.shape} and {files['labels'][0]} {y.shape}. "
            "They must hold images, and a label for each."
        )
    words = re.split(r"[-_.]", start.rpartition("/")[2].lower())
    return "train" if "train" in words else "test" if {"t10k", "test"} & {*words} else "", x, y


def _array(name: str, file: File) -> np.ndarray:
    content = content_of(file, name)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or not 1 <= content[3] <= 4:
        raise InputError(f"{name} is not an IDX file. Download it again.")
    dtype, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if len(content) != start + math.prod(shape) * dtype.itemsize:
        raise InputError(f"{name} is not as long as its header says. Download it again.")
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
