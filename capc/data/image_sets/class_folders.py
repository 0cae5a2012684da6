"""Read a folder of images that has no table: a subfolder is a class, perhaps under train, val and test."""

import posixpath
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from capc.data.features.image_column import FILE
from capc.data.formats.aliases import AliasedColumn
from capc.data.image_sets.columns import PARTS, image_column
from capc.data.image_sets.tree import Tree
from capc.data.table import Column, Table
from capc.errors import InputError

CLASS = "class"


def read_class_folders(tree: Tree) -> Table:
    names = tree.images
    folders = [name.split("/")[:-1] for name in names]
    # Archives wrap everything in a folder or two.
    shared = len(PurePosixPath(posixpath.commonpath(["/".join(own) or "." for own in folders])).parts)
    folders = [own[shared:] for own in folders]
    part = None
    parts = [PARTS.get(own[0].lower()) if own else None for own in folders]
    if all(parts):
        part, folders = np.array(parts), [own[1:] for own in folders]
    # A class may be called "train", but then it has no subfolders.
    elif any(own and len(path) > 1 for own, path in zip(parts, folders, strict=True)):
        raise InputError(
            f"{tree.name}: {names[parts.index(None)]!r} lies outside the folders train, val and test. "
            "Move it, or name one of those folders."
        )
    columns = [image_column([tree.files[name] for name in names], names)]
    if all(folders):
        columns.append(_classes(tree, [own[0] for own in folders]))
        which = "outermost folder" if any(own[1:] for own in folders) else "folder"
        notes = [f"Each image's class is the name of its {which}."]
    elif any(folders):
        raise InputError(
            f"{tree.name}: {names[folders.index([])]!r} is in no class's folder, as other images are. "
            "Move it, or list the images and their labels in a CSV file."
        )
    else:
        notes = [
            "The images have no labels. Put each class in a subfolder, or add a CSV file that names them."
        ]
    if others := len(tree.files) - len(names):
        notes.append(f"Files that are not named as images were skipped ({others:,}).")
    labels = tuple(column.name for column in columns[1:])
    return Table(
        tree.name, columns, np.arange(1, len(names) + 1), FILE, notes=tuple(notes), labels=labels, part=part
    )


def _classes(tree: Tree, classes: list[str]) -> Column:
    """Which folders only wrap the set depends on every image, so a schema checks each by its own path."""
    codes, folders = pd.factorize(np.array([name.rpartition("/")[0] for name in tree.images], dtype=object))
    texts = [classes[row] for row in np.unique(codes, return_index=True)[1]]
    return AliasedColumn(
        CLASS,
        texts,
        codes,
        "category",
        aliases=[_candidates(folder, tree) for folder in folders],
        numbers=texts,
        conflict="the first folder on its path that is named as a class is not where the paths part. "
        "Name the folder that holds the classes' folders, and keep those side by side.",
    )


def _candidates(folder: str, tree: Tree) -> tuple[str, ...]:
    """From the outside in, but last those that are likelier to wrap a class than to be one."""
    *outer, inner = folder.split("/")
    wrappers = [name for name in outer if name.lower() in PARTS]
    if tree.is_archive and outer and tree.name.startswith(f"{outer[0]}."):
        wrappers.append(outer.pop(0))
    return (*(name for name in outer if name.lower() not in PARTS), inner, *wrappers)
