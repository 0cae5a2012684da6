"""Draft a schema from public rows, and turn any rows into a model's inputs by it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.features.embedding import Embedding
from capc.data.features.pixels import draft_pixels, encode_pixels
from capc.data.features.reduction import draft_embedded, encode_embedded
from capc.data.parsing.codes import (
    MAX_CATEGORIES,
    Vocabulary,
    has_too_many_categories,
    spell,
)
from capc.data.table import Kind
from capc.errors import InputError
from capc.schema import (
    INDICATOR_SCALE,
    CategoryFeature,
    EmbeddedFeature,
    Feature,
    NumericFeature,
    PixelFeature,
    Schema,
)


def draft_schema(
    public: pd.DataFrame,
    kinds: Mapping[str, Kind],
    labels: Sequence[str],
    *,
    single_label: bool = False,
    embedding: Embedding | None = None,
) -> Schema:
    """Every party will see what this returns. A column that is constant in these rows is left out."""

    def draft(name: str) -> Feature | None:
        if embedding and name == embedding.column:
            return (draft_embedded if embedding.backbone else draft_pixels)(embedding, public[name])
        return (_draft_numeric if kinds[name] == "numeric" else _draft_category)(name, public[name])

    features = tuple(feature for feature in map(draft, kinds) if feature)
    if not features:
        raise InputError(
            f"No feature varies among the {len(public):,} rows that the schema is drafted from. "
            "Check the columns with `capc inspect`, or raise `querier_records` or `pool`."
        )
    return Schema(features=features, labels=tuple(labels), single_label=single_label)


def encode(schema: Schema, frame: pd.DataFrame, embedding: Embedding | None = None) -> NDArray[np.float32]:
    """Return (rows, inputs). Each row's inputs depend on that row and the schema alone.

    Args:
        schema: The agreed features.
        frame: The raw values, with a column for each feature.
        embedding: A `Dataset`'s, where the schema has a feature of texts or images.
    """
    if absent := [repr(feature.name) for feature in schema.features if feature.name not in frame.columns]:
        raise InputError(f"The table lacks columns that the schema needs: {', '.join(absent)}.")
    inputs = np.empty((len(frame), *schema.input_shape), np.float32)
    start = 0
    for feature in schema.features:
        block = _encode_feature(feature, frame[feature.name], embedding)
        block.clip(-schema.input_bound, schema.input_bound, out=inputs[:, start : start + block.shape[1]])
        start += block.shape[1]
    return inputs


def _draft_numeric(name: str, series: pd.Series) -> Feature | None:
    values = _numbers(name, series)
    values = values[~np.isnan(values)]
    if len(values) == 0 or values.min() == values.max() or values.std() == 0:
        return None
    scale = INDICATOR_SCALE if np.isin(values, (0, 1)).all() else values.std()
    return NumericFeature(name=name, centre=float(values.mean()), scale=float(scale))


def _draft_category(name: str, series: pd.Series) -> Feature | None:
    codes, texts = _categories(series)
    cells = texts[codes]
    categories, counts = np.unique(cells[cells != ""], return_counts=True)
    if has_too_many_categories(len(categories), counts.sum()):
        raise InputError(
            f"Column {name!r} has {len(categories):,} different texts in {counts.sum():,} rows, so it looks "
            f"like an id, a date or free text. Leave it out with `ignore`, name it with `person`, "
            f"or group it into fewer categories (at most {MAX_CATEGORIES}). "
            "Text needs `backbone`, and images `images`."
        )
    if len(categories) < 2:
        return None
    return CategoryFeature(name=name, categories=tuple(categories), shares=(counts / counts.sum()).tolist())


def _encode_feature(feature: Feature, series: pd.Series, embedding: Embedding | None) -> NDArray[np.floating]:
    if isinstance(feature, PixelFeature):
        return encode_pixels(feature, embedding, series)
    if isinstance(feature, EmbeddedFeature):
        return encode_embedded(feature, embedding, series)
    if isinstance(feature, NumericFeature):
        values = _numbers(feature.name, series)
        values = values.clip(*feature.bounds) if feature.bounds else values
        return np.where(np.isnan(values), 0, (values - feature.centre) / feature.scale)[:, None]
    codes, texts = _categories(series)
    vocabulary = Vocabulary(feature.categories)
    places = np.array([vocabulary.find(text) if text else None for text in texts], dtype=object)
    indicators = places[:, None] == np.arange(len(feature.categories))
    known = indicators.any(axis=1, keepdims=True)
    return np.where(known, (indicators - np.array(feature.shares)) / INDICATOR_SCALE, 0)[codes]


def _numbers(name: str, series: pd.Series) -> NDArray[np.float64]:
    try:
        values = series.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(f"Column {name!r} must be numeric. Read the table with capc.load.") from None
    if np.isinf(values).any():
        raise InputError(f"Column {name!r} holds an infinite number. Correct or empty the cell.")
    return values


def _categories(series: pd.Series) -> tuple[NDArray[np.intp], NDArray[np.object_]]:
    """Row i holds texts[codes[i]]. An empty cell's code is -1, so "" goes last."""
    codes, values = pd.factorize(series)
    # A reader has spelled its categories already, and knew more of them than their text.
    spelled = str if isinstance(series.dtype, pd.CategoricalDtype) else lambda value: spell(str(value))
    return codes, np.array([*map(spelled, values), ""], dtype=object)
