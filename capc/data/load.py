"""`capc.load`: read a source of records into a Dataset."""

from collections.abc import Sequence
from numbers import Integral
from os import PathLike
from typing import Any

from capc.backbones.backbone import Backbone
from capc.data.dataset import Dataset
from capc.data.features.embedding import DEFAULT_COMPONENTS, EmbeddingRequest
from capc.data.formats import rand
from capc.data.interpret import interpret
from capc.data.options import Options
from capc.data.parsing.selection import Selection, select
from capc.data.sources import read_table
from capc.errors import InputError
from capc.progress import Progress, silent

_FETCHING = "fetching of the backbone"
_SUGGESTED = "sentence-transformers/all-MiniLM-L6-v2 for text or microsoft/resnet-50 for images"


def load(
    source: Any = None,
    *,
    labels: Selection = None,
    person: str | None = None,
    ignore: Selection = (),
    classes: bool | None = None,
    backbone: str | PathLike[str] | Backbone | None = None,
    embed: str | None = None,
    components: int | None = None,
    image_size: int | None = None,
    sheet: str | None = None,
    columns: str | Sequence[str] | None = None,
    label_names: str | PathLike[str] | Sequence[str] | None = None,
    images: str | PathLike[str] | None = None,
    uncertain: str | None = None,
    unmentioned: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    lists: str | None = None,
    multiline: bool | None = None,
    progress: Progress = silent,
) -> Dataset:
    """Read labelled records. Every column that no argument names is a feature.

    Args:
        source: A file, a folder, a list of files, a DataFrame or a torch Dataset. Default: the RAND table.
        labels: The label columns: a glob, a comma list, or a sequence of names and globs.
        person: The column of ids whose rows belong together.
        ignore: The columns to leave out, named as `labels` are.
        classes: Whether one label column that is not yes and no holds classes or lists. Default: inferred.
        backbone: A public model that embeds one column of texts or images. With none, images are pixels.
        embed: That column, where it is not clear.
        components: To how many inputs the split reduces each embedding.
        image_size: The side that images are brought to, in pixels.
        sheet: The sheet of a workbook that has several.
        columns: The names of the columns, for a file with no header.
        label_names: The labels in a column of lists or numbers: names, a file of names, or Mulan's XML.
        images: The folder of the images that a table names.
        uncertain: What CheXpert's -1 and VOC's "difficult" count as: "yes", "no" or "unknown".
        unmentioned: What an empty label counts as: "no" or "unknown".
        encoding: Of a text file that is not Unicode, as Python names it.
        decimal: The decimal mark, where 1,234 could be a fraction or thousands.
        lists: The marks between the labels in a cell, or "indicators".
        multiline: Whether a quoted cell may span lines.
        progress: Called with a phase's name, the steps done and the steps in all.
    """
    _check_backbone_options(backbone, embed, components, image_size)
    options = Options(
        sheet=sheet,
        columns=columns,
        label_names=label_names,
        images=images,
        uncertain=uncertain,
        unmentioned=unmentioned,
        encoding=encoding,
        decimal=decimal,
        lists=lists,
        multiline=multiline,
        progress=progress,
    )
    if source is None:
        if backbone is not None or image_size is not None:
            setting = "`image_size`" if backbone is None else "`backbone`"
            raise InputError(f"{setting}: the built-in table has no text or images. Name your file.")
        options.refuse("the built-in table")
        return _load_rand(labels, person, ignore, classes)
    table = read_table(source, options)
    request = None
    if backbone is not None:
        if not isinstance(backbone, Backbone):
            progress(_FETCHING, 0, 1)
            backbone = Backbone(backbone, image_size=image_size)
            progress(_FETCHING, 1, 1)
        request = EmbeddingRequest(backbone, embed, components or DEFAULT_COMPONENTS, progress)
    return interpret(
        table,
        labels=labels,
        person=person,
        ignore=ignore,
        classes=classes,
        request=request,
        image_size=image_size,
        progress=progress,
    )


def _check_backbone_options(
    backbone: object, embed: str | None, components: int | None, image_size: int | None
) -> None:
    options = {"`embed`": embed, "`components`": components}
    if backbone is None and (given := [name for name, value in options.items() if value is not None]):
        raise InputError(f"{given[0]} needs `backbone`, such as {_SUGGESTED}.")
    if components is not None and (not isinstance(components, Integral) or components < 1):
        raise InputError(f"`components` must be a whole number, at least 1; got {components!r}.")
    if isinstance(backbone, Backbone) and image_size is not None:
        raise InputError("Give image_size to capc.Backbone, not to capc.load as well.")


def _load_rand(labels: Selection, person: str | None, ignore: Selection, classes: bool | None) -> Dataset:
    table = rand.read_rand()
    if person not in (None, rand.PERSON):
        raise InputError(
            f"`person`: the built-in table's id is {rand.PERSON!r}. Did you leave out your file?"
        )
    outcomes = [*rand.LABELS.values(), rand.CLASS_COLUMN]
    chosen = select(outcomes, labels, option="`labels`", source="the built-in table")
    if not chosen:
        chosen = [rand.CLASS_COLUMN] if classes else list(rand.LABELS.values())
    elif len(chosen) > 1:  # a glob is after the yes-or-no labels
        chosen = [name for name in chosen if name != rand.CLASS_COLUMN]
    names = [column.name for column in table.columns]
    ignored = select(names, ignore, option="`ignore`", source="the built-in table")
    # An outcome that is not asked for must not turn into a feature.
    ignored += [name for name in outcomes if name not in chosen]
    return interpret(table, labels=chosen, person=rand.PERSON, ignore=ignored, classes=classes)
