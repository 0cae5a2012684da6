"""`capc.load`: read a table, and give each column its part as feature, label or person."""

import re
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from capc.backbones.backbone import Backbone
from capc.data import npz, rand
from capc.data.classes import looks_binary, read_classes
from capc.data.dataset import Dataset
from capc.data.delimited import read_delimited
from capc.data.embedding import DEFAULT_COMPONENTS, Request, embed_column, find_column
from capc.data.encode import has_too_many_categories
from capc.data.labels import read_label
from capc.data.numbers import read_numbers
from capc.data.people import hash_ids, hash_rows
from capc.data.selection import Selection, select
from capc.data.table import Column, Kind, Table, from_frame
from capc.data.text import fold_code
from capc.errors import InputError
from capc.progress import Progress, silent

# A saved index has no name, or the one that pandas gives it on reading it back.
_UNNAMED = re.compile(r"|Unnamed: \d+")
_ID_NAME = re.compile(r"(?i:(?:.*[ _.])?(?:id|mrn|seqn))|.*[a-z]I[Dd]")
_QUANTITY = re.compile(r"[<>]?[-+]?\d[\d.,]* ?[^\W\d_]+(?:/\w+)?|\(\d[\d.,]*\)")
_FETCHING = "fetching of the backbone"
_SUGGESTED = "sentence-transformers/all-MiniLM-L6-v2 for text or microsoft/resnet-50 for images"


def load(
    source: str | PathLike[str] | pd.DataFrame | None = None,
    *,
    labels: Selection = None,
    person: str | None = None,
    ignore: Selection = (),
    classes: bool | None = None,
    backbone: str | PathLike[str] | Backbone | None = None,
    embed: str | None = None,
    components: int | None = None,
    image_size: int | None = None,
    progress: Progress = silent,
) -> Dataset:
    """Read a CSV or TSV file (also gzipped), a DataFrame or an .npz of images; by default the RAND table.

    `labels` and `ignore` each take a glob, a comma list or a sequence of names and globs. `person` names
    the column of ids whose rows belong together. Every other column is a feature.

    One label column that is not yes and no is read as classes. `classes=True` insists on that, and
    `classes=False` forbids it.

    A `backbone` embeds one column of texts or of images' paths: `embed` names it, where that is not clear.
    The split reduces each embedding to `components` inputs. `image_size` is as for `Backbone`.
    """
    _check_backbone_options(backbone, embed, components, image_size)
    if source is None:
        if backbone is not None:
            raise InputError("--backbone: the built-in table has no text or images. Name your file.")
        return _load_rand(labels, person, ignore, classes)
    if isinstance(source, pd.DataFrame):
        table = from_frame(source)
    elif not isinstance(source, str | PathLike):
        raise InputError(f"The data must be a path or a pandas DataFrame, not {type(source).__name__}.")
    elif (path := Path(source).expanduser()).suffix.lower() == ".npz":
        table, labels = npz.read_npz(path), labels or npz.LABELS
    else:
        table = read_delimited(path)
    request = None
    if backbone is not None:
        if not isinstance(backbone, Backbone):
            progress(_FETCHING, 0, 1)
            backbone = Backbone(backbone, image_size=image_size)
            progress(_FETCHING, 1, 1)
        request = Request(backbone, embed, components or DEFAULT_COMPONENTS, progress)
    return interpret(table, labels=labels, person=person, ignore=ignore, classes=classes, request=request)


def _check_backbone_options(
    backbone: object, embed: str | None, components: int | None, image_size: int | None
) -> None:
    options = {"--embed": embed, "--components": components, "--image-size": image_size}
    if backbone is None and (given := [flag for flag, value in options.items() if value is not None]):
        raise InputError(f"{given[0]} needs --backbone, such as {_SUGGESTED}.")
    if components is not None and (not isinstance(components, Integral) or components < 1):
        raise InputError(f"--components must be a whole number, at least 1; got {components!r}.")
    if isinstance(backbone, Backbone) and image_size is not None:
        raise InputError("Give image_size to capc.Backbone, not to capc.load as well.")


def _load_rand(labels: Selection, person: str | None, ignore: Selection, classes: bool | None) -> Dataset:
    table = rand.read_rand()
    if person not in (None, rand.PERSON):
        raise InputError(
            f"--person: the built-in table's id is {rand.PERSON!r}. Did you leave out your file?"
        )
    outcomes = [*rand.LABELS.values(), rand.CLASS_COLUMN]
    chosen = select(outcomes, labels, option="--labels", source="the built-in table")
    if not chosen:
        chosen = [rand.CLASS_COLUMN] if classes else list(rand.LABELS.values())
    elif len(chosen) > 1:  # a glob is after the yes-or-no labels
        chosen = [name for name in chosen if name != rand.CLASS_COLUMN]
    names = [column.name for column in table.columns]
    ignored = select(names, ignore, option="--ignore", source="the built-in table")
    # An outcome that is not asked for must not turn into a feature.
    ignored += [name for name in outcomes if name not in chosen]
    return interpret(table, labels=chosen, person=rand.PERSON, ignore=ignored, classes=classes)


def interpret(
    table: Table,
    *,
    labels: Selection,
    person: str | None,
    ignore: Selection,
    classes: bool | None = None,
    request: Request | None = None,
) -> Dataset:
    """Make a Dataset of what any reader found."""
    notes = list(table.notes)
    columns = _named_columns(table, notes)
    names = list(columns)
    ignored = select(names, ignore, option="--ignore", source=table.name)
    asked = select(names, labels, option="--labels", source=table.name)
    label_names = tuple(name for name in asked if name not in ignored)
    if asked and not label_names:
        raise InputError("--ignore leaves out every column of --labels. Keep at least one label.")
    ids = select(names, None if person is None else [person], option="--person", source=table.name)
    if person is not None and len(ids) != 1:
        raise InputError(f"--person must name one column, but {person!r} matches {len(ids)}.")
    if ids and ids[0] in label_names:
        raise InputError(f"Column {ids[0]!r} is both --person and one of --labels. Choose one.")
    taken = {*ignored, *label_names, *ids}
    feature_columns = [column for name, column in columns.items() if name not in taken]
    if not feature_columns:
        raise InputError(f"{table.name} has no column left as a feature. Narrow --labels or --ignore.")

    class_column = None
    if len(label_names) == 1 and (not looks_binary(columns[label_names[0]]) if classes is None else classes):
        (class_column,) = label_names
        label_names, y = read_classes(table, columns[class_column])
        notes.append(f"{class_column!r} is read as a class column: each row has exactly one of its values.")
    else:
        y = np.empty((len(table.positions), len(label_names)), dtype=bool)
        for index, name in enumerate(label_names):
            y[:, index] = read_label(table, columns[name])
    embedded = find_column(table, feature_columns, request) if request else None
    plain = [column for column in feature_columns if column is not embedded]
    if any(column.images is not None for column in plain):
        raise InputError(f"{table.name} holds images. Add --backbone, such as microsoft/resnet-50.")
    numbers = read_numbers(table, plain, notes)
    features = pd.DataFrame(
        {c.name: numbers[c.name] if c.name in numbers else _read_categories(c) for c in plain}
    )
    kinds: dict[str, Kind] = {c.name: "numeric" if c.name in numbers else "category" for c in plain}
    people = hash_ids(table, columns[ids[0]]) if ids else None

    # This can take long, so every other column has been checked first.
    embedding = None
    if request and embedded:
        features[embedded.name], embedding = embed_column(table, embedded, request)
        kinds[embedded.name] = embedding.backbone.modality
        notes.append(f"{embedded.name!r} is embedded by the public backbone {embedding.backbone}.")
    if people is None:
        # Labels stay out of a row's hash, so that they play no part in where the row goes.
        people = hash_rows(features)
        notes.append(
            "With no --person, each row counts as one person, and rows with equal features as the same one. "
            "If someone can have several rows, name their id column: ε covers them only then."
        )
    notes += _doubts(features, kinds)
    notes += [
        f"Label {name!r} is the same in every row, so it cannot be learned."
        for name, values in zip(label_names, y.T, strict=True)
        if values.all() or not values.any()
    ]
    return Dataset(
        table.name,
        features,
        kinds,
        label_names,
        y,
        people,
        tuple(notes),
        class_column,
        table.positions,
        replace(table, columns=[columns[name] for name in ignored]),
        bool(ids),
        embedding,
    )


def _named_columns(table: Table, notes: list[str]) -> dict[str, Column]:
    named = {}
    for place, column in enumerate(table.columns, start=1):
        if not _UNNAMED.fullmatch(column.name):
            named[column.name] = column
        elif any(map(str.strip, column.texts)):
            notes.append(f"Column {place} has no name and was left out. Name it to use it.")
    return named


def _read_categories(column: Column) -> pd.Categorical:
    return pd.Categorical([fold_code(text) or None for text in column.texts])[column.codes]


def _doubts(features: pd.DataFrame, kinds: dict[str, Kind]) -> Iterator[str]:
    """Point out features that the user probably did not mean as they were read."""
    for name, kind in kinds.items():
        values = features[name].dropna()
        distinct = values.nunique()
        if distinct < 2:
            yield f"{name!r} has {'one value only' if distinct else 'no values'}, and will not be used."
        elif kind == "category" and has_too_many_categories(distinct, len(values)):
            yield (
                f"{name!r} has {distinct:,} texts, too many for a category. Use --ignore or --person, "
                "or --backbone for text and images."
            )
        elif kind in ("numeric", "category") and _ID_NAME.fullmatch(name):
            yield f"{name!r} is read as a feature. If it is an id, name it with --person or --ignore."
        elif kind == "category" and all(map(_QUANTITY.fullmatch, values.cat.categories)):
            yield f"{name!r} is read as categories. If these are amounts, write them without units."
