"""`capc.import_model`: from a hospital's own model to a teacher that is known to fit the protocol."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np

from capc.data.inputs import read_inputs
from capc.errors import InputError
from capc.files import check_output, user_path
from capc.fingerprint import fingerprint_of
from capc.models import fixed_point
from capc.models.architecture import MAX_VALUES
from capc.models.ensemble import Ensemble
from capc.models.importers.imported import Imported
from capc.models.importers.outputs import RANKS_ONLY, align
from capc.models.importers.sources import read_model
from capc.models.importers.trees import Declared
from capc.models.layers import Digits
from capc.models.made_up import suited
from capc.models.shards import Shard
from capc.schema import Schema

_SAMPLE_MULTIPLICATIONS = 1 << 34
_MIN_SAMPLES, _MAX_SAMPLES = 4, 1000


@dataclass(frozen=True, eq=False)
class ImportedModel:
    """A teacher, and what its import found."""

    ensemble: Ensemble = field(repr=False)
    margin: int | None
    """How many times its largest value in calibration fits the fixed-point range. None if proven."""
    samples: int
    logit_error: float
    """The largest on the samples, between fixed point and floating point."""
    agreement: float
    """The share of their decisions that are equal."""
    dropped: str | None
    ranks_only: bool
    notes: tuple[str, ...]
    columns: tuple[str, ...] = ()
    """The names of its inputs, where the model or the schema says. A model file does not keep them."""

    @property
    def proven(self) -> bool:
        """Whether no query within the bound can leave the range."""
        return self.margin is None

    def as_dict(self) -> dict[str, Any]:
        architecture = self.ensemble.architecture
        return {
            "input_shape": list(architecture.input_shape),
            "outputs": architecture.outputs,
            "layers": dict(Counter(layer.op for layer in architecture.layers)),
            "multiplications": architecture.multiplications,
            "shard": " ".join(map(str, self.ensemble.shards or ())),
            "range": "proven" if self.proven else "calibrated",
            "margin": self.margin,
            "samples": self.samples,
            "logit_error": self.logit_error,
            "agreement": self.agreement,
            "dropped": self.dropped,
            "ranks_only": self.ranks_only,
            "notes": list(self.notes),
        }

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write it to `path`, whole or not at all, for its owner's eyes only. `overwrite` replaces a file."""
        check_output(path := user_path(path), overwrite=overwrite)
        self.ensemble.save(path)


def import_model(
    model: Any,
    *,
    shard: str,
    schema: Schema | str | PathLike[str] | None = None,
    input_shape: Sequence[int] | None = None,
    input_bound: float | None = None,
    labels: Sequence[str] | None = None,
    weights: str | PathLike[str] | None = None,
    calibration: Any = None,
    trees: int | None = None,
    depth: int | None = None,
    zero_is_empty: bool = False,
) -> ImportedModel:
    """Import a model of your own as a teacher.

    Args:
        model: A torch module, a scikit-learn, XGBoost or LightGBM model, an ONNX file or "file.py:name".
        shard: Whose records it saw: "3/50", or "all" for a whole site.
        schema: The consortium's schema, or its file. It takes the place of the next three.
        input_shape: One input's sizes, which a torch module needs.
        input_bound: The largest size of any one input value.
        labels: The labels' names, in order.
        weights: A file of weights, for "file.py:name".
        calibration: Public inputs, as an array or a file, where the fixed-point range cannot be proven.
        trees: The number of trees that others see. By default, the model's own setting.
        depth: The depth of each tree that others see. By default, the model's own setting.
        zero_is_empty: Trees take an input of exactly 0, as a schema encodes an empty cell, for their NaN.
    """
    seen = Shard.parse(str(shard))
    if schema is not None:
        if any(each is not None for each in (input_shape, input_bound, labels)):
            raise InputError("`schema` gives the input's shape, its bound and the labels; leave those out")
        schema = schema if isinstance(schema, Schema) else Schema.load(schema)
        input_shape, input_bound, labels = schema.input_shape, schema.input_bound, schema.labels
    bound = _check_task(input_shape, input_bound, labels)
    declared = Declared(
        trees,
        depth,
        zero_is_empty,
        labels=None if labels is None else len(labels),
        encoded=schema is not None,
    )
    imported = read_model(model, input_shape, bound, weights, declared)
    if (trees or depth or zero_is_empty) and not isinstance(imported.ensemble.architecture.encoding, Digits):
        raise InputError("`trees`, `depth` and `zero_is_empty` are for a model of trees; leave them out")
    if len(imported.ensemble) > 1:
        raise InputError(f"this is {len(imported.ensemble)} teachers, and a shard can have only one")
    imported.check_columns(schema)
    columns = schema.columns if schema else imported.columns or ()
    one_class, own_notes = len(imported.classes or ()) == 1, imported.notes
    imported = align(imported, labels, schema.single_label if schema else None)
    ensemble = replace(imported.ensemble, shards=(seen,), ranks_only=imported.ranks_only)
    if schema:
        ensemble = replace(ensemble, schema=fingerprint_of(schema).hex())
    notes = [*_notes(imported, seen, labels), *own_notes]
    if one_class:
        notes.append("It saw only one class, so its vote is the same on every query.")
    if len(columns) > 1 and not schema:
        notes.append(f"With no `schema`, queries must hold the inputs in this order: {', '.join(columns)}.")
    if weights is None and isinstance(model, str | PathLike) and ".py:" in str(model):
        notes.append("No `weights` was given, so the weights are whatever that code made, trained or not.")
    shape = ensemble.architecture.input_shape
    if calibration is None:
        x = suited(ensemble.architecture, fixed_point.probes(shape, bound), bound)
    else:
        x = read_inputs(calibration, shape, schema)
        if beyond := float((np.abs(x) > bound).mean()):
            notes.append(f"{beyond:.2%} of the calibration's values lay beyond ±{bound:g}, and were clipped.")
        x = x.clip(-bound, bound)
        ensemble = fixed_point.calibrate(ensemble, x)
    try:
        fit = fixed_point.fit(ensemble, bound)
    except fixed_point.Unproven:
        raise InputError(
            f"the model's fixed-point range cannot be proven for inputs within ±{bound:g}, as is usual for "
            "deep networks; give public inputs like the queries as `calibration`, or with "
            "`capc import --calibrate FILE`"
        ) from None
    count = _SAMPLE_MULTIPLICATIONS // ensemble.architecture.multiplications
    x = x[: np.clip(count, _MIN_SAMPLES, _MAX_SAMPLES)]
    exact, rounded = ensemble.logits(x), fixed_point.emulate(ensemble, bound, fit.scale, x)
    picks_one = imported.ranks_only or bool(schema and schema.single_label)
    equal = exact.argmax(2) == rounded.argmax(2) if picks_one else (exact > 0) == (rounded > 0)
    error = float(np.abs(exact - rounded).max())
    if error > fixed_point.TOLERANCE:
        notes.append(
            f"Rounding moves a logit by more than {fixed_point.TOLERANCE:g}, so close votes may flip."
        )
    return ImportedModel(
        ensemble,
        fit.margin,
        len(x),
        error,
        float(equal.mean()),
        imported.head,
        imported.ranks_only,
        tuple(notes),
        columns,
    )


def _check_task(shape: Any, bound: Any, labels: Any) -> float:
    if bound is None:
        raise InputError("give `schema`, or `input_bound`: the largest size of any one input value")
    if not (isinstance(bound, int | float | np.number) and 1e-30 < bound < 1e30):
        raise InputError(f"`input_bound` must be a positive number; got {bound!r}")
    if shape is not None and not (
        isinstance(shape, Sequence)
        and 1 <= len(shape) <= 4
        and all(isinstance(size, int | np.integer) and size > 0 for size in shape)
        and math.prod(shape) <= MAX_VALUES
    ):
        raise InputError(f"`input_shape` must be one input's sizes, such as 3,224,224; got {shape!r}")
    if labels is not None and (isinstance(labels, str) or not 0 < len(set(labels)) == len(labels)):
        raise InputError("`labels` must be a list of one or more distinct names")
    return float(bound)


def _notes(imported: Imported, shard: Shard, labels: Sequence[str] | None) -> list[str]:
    notes = [f"The last {imported.head} was dropped, which changes no decision."] if imported.head else []
    if imported.ranks_only:
        notes.append(f"Use this model with gnmax or lnmax only: {RANKS_ONLY}.")
    if labels is None and imported.classes:
        names = ", ".join(map(str, imported.classes))
        one = imported.ensemble.architecture.outputs == 1
        order = "A positive logit means the second of" if one else "The logits are in the order"
        notes.append(f"{order} {names}. Give `labels` or `schema` to match them to the labels.")
    if shard.count == 1:
        notes.append("It saw the whole site, so it must be that site's only teacher.")
    return notes
