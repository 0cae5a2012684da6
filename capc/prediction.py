"""Open a saved model of any kind, and write its risks and decisions for a file of cases, or judge it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np

from capc.data.options import Options
from capc.data.records import Records
from capc.data.site import SiteMap, SiteTable
from capc.data.site.gaps import Gaps
from capc.errors import InputError
from capc.files import check_output, write_private
from capc.fingerprint import fingerprint_of
from capc.learn.baseline import BaselineReader, files_among
from capc.learn.calibration import Calibration, agreement
from capc.learn.comparison import Versus, versus
from capc.learn.gradients.shared_model import SharedModel
from capc.learn.metrics import Metrics, evaluate_apart
from capc.learn.saved import SavedModel, SavedStudent, Use, header_of, save_copy
from capc.learn.stacking import Baseline
from capc.models.ensemble import Ensemble
from capc.party.querier.files import QuerierFiles, ids_of
from capc.party.querier.provenance import digest_of
from capc.schema import Schema
from capc.spreadsheets import as_csv, unused


@dataclass(frozen=True, eq=False, repr=False)
class SavedShared(SavedModel):
    """A shared model as it was fetched. Its scores are plain log odds, since it knows no site's average."""

    shared: SharedModel
    schema: Schema
    use: Use = Use()  # noqa: RUF009

    @property
    def model(self) -> Ensemble:
        return self.shared.model

    layers = model

    def scores(self, x: np.ndarray) -> np.ndarray:
        return self.shared.scores(x).astype(np.float64)

    @classmethod
    def load(cls, path: Path, schema: Schema | None) -> Self:
        shared, header = SharedModel.from_bytes(path.read_bytes(), str(path)), header_of(path)
        if "whole_schema" in header:
            schema = Schema.from_json(header["whole_schema"])
        else:
            schema = _schema_beside(path) or schema
        if schema is None or shared.schema != fingerprint_of(schema).hex():
            raise InputError(f"{path} was trained under another schema; run `capc learn` under this one")
        architecture = shared.model.architecture
        if (architecture.sizes[0], architecture.outputs) != (prod(schema.input_shape), len(schema.labels)):
            raise InputError(f"{path} does not fit its schema; fetch it again")
        return cls(shared, schema, Use.from_header(header, schema, path))


def _schema_beside(path: Path) -> Schema | None:
    """The one that a simulation has written there, if it is this model's."""
    with suppress(InputError):
        schema = Schema.load(path.with_name("schema.json"))
        return schema if fingerprint_of(schema).hex() == header_of(path).get("schema") else None
    return None


def load_saved(path: Path, schema: Schema | None = None) -> SavedModel:
    """From any command. The party's `schema` is for an older file, which has only a fingerprint."""
    header = header_of(path)
    if "shared" in header:
        return SavedShared.load(path, schema)
    if header.get("format") != "capc-label-dp":
        return SavedStudent.load(path, schema)
    # This imports torch, which a student does not need.
    from capc.label_dp import load_model

    return load_model(path)


@dataclass(frozen=True, eq=False, repr=False)
class Scored:
    """What a model says of each row of a table. It is NaN for a row that is no case."""

    model: SavedModel
    table: SiteTable
    gaps: Gaps
    scores: np.ndarray
    reader: BaselineReader

    @cached_property
    def risks(self) -> np.ndarray:
        return self.model.schema.risks(self.model.probabilities(self.scores))

    @cached_property
    def decisions(self) -> np.ndarray:
        return self.model.decisions(self.scores)

    @cached_property
    def judged(self) -> Records:
        """The labelled records, less the labels of which the model has learned nothing."""
        records = self.table.records
        known = records.known_cells & ~np.isnan(self.scores)
        if not known.any():
            raise InputError(
                f"{self.table.name} has no known label that this model predicts; give labelled records"
            )
        return replace(records, y=records.y & known, known=known)

    @property
    def trained_it(self) -> bool:
        """Whether these are the very records that the model learned from."""
        learned = self.model.provenance and self.model.provenance.records_digest
        return bool(learned) and learned == digest_of(self.table.records)


@dataclass(frozen=True, eq=False, repr=False)
class Opened:
    """A saved model, and how tables are read for it on this host."""

    path: Path
    model: SavedModel
    options: Options
    party: QuerierFiles | None
    """One at hand that reads the model's schema. Its map is newer than the one in the model."""
    inputs: list[Path]
    """Every file read so far. No output may replace one."""
    warnings: list[str]

    @classmethod
    def at(
        cls,
        path: Path,
        config: Path | None,
        *,
        config_given: bool,
        options: Options | None = None,
        sensitivity: Sequence[str] = (),
    ) -> Self:
        party, stored = None, header_of(path)
        stamped = "student_schema" in stored or ("shared" in stored and not _schema_beside(path))
        if config and (config_given or (stamped and "whole_schema" not in stored)):
            party = QuerierFiles(config, options)
        elif config and config.exists():
            # Nobody asked for this one, and it may belong to other work.
            with suppress(InputError):
                party = QuerierFiles(config, options)
        stamp = stored.get("student_schema") or stored.get("schema")
        model = load_saved(path, party.schema_of(stamp) if party else None)
        model = model.using(model.use.aiming_at(sensitivity, model.schema))
        inputs, warnings = (party.inputs, party.warnings) if party else ([], [])
        inputs += [path, path.with_name("schema.json")]
        if party and not party.reads(model.schema):
            party = None
            warnings.append(f"{config} was not used: the model has another schema")
        return cls(path, model, options or Options(), party, inputs, warnings)

    def score(
        self, source: Path | Sequence[Path], *, labels: bool = False, baseline: Sequence[str] = ()
    ) -> Scored:
        """`baseline` says where an existing model's scores are, for a model that builds on them."""
        model, given = self.model, None
        if self.party:
            table, site_map = self.party.read(source, labels=labels, schema=model.schema), self.party.site_map
        else:
            table, site_map = model.read(source, self.options, labels=labels), model.use.site_map or SiteMap()
            self.inputs.extend([*([source] if isinstance(source, Path) else source), *table.files])
            self.warnings.extend(
                each.message if each.message.startswith(table.name) else f"{table.name}: {each}"
                for each in table.findings
            )
        self.inputs.extend(files_among(baseline))
        reader = BaselineReader(source, table, model.schema, site_map, self.options, self.warnings)
        if stack := model.use.stack:
            # With labels, `baseline` is first of all what the model is compared with.
            given = reader.needed(stack.names, baseline, own_first=labels)
            self.warnings.extend(stack.doubts(given))
        scores, gaps = model.stacked(table.records.x, given), Gaps.of(table, model.schema)
        scores[~gaps.usable] = np.nan
        return Scored(model, table, gaps, scores, reader)


@dataclass(frozen=True)
class Predictions:
    model: SavedModel
    cases: int
    left_empty: int
    clipped: int
    warnings: list[str]


def predict(
    path: Path,
    cases: Path | Sequence[Path],
    out: Path,
    *,
    config: Path,
    config_given: bool,
    options: Options,
    overwrite: bool,
    sensitivity: Sequence[str] = (),
    baseline: Sequence[str] = (),
) -> Predictions:
    opened = Opened.at(path, config, config_given=config_given, options=options, sensitivity=sensitivity)
    model, schema = opened.model, opened.model.schema
    if baseline and not model.use.stack:
        raise InputError(f"{path} builds on no existing model; leave out `baseline`")
    found = opened.score(cases, baseline=baseline)
    check_output(out, overwrite=overwrite, inputs=opened.inputs)

    ids, taken, gaps = ids_of(found.table), schema.label_columns, found.gaps
    key, keys = ("row", range(1, len(found.scores) + 1)) if ids is None else ("id", ids)
    figures = (unused(f"{what}: {label}", taken) for what in ("score", "risk") for label in schema.labels)
    header = [unused(key, taken), *taken, *figures]
    each_row = zip(keys, found.decisions, found.scores, found.risks, strict=True)
    rows = ([each, *_cells(yes, scores, risks, schema)] for each, yes, scores, risks in each_row)
    if any(gaps.notes):
        header.append(unused("note", taken))
        rows = ([*row, note] for row, note in zip(rows, gaps.notes, strict=True))
    write_private(out, as_csv(header, rows))
    count = int(gaps.usable.sum())
    warnings = [*opened.warnings, *gaps.warnings]
    return Predictions(model, count, len(found.scores) - count, found.table.clipped, warnings)


def _cells(decisions: np.ndarray, scores: np.ndarray, risks: np.ndarray, schema: Schema) -> list[Any]:
    """NaN leaves a cell empty."""
    figures = [round(each, 6) if each == each else None for each in (*scores.tolist(), *risks.tolist())]
    if schema.single_label:
        return [next((schema.labels[at] for at in np.flatnonzero(decisions == 1)), None), *figures]
    return [*(int(each) if each == each else None for each in decisions.tolist()), *figures]


@dataclass(frozen=True, eq=False)
class Judgement:
    metrics: Metrics
    records: int
    figures: dict[str, np.ndarray]
    """For each label: expected over observed, the slope, and the decisions' sensitivity and specificity."""
    against: Versus | None


def judge(opened: Opened, records: Path, baseline: Sequence[str] = ()) -> Judgement:
    """A model as it stands, on labelled records."""
    found, schema = opened.score(records, labels=True, baseline=baseline), opened.model.schema
    judged, scores, yes = found.judged, np.nan_to_num(found.scores), np.nan_to_num(found.decisions)
    if found.trained_it:
        opened.warnings.append(f"{found.table.name} trained this model, so these figures flatter it")
    ratio, slope = agreement(opened.model.probabilities(found.scores), judged)
    # By a horizon, the cases are those of its interval and of the earlier ones.
    had = schema.risks(judged.y) > 0
    sides = ((had, yes == 1), (judged.known_cells & ~had, yes == 0))
    with np.errstate(invalid="ignore"):
        caught, spared = ((side & right).sum(axis=0) / side.sum(axis=0) for side, right in sides)
    figures = {"expected_over_observed": ratio, "slope": slope, "sensitivity": caught, "specificity": spared}
    existing = _existing(opened, found, records, baseline) if baseline else None
    return Judgement(
        evaluate_apart(yes - 0.5, scores, judged, single_label=schema.single_label),
        len(judged),
        figures,
        versus(existing, scores, judged) if existing else None,
    )


def _existing(opened: Opened, found: Scored, records: Path, given: Sequence[str]) -> Baseline:
    """Where that is one of capc's own model files, it scores the records itself."""
    for path in files_among(given):
        try:
            header_of(path)
        except InputError:
            continue
        config = opened.party.config_file if opened.party else None
        theirs = Opened.at(path, config, config_given=bool(opened.party), options=opened.options)
        other, labels = theirs.model, opened.model.schema.labels
        scores = dict(zip(other.schema.labels, theirs.score(records).scores.T, strict=True))
        values = [scores.get(label, np.full(len(found.scores), np.nan)) for label in labels]
        return Baseline(
            np.column_stack(values), tuple(label if label in scores else None for label in labels)
        )
    return found.reader.given(given)


def calibrate(
    opened: Opened,
    records: Path,
    out: Path,
    *,
    sensitivity: Sequence[str],
    baseline: Sequence[str],
    overwrite: bool,
) -> SavedModel:
    """Save a copy whose risks and thresholds fit these records."""
    found, model = opened.score(records, labels=True, baseline=baseline), opened.model
    if found.trained_it:
        raise InputError(
            f"{found.table.name} trained this model, which would make its risks too sure, and `capc retrain` "
            "has calibrated it on these people already; give records that it has not seen"
        )
    calibration = Calibration.fit(found.scores, found.judged, model.schema)
    changes: dict[str, Any] = {"calibration": calibration}
    if opened.party and opened.party.schema == model.schema:
        changes["site_map"] = opened.party.lasting_map
    use = model.use.model_copy(update=changes).aiming_at(sensitivity, model.schema)
    check_output(out, overwrite=overwrite, inputs=opened.inputs)
    save_copy(opened.path, out, model.schema, use)
    return model.using(use)
