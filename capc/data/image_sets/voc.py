"""Read a Pascal VOC folder as one row an image, with a label for each class of object."""

import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import ParseError

import numpy as np
from defusedxml import ElementTree
from numpy.typing import NDArray

from capc.data.features.image_column import FILE
from capc.data.image_sets.columns import IMAGE, policy, text_column
from capc.data.image_sets.finding import Finder
from capc.data.image_sets.tree import Tree
from capc.data.options import Options
from capc.data.table import Column, Table
from capc.data.text import tidy
from capc.data.unpacking import decode
from capc.errors import InputError
from capc.files import user_path

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
ABSENT, DIFFICULT, PRESENT = -1, 0, 1  # as in VOC's lists
VOC_FILE = re.compile(r"((?:.*/)?)(?:Annotations/([^/]+)\.xml|ImageSets/Main/([^/]+)\.txt)", re.IGNORECASE)
_CLASS_LIST = re.compile(r"(.+)_(?:train|val|trainval|test)")
_SPLITS = ("trainval", "train", "val", "test")
_UNLISTED = -2

_Marks = dict[str, dict[str, int]]  # by image, then by class


@dataclass(frozen=True, eq=False)
class VocLabels:
    ids: list[str]
    names: tuple[str, ...]
    marks: NDArray[np.int8]  # (images, classes) of ABSENT, DIFFICULT or PRESENT
    part: NDArray[np.str_] | None
    root: str  # within the tree
    notes: tuple[str, ...]


def voc_labels(
    folder: str | PathLike[str], *, difficult: bool = False
) -> tuple[tuple[str, ...], NDArray[np.bool_]]:
    """The classes, and (images, classes) in the order of ids, from a Pascal VOC `folder`.

    `difficult` counts such objects as present.
    """
    found = _labels(Tree(user_path(folder)))
    return found.names, found.marks >= (DIFFICULT if difficult else PRESENT)


def read_voc(tree: Tree, elsewhere: Finder | None, options: Options) -> Table:
    chosen, cell = policy("`uncertain`", options.uncertain, ("unknown", "yes", "no"))
    found = _labels(tree)
    cells = np.array(["0", cell, "1"])[found.marks + 1]
    labels = [text_column(name, own.tolist()) for name, own in zip(found.names, cells.T, strict=True)]
    # SegmentationClass holds images of the same names.
    start = "" if elsewhere else f"{found.root}JPEGImages/"
    ids = Column(IMAGE, [start + name for name in found.ids], np.arange(len(found.ids)))
    images = (elsewhere or Finder(tree)).with_images(ids)
    notes = [
        f'Read as Pascal VOC. A class whose objects are all "difficult" counts as {chosen} (`uncertain`).',
        *found.notes,
        *([] if images else ["No photographs were found. Give their folder with `images`."]),
    ]
    return Table(
        tree.name,
        [images or text_column(IMAGE, found.ids), *labels],
        np.arange(1, len(found.ids) + 1),
        FILE,
        notes=tuple(notes),
        labels=found.names,
        ignore=() if images else (IMAGE,),
        blank_is_unknown=chosen == "unknown",
        part=found.part,
    )


def _labels(tree: Tree) -> VocLabels:
    matches = [match for name in tree.files if (match := VOC_FILE.fullmatch(name))]
    if len(roots := sorted({match[1] for match in matches})) != 1:
        raise InputError(
            f"{tree.name} must hold one VOC folder, with Annotations or ImageSets/Main; it has {len(roots)}. "
            "Name one, such as VOCdevkit/VOC2007."
        )
    lists = {match[3].lower(): match[0] for match in matches if match[3]}
    annotated = {match[2]: _objects(tree, match[0]) for match in matches if match[2]}
    listed = _class_lists(tree, lists)
    parts = _parts(tree, lists)
    # VOC2012 also annotates images of other tasks, and only their people.
    known = annotated.keys() | listed.keys()
    if not parts and lists.keys() & {*_SPLITS}:
        raise InputError(
            f"{tree.name}: its lists of train, val and test are empty. Fill them in, or remove them."
        )
    ids = sorted(known & parts.keys() if parts else known)
    if not ids:
        raise InputError(
            f"{tree.name} has no labels. It needs Annotations/*.xml, or lists such as cat_val.txt."
        )
    marks = [annotated[name] if name in annotated else listed[name] for name in ids]
    seen = {name for own in marks for name in own}
    names = CLASSES if annotated and seen <= set(CLASSES) else tuple(sorted(seen))
    matrix = np.array(
        [
            [own.get(label, ABSENT if name in annotated else _UNLISTED) for label in names]
            for name, own in zip(ids, marks, strict=True)
        ],
        np.int8,
    )
    if len(gaps := np.argwhere(matrix == _UNLISTED)):
        raise InputError(
            f"{tree.name}: the lists of {names[gaps[0, 1]]!r} lack the image {ids[gaps[0, 0]]!r}. "
            "Every class must list the same images."
        )
    notes = [
        f"{count:,} images {why}, and were left out."
        for count, why in [
            (len(known) - len(ids), "are in none of the lists train, val, trainval and test"),
            (len(parts.keys() - known), "are listed without labels"),
        ]
        if count
    ]
    part = np.array([parts[name] for name in ids]) if parts else None
    return VocLabels(ids, names, matrix, part, roots[0], tuple(notes))


def _objects(tree: Tree, file: str) -> dict[str, int]:
    try:
        root = ElementTree.fromstring(tree.read(file).lstrip(b" \t\r\n"))
    except (ParseError, ValueError, LookupError):  # defusedxml's refusals are ValueErrors
        raise InputError(
            f"{tree.name}: {file} is damaged XML, or declares entities. Export it again."
        ) from None
    if root.tag != "annotation":
        raise InputError(f"{tree.name}: {file} is not a VOC <annotation>. Export it as Pascal VOC.")
    marks: dict[str, int] = {}
    # Only children count: <owner> and <part> have a <name> too.
    for thing in root.findall("object"):
        name = tidy(thing.findtext("name", "")).lower()
        difficult = thing.findtext("difficult", "").strip().lower()
        if not name or difficult not in ("", "0", "1", "false", "true", "unspecified"):
            raise InputError(f"{tree.name}: in {file}, each <object> needs a <name>, and <difficult> 0 or 1.")
        marks[name] = max(marks.get(name, ABSENT), DIFFICULT if difficult in ("1", "true") else PRESENT)
    return marks


def _class_lists(tree: Tree, lists: dict[str, str]) -> _Marks:
    marks: _Marks = {}
    for stem, file in lists.items():
        if not (match := _CLASS_LIST.fullmatch(stem)):
            continue
        for line, words in _rows(tree, file):
            if len(words) != 2 or words[1] not in ("-1", "0", "1"):
                raise InputError(f"{tree.name}: {file}, line {line}: write an image's id, then 1, 0 or -1.")
            if marks.setdefault(words[0], {}).setdefault(match[1], int(words[1])) != int(words[1]):
                raise InputError(f"{tree.name}: {file}, line {line}: another line or list says otherwise.")
    return marks


def _parts(tree: Tree, lists: dict[str, str]) -> dict[str, str]:
    return {
        PurePosixPath(" ".join(words)).name.removesuffix(".jpg"): stem.replace("trainval", "train")
        for stem in _SPLITS
        if stem in lists
        for _, words in _rows(tree, lists[stem])
    }


def _rows(tree: Tree, file: str) -> list[tuple[int, list[str]]]:
    text, _ = decode(tree.read(file), Path(file))
    return [(line, row.split()) for line, row in enumerate(text.splitlines(), start=1) if row.strip()]
