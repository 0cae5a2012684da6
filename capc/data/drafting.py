"""Draft a schema from a public table, for people to edit."""

import math
from dataclasses import replace
from typing import Any

import pandas as pd

from capc.data.dataset import Dataset
from capc.data.encode import draft_schema
from capc.data.load import load
from capc.data.options import Options
from capc.data.parsing.classes import looks_binary
from capc.data.parsing.label_lists import holds_lists
from capc.data.parsing.selection import Selection, assign
from capc.data.parsing.units import unit_in_name
from capc.data.sources import read_table
from capc.data.table import Table
from capc.errors import InputError
from capc.schema import CategoryFeature, Feature, NumericFeature, Schema


def draft(
    data: Any,
    *,
    labels: Selection,
    person: str | None = None,
    ignore: Selection = None,
    backbone: str | None = None,
    embed: str | None = None,
    image_size: int | None = None,
    options: Options | None = None,
) -> tuple[Schema, list[str]]:
    """Gives the schema, and notes on the reading. Every member will see both."""
    names: list[str] = []
    options = options or Options()
    if data is None:
        options.refuse("the built-in table")
    else:
        data = read_table(data, options)
        if names := _yes_or_no_labels(data, labels, person, ignore):
            # Only their names are wanted, so gaps and codes in them do no harm.
            labels, data = None, replace(data, labels=(), ignore=(*data.ignore, *data.labels, *names))
    dataset = load(
        data,
        labels=labels,
        person=person,
        ignore=ignore,
        backbone=backbone,
        embed=embed,
        image_size=image_size,
        progress=options.progress,
    )
    schema = draft_schema(
        dataset.features,
        dataset.kinds,
        names or dataset.label_names,
        single_label=dataset.single_label,
        embedding=dataset.embedding,
    )
    features = tuple(_editable(feature, dataset, schema.input_bound) for feature in schema.features)
    schema = schema.model_copy(
        update={"features": features, "class_column": dataset.class_column or schema.class_column}
    )
    notes = [note for note in dataset.notes if not note.startswith("With no `person`")]
    if bare := [
        f.name for f in features if isinstance(f, NumericFeature) and not f.unit and f.bounds != (0, 1)
    ]:
        notes.append(f"Add a unit, where there is one, so that sites can convert to it: {', '.join(bare)}.")
    return schema, notes


def _yes_or_no_labels(table: Table, labels: Selection, person: str | None, ignore: Selection) -> list[str]:
    """The labels, or none if they are one column of classes or lists."""
    columns = {column.name: column for column in table.columns}
    names, _, _ = assign(table, list(columns), labels, person, ignore)
    if not names:
        raise InputError(f"Name the label columns of {table.name} with `labels`, such as 'dx_*' or a,b,c.")
    first = columns[names[0]]
    one = len(names) == 1 and (
        table.label_names or holds_lists(table, first, None) or not looks_binary(first)
    )
    return [] if one else names


def _editable(feature: Feature, dataset: Dataset, input_bound: float) -> Feature:
    if isinstance(feature, CategoryFeature):
        return feature.model_copy(update={"shares": tuple(round(share, 4) for share in feature.shares)})
    if not isinstance(feature, NumericFeature):
        return feature
    digits = 3 - math.floor(math.log10(feature.scale))
    return NumericFeature(
        name=feature.name,
        centre=round(feature.centre, digits),
        scale=round(feature.scale, digits),
        unit=unit_in_name(feature.name),
        bounds=_bounds(feature, dataset.features[feature.name].dropna(), input_bound, digits - 3),
    )


def _bounds(
    feature: NumericFeature, values: pd.Series, input_bound: float, digits: int
) -> tuple[float, float]:
    """Round numbers around all that was seen, and all that a model's input can hold."""
    if values.isin((0, 1)).all():
        return 0.0, 1.0
    reach, step = input_bound * feature.scale, 10.0**-digits
    low, high = min(values.min(), feature.centre - reach), max(values.max(), feature.centre + reach)
    low = max(low, 0) if values.min() >= 0 else low
    return round(math.floor(low / step) * step, digits), round(math.ceil(high / step) * step, digits)
