"""A linear model as a table, from which a risk can be worked out by hand."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from capc.learn.saved import SavedModel
from capc.learn.stacking import Blend
from capc.models.ensemble import Ensemble
from capc.models.layers import Linear, MaxPool, Relu
from capc.schema import INDICATOR_SCALE, CategoryFeature, NumericFeature, Schema
from capc.spreadsheets import as_csv, unused

_ABOUT = ("term", "category", "unit", "if empty", "lowest", "highest")
_AT_ONCE = 256


def as_table(model: SavedModel) -> bytes | None:
    """Each label's log odds are the intercept, plus each number times its row, plus its categories' rows.

    None unless the model is linear in a table's columns.
    """
    schema, layers = model.schema, model.layers
    bent = any(isinstance(each, Relu | MaxPool) for each in layers.architecture.layers)
    if bent or schema.pixels or schema.embedded:
        return None
    weights, bias = _weights(layers)
    blends = model.use.stack.blends if model.use.stack else (None,) * len(bias)
    factor, offset = np.array([(each.own, each.offset) if each else (1, 0) for each in blends]).T
    slope = model.calibration.of("slope")
    slope[list(getattr(model, "untaught", ()))] = np.nan
    intercept = slope * (factor * bias + offset) + model.calibration.of("intercept")
    rows = list(_of_features(schema, weights * factor * slope))
    intercept -= sum(about[3] * values for about, values in rows if about[3] is not None)
    rows += [
        _of_existing(each, slope * (np.arange(len(bias)) == at)) for at, each in enumerate(blends) if each
    ]
    return as_csv(
        [*(unused(name, schema.labels) for name in _ABOUT), *schema.labels],
        (
            [*(_rounded(each) if isinstance(each, float) else each for each in about), *map(_rounded, values)]
            for about, values in [(["(intercept)", *[None] * 5], intercept), *rows]
        ),
    )


def _weights(model: Ensemble) -> tuple[np.ndarray, np.ndarray]:
    """(inputs, labels) and (labels,), however many linear layers there are."""
    if [type(layer) for layer in model.architecture.layers] == [Linear]:
        return model.weights[0][0].T.astype(np.float64), model.biases[0][0].astype(np.float64)
    inputs = model.architecture.sizes[0]
    bias = model.logits(np.zeros((1, inputs)))[0, 0].astype(np.float64)
    # A long step, so that the bias takes none of a float32's digits.
    steps = (1024 * np.eye(min(_AT_ONCE, inputs - at), inputs, at) for at in range(0, inputs, _AT_ONCE))
    return np.vstack([(model.logits(each)[0] - bias) / 1024 for each in steps]), bias


def _of_features(schema: Schema, weights: np.ndarray) -> Iterator[tuple[list[Any], np.ndarray]]:
    start, bound = 0, schema.input_bound
    for feature in schema.features:
        own, start = weights[start : start + len(feature.columns)], start + len(feature.columns)
        if isinstance(feature, NumericFeature):
            reach = feature.centre + bound * feature.scale * np.array([-1, 1])
            low, high = reach.clip(*feature.bounds or (-np.inf, np.inf)).tolist()
            yield [feature.name, None, feature.unit, feature.centre, low, high], own[0] / feature.scale
        elif isinstance(feature, CategoryFeature):
            inputs = ((np.eye(len(own)) - feature.shares) / INDICATOR_SCALE).clip(-bound, bound)
            for category, values in zip(feature.categories, inputs @ own, strict=True):
                yield [feature.name, category, *[None] * 4], values


def _of_existing(blend: Blend, slope: np.ndarray) -> tuple[list[Any], np.ndarray]:
    unit = {1: "log odds of the probability", 100: "log odds of the percentage", None: None}[blend.top]
    return [blend.column, None, unit, None, *blend.bounds], blend.weight * slope


def _rounded(value: float) -> float | None:
    return float(f"{value:.9g}") if value == value else None
