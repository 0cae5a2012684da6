"""Draft a schema from a public table or a data dictionary, and write it as JSON, or as commented TOML."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import tomlkit

from capc.data.dataset import Dataset
from capc.data.encode import draft_schema
from capc.data.load import load
from capc.data.options import Options
from capc.data.parsing.label_lists import holds_lists
from capc.data.parsing.labels import looks_binary
from capc.data.parsing.selection import Selection, assign
from capc.data.parsing.units import unit_in_name
from capc.data.sources import read_table
from capc.data.table import Table
from capc.documents import MAX_SCHEMA_BYTES, check_version, parse, read_text
from capc.errors import InputError
from capc.files import write_whole
from capc.schema import CategoryFeature, Feature, NumericFeature, Schema

_HEADER = """\
What a record is, for every member of the consortium. All of them see this file, and ε does not cover it:
take its numbers from public data, the literature or `capc statistics`, never from a member's own table.

Edit it freely before `capc consortium create`; afterwards `capc consortium grow` adds to it.
The order of labels and of features counts.
  unit           a site that measures in another unit says so in its config, and capc converts
  bounds         [lowest, highest]; a value beyond them is clipped, and reported to its own site
  centre, scale  a model's input is (value - centre) / scale, clipped to ± input_bound
  categories     compared without regard to case; any other is read as empty
  shares         roughly how common each category is, in the same order"""
_FIELDS = (
    "name",
    "kind",
    "unit",
    "bounds",
    "centre",
    "scale",
    "categories",
    "shares",
    "backbone",
    "axes",
    "shape",
)


def draft(
    data: Any,
    *,
    labels: Selection = None,
    options: Options | None = None,
    **loading: Any,
) -> tuple[Schema, list[str]]:
    """Gives the schema, and notes on the reading. Every member will see both. `loading` goes to `load`."""
    names: list[str] = []
    options = options or Options()
    if data is None:
        options.refuse("the built-in table")
    else:
        data = read_table(data, options)
        if names := _yes_or_no_labels(data, labels, loading.get("person"), loading.get("ignore")):
            # Only their names are wanted, so gaps and codes in them do no harm.
            labels, data = None, replace(data, labels=(), ignore=(*data.ignore, *data.labels, *names))
    dataset = load(data, labels=labels, progress=options.progress, **loading)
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


def skeleton(path: Path) -> Schema:
    """From a data dictionary: a schema file that may leave out every centre, scale and share.

    Under a skeleton, a site's encoding clips nothing within the bounds, so `capc statistics` can measure it.
    """
    text, name = read_text(path, most=MAX_SCHEMA_BYTES), f"The dictionary {path}"
    content = parse(text, "JSON" if text.lstrip().startswith("{") else "TOML", name)
    check_version({"version": 1} | content, 1, name)
    features = content.get("features")
    for feature in features if isinstance(features, list) else ():
        if isinstance(feature, dict):
            _fill_in(feature, f"{name}, feature {feature.get('name')!r}")
    return Schema.from_json(json.dumps(content, default=str))


def _fill_in(feature: dict[str, Any], where: str) -> None:
    kind = feature.setdefault("kind", "category" if "categories" in feature else "numeric")
    if kind == "category" and isinstance(categories := feature.get("categories"), list):
        feature.setdefault("shares", [round(1 / max(2, len(categories)), 4)] * len(categories))
    if kind != "numeric" or {"centre", "scale"} <= set(feature):
        return
    if {"centre", "scale"} & set(feature):
        raise InputError(f"{where}: give both centre and scale, or neither")
    match feature.get("bounds"):
        case [int() | float() as low, int() | float() as high] if 1e-100 < high - low < 1e100:
            # With a scale this wide, no value within the bounds is taken for one in another unit.
            scale = float(f"{1.1 * (high - low):.3g}")
            feature |= {"centre": _odd((low + high) / 2, scale, (low, high)), "scale": scale}
        case _:
            raise InputError(
                f"{where}: a number needs bounds = [lowest, highest], which may be loose; "
                'a category needs categories = ["...", "..."]'
            )


def centred(feature: NumericFeature, centre: float, scale: float) -> NumericFeature:
    """The feature with a new centre and scale, rounded for their editor."""
    scale = float(f"{scale:.4g}")
    return feature.model_copy(update={"centre": _odd(centre, scale, feature.bounds), "scale": scale})


def _odd(centre: float, scale: float, bounds: tuple[float, float] | None) -> float:
    """A number near `centre` that no record is likely to hold, since that would encode as an empty cell."""
    (low, high), digits = bounds or (-math.inf, math.inf), max(1, 3 - math.floor(math.log10(scale)))
    for step in (37, -37):
        if low < (near := round(round(centre, digits - 1) + step * 10.0 ** -(digits + 1), digits + 1)) < high:
            return near
    return min(max(centre, low), high)


def to_toml(schema: Schema) -> str:
    document = tomlkit.document()
    for line in _HEADER.split("\n"):
        document.add(tomlkit.comment(line))
    document.add(tomlkit.nl())
    document["version"] = schema.version
    document["input_bound"] = schema.input_bound
    if schema.single_label:
        document["single_label"] = True
        document["class_column"] = schema.class_column
    labels = tomlkit.array()
    labels.extend(schema.labels)
    document["labels"] = labels.multiline(True)
    features = tomlkit.aot()
    for feature in schema.features:
        content, table = feature.model_dump(mode="json"), tomlkit.table()
        for key in filter(content.__contains__, _FIELDS):
            if key == "backbone":
                # TOML has no null.
                table[key] = {name: value for name, value in content[key].items() if value is not None}
            elif content[key] is None:
                table.add(tomlkit.comment(f'{key} = ""' if key == "unit" else f"{key} = [0, 100]"))
            else:
                table[key] = content[key]
        features.append(table)
    document["features"] = features
    if schema.chains:
        document["chains"] = [chain.model_dump(mode="json") for chain in schema.chains]
    return tomlkit.dumps(document).replace("# \n", "#\n")


def write_schema(schema: Schema, path: Path) -> None:
    text = schema.to_json() + "\n" if path.suffix.lower() == ".json" else to_toml(schema)
    write_whole(path, text.encode())
