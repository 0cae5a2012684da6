"""Open a saved model of any kind, and write its scores and decisions for a file of cases, or judge it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np

from capc.data.options import Options
from capc.data.site.gaps import Gaps
from capc.errors import InputError
from capc.files import check_output, write_private
from capc.fingerprint import fingerprint_of
from capc.learn.gradients.shared_model import SharedModel
from capc.learn.metrics import Metrics, evaluate
from capc.learn.saved import SavedModel, SavedStudent, header_of
from capc.models.ensemble import Ensemble
from capc.party.querier.files import QuerierFiles, ids_of
from capc.schema import Schema
from capc.spreadsheets import as_csv, unused


@dataclass(frozen=True)
class Predictions:
    model: SavedModel
    cases: int
    left_empty: int
    clipped: int
    warnings: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class SavedShared(SavedModel):
    """A shared model as it was fetched. Its scores are plain log odds, since it knows no site's average."""

    shared: SharedModel
    schema: Schema

    @property
    def model(self) -> Ensemble:
        return self.shared.model

    def scores(self, x: np.ndarray) -> np.ndarray:
        return self.shared.scores(x).astype(np.float64)

    @classmethod
    def load(cls, path: Path, schema: Schema | None) -> Self:
        shared, schema = SharedModel.from_bytes(path.read_bytes(), str(path)), _schema_beside(path) or schema
        if schema is None or shared.schema != fingerprint_of(schema).hex():
            raise InputError(f"{path} was trained under another schema; run `capc learn` under this one")
        architecture = shared.model.architecture
        if (architecture.sizes[0], architecture.outputs) != (prod(schema.input_shape), len(schema.labels)):
            raise InputError(f"{path} does not fit its schema; fetch it again")
        return cls(shared, schema)


def _schema_beside(path: Path) -> Schema | None:
    """The one that a simulation has written there, if it is this model's."""
    with suppress(InputError):
        schema = Schema.load(path.with_name("schema.json"))
        return schema if fingerprint_of(schema).hex() == header_of(path).get("schema") else None
    return None


def load_saved(path: Path, schema: Schema | None = None) -> SavedModel:
    """From `capc simulate` or `capc train-private`, or with the party's `schema` from its commands."""
    header = header_of(path)
    if "shared" in header:
        return SavedShared.load(path, schema)
    if header.get("format") != "capc-label-dp":
        return SavedStudent.load(path, schema)
    # This imports torch, which a student does not need.
    from capc.label_dp import load_model

    return load_model(path)


def predict(
    path: Path, cases: Path, out: Path, *, config: Path, config_given: bool, options: Options, overwrite: bool
) -> Predictions:
    """A party whose `config` has the model's schema reads the cases through its own map."""
    party, stored = None, header_of(path)
    if config_given or "student_schema" in stored or ("shared" in stored and not _schema_beside(path)):
        party = QuerierFiles(config, options)
    elif config.exists():
        # Nobody asked for this one, and it may belong to other work.
        with suppress(InputError):
            party = QuerierFiles(config, options)
    model = load_saved(path, party.schema if party else None)
    schema = model.schema
    if party and party.schema == schema:
        table, warnings = party.read(cases, labels=False), party.warnings
    else:
        table = model.read(cases, options)
        warnings = [f"{cases.name}: {finding}" for finding in table.findings]
        if party:
            warnings.append(f"{config} was not used: the model has another schema")
    scores, gaps = model.scores(table.records.x), Gaps.of(table, schema)
    scores[~gaps.usable] = np.nan
    inputs = [path, cases, *(party.inputs if party else [])]
    inputs += [beside] if (beside := path.with_name("schema.json")).is_file() else []
    check_output(out, overwrite=overwrite, inputs=inputs)

    ids, taken = ids_of(table), schema.label_columns
    key, keys = ("row", range(1, len(scores) + 1)) if ids is None else ("id", ids)
    header = [unused(key, taken), *taken, *(unused(f"score: {label}", taken) for label in schema.labels)]
    rows = ([each, *_cells(row, schema)] for each, row in zip(keys, scores, strict=True))
    if any(gaps.notes):
        header.append(unused("note", taken))
        rows = ([*row, note] for row, note in zip(rows, gaps.notes, strict=True))
    write_private(out, as_csv(header, rows))
    count = int(gaps.usable.sum())
    return Predictions(model, count, len(scores) - count, table.clipped, [*warnings, *gaps.warnings])


def score_saved(site: QuerierFiles, records: Path, path: Path) -> tuple[Metrics, int]:
    """A model as it stands, on the site's labelled records, and how many those are."""
    model, own = load_saved(path, site.schema), site.read(records, labels=True).records
    if model.schema != site.schema:
        raise InputError(f"{path} was trained under another schema than the consortium's")
    scores = model.scores(own.x)
    # A label of which the model has learned nothing is not judged.
    known = own.known_cells & ~np.isnan(scores)
    if not known.any():
        raise InputError(f"{records} has no known label that this model predicts; give labelled records")
    judged = replace(own, y=own.y & known, known=known)
    return evaluate(np.nan_to_num(scores), judged, single_label=site.schema.single_label), len(own)


def _cells(row: np.ndarray, schema: Schema) -> list[Any]:
    """The decisions, then the scores. A NaN score leaves both empty."""
    scores = {
        label: score for label, score in zip(schema.labels, row.tolist(), strict=True) if score == score
    }
    rounded = [round(scores[label], 6) if label in scores else None for label in schema.labels]
    if schema.single_label:
        return [max(scores, key=scores.__getitem__, default=None), *rounded]
    return [*(int(scores[label] > 0) if label in scores else None for label in schema.labels), *rounded]
