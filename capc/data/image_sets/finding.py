"""Find the files that a table's cells name."""

import os
import re
import unicodedata
from dataclasses import replace
from pathlib import Path, PurePosixPath

from capc.backbones.images import BadImage
from capc.data.features.image_column import IMAGE_NAME, as_path, names_images
from capc.data.image_sets.columns import noting
from capc.data.image_sets.tree import File, Tree
from capc.data.table import Column, Table
from capc.data.text import fold, tidy
from capc.errors import InputError

# These are raised only when the image is needed: the column may yet be ignored.
_MISSING = BadImage("is not found. Correct the path")
_AMBIGUOUS = BadImage("could be any of several files. Write its subfolder and its extension too")
_SAMPLE = 200
BATCH = "chexpert-v1.0 batch"  # how the folders of Stanford's download start
_STUDY = re.compile(r"patient\d+/[^/]+/[^/]+$", re.IGNORECASE)


class Finder:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._endings: dict[int, dict[str, File | BadImage]] = {}

    def with_images(self, column: Column) -> Column | None:
        """None if its cells name no file here."""
        paths = [as_path(text) if fold(text) else "" for text in column.texts]
        filled = [path for path in paths if path]
        sample = filled[:: len(filled) // _SAMPLE + 1]
        if any(self._find(path) is not _MISSING for path in sample):
            return replace(column, declared=None, images=[self._find(path) for path in paths])
        # Paths may start above the folder, as CheXpert's do, or on another machine.
        shared = os.path.commonprefix(filled)  # noqa: RUF071 (it is cut at a slash below)
        for start in (at + 1 for at, mark in enumerate(shared) if mark == "/"):
            if any(self.tree.get(path[start:]) is not None for path in sample):
                files = (self.tree.get(path[start:]) for path in paths)
                return replace(column, declared=None, images=[_MISSING if f is None else f for f in files])
        return None

    def with_studies(self, column: Column) -> Column | None:
        """CheXpert's images by patient, study and view, since its batches lack the folders above those."""
        path = Path(os.path.abspath(self.tree.path))  # noqa: PTH100 (links stay as they are)
        # Unzipping often puts a batch in a folder of the same name.
        batches = [each for each in (path.parent, path) if each.name.lower().startswith(BATCH)]
        home = Tree(batches[0].parent if batches else path, within=BATCH)
        endings = [found[0] if (found := _STUDY.search(as_path(text))) else "" for text in column.texts]
        finder = Finder(home) if not home.is_archive and home.images else self
        images = list(map(finder._find, endings))
        if all(image is _MISSING for image in images):
            return None
        return replace(column, declared=None, images=images)

    def count(self, column: Column) -> int:
        """About how many of its distinct texts name a file; 0 unless most do."""
        sample = column.texts[:: len(column.texts) // _SAMPLE + 1]
        share = sum(self._find(as_path(text)) is not _MISSING for text in sample) / len(sample)
        return round(share * len(column.texts)) if share > 0.5 else 0

    def _find(self, path: str) -> File | BadImage:
        if not path:
            return _MISSING
        if (file := self.tree.get(path)) is not None:
            return file
        parts = PurePosixPath(tidy(path)).parts
        return self._by_ending(len(parts)).get(_loose("/".join(parts)), _MISSING)

    def _by_ending(self, depth: int) -> dict[str, File | BadImage]:
        """Each image by the last `depth` names of its path, with and without its extension."""
        if depth not in self._endings:
            index = self._endings[depth] = {}
            for name in self.tree.images:
                ending = _loose("/".join(name.split("/")[-depth:]))
                for key in {ending, ending.rpartition(".")[0] if IMAGE_NAME.fullmatch(ending) else ending}:
                    index[key] = _AMBIGUOUS if key in index else self.tree.files[name]
        return self._endings[depth]


def attach(table: Table, finder: Finder, *, bare_names: bool) -> Table:
    """Give its images to each column that names some. With `bare_names`, names may lack the extension."""
    named = [column for column in table.columns if column.name]
    candidates = [column for column in named if names_images(column)]
    if bare_names and not candidates:
        candidates = _by_bare_names(table, named, finder)
    found = {column: finder.with_images(column) for column in candidates}
    lost = [
        f"{column.name!r} names images, but they were not found. Give their folder with `images`."
        for column in candidates
        if not found[column]
    ]
    return noting(replace(table, columns=[found.get(c) or c for c in table.columns]), *lost)


def all_found(column: Column) -> bool:
    return not any(isinstance(image, BadImage) for image in column.images or ())


def has_images(table: Table) -> bool:
    return any(column.images is not None for column in table.columns)


def _by_bare_names(table: Table, columns: list[Column], finder: Finder) -> list[Column]:
    # Labels of 0 and 1 also match 0.png and 1.png, but would leave nearly every other image unused.
    least = min(len(finder.tree.images), len(table.positions)) / 2
    found = [column for column in columns if finder.count(column) > least]
    if len(found) > 1:
        raise InputError(
            f"{table.name}: the images' names could be in {' or '.join(repr(c.name) for c in found)}. "
            "Write the extension, such as .png, after the names."
        )
    return found


def _loose(path: str) -> str:
    return unicodedata.normalize("NFC", " ".join(path.split())).casefold()
