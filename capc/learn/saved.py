"""What every saved model can do, and the student's file: a model whose header has all that its use takes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from capc.data.options import Options
from capc.data.parsing.selection import suggest
from capc.data.site import SiteMap, SiteTable, read_site
from capc.data.site.gaps import Gaps
from capc.errors import InputError
from capc.files import write_private
from capc.fingerprint import fingerprint_of
from capc.learn.baseline import BaselineReader, outcomes_of
from capc.learn.calibration import FEW_CASES, SENSITIVITIES, Calibration, Stored, probabilities
from capc.learn.stacking import Baseline, Stack
from capc.models.ensemble import Ensemble
from capc.privacy.provenance import Provenance
from capc.schema import Schema

Sensitivity = Annotated[float, Field(ge=SENSITIVITIES[0], le=SENSITIVITIES[-1])]
RisksAre = Literal["calibrated", "estimated", "uncalibrated", "absent"]
_OWN_MAP = (
    "The model reads tables as the one that trained it. Write this one alike, or give a party's `config`."
)
_CAVEATS = {
    "estimated": "These risks are a rough estimate for the other sites' people, from noisy sums. "
    "`capc retrain --shared` or `capc calibrate` fits them to this site.",
    "uncalibrated": "This model has no calibration, so its risks are its raw probabilities, and may be far "
    "off. `capc calibrate` fits them to labelled records that did not train it.",
    "absent": "This model was saved with no calibration, so it gives no risks. Run `capc retrain` again, "
    "which is free, or `capc calibrate` on labelled records that did not train it.",
}


class Use(Stored):
    """What stands between a site's table and a decision, beside the schema and the weights."""

    site_map: SiteMap | None = None
    stack: Stack | None = None
    calibration: Calibration | None = None
    sensitivity: dict[str, Sensitivity] = Field(default={})
    """For the labels whose threshold the site has set."""
    provenance: Provenance | None = Field(default=None, exclude=True)

    def aiming_at(self, sensitivity: Sequence[str], schema: Schema) -> Self:
        """Each of `sensitivity` is a share, such as 0.9 or 90%, or LABEL=SHARE."""
        if not sensitivity:
            return self
        every, named = wanted_sensitivity(sensitivity, schema)
        curves = zip(schema.labels, self.calibration.curves if self.calibration else (), strict=False)
        able = [label for label, curve in curves if curve and curve.thresholds]
        if unable := [label for label in named or schema.labels * (not able) if label not in able]:
            raise InputError(
                f"`sensitivity`: the model was not calibrated on records that show {', '.join(unable)}, so "
                "it has no threshold to offer. Run `capc calibrate` on labelled records"
            )
        kept = {} if schema.single_label else self.sensitivity
        return self.model_copy(
            update={"sensitivity": kept | dict.fromkeys(able if every else (), every) | named}
        )

    def to_header(self) -> dict[str, str]:
        own, origin = self.model_dump_json(exclude_defaults=True), self.provenance
        return ({} if own == "{}" else {"use": own}) | (origin.to_header() if origin else {})

    @classmethod
    def from_header(cls, header: Mapping[str, str], schema: Schema, path: Path) -> Self:
        try:
            use = cls.model_validate_json(header.get("use", "{}"))
            sizes = {len(use.stack.blends)} if use.stack else set()
            sizes |= {len(use.calibration.curves)} if use.calibration else set()
            if sizes - {len(schema.labels)} or use.sensitivity.keys() - schema.labels:
                raise ValueError
        except ValueError:
            raise InputError(
                f"{path} is damaged, or from a newer capc; get another copy, or upgrade"
            ) from None
        return use.model_copy(update={"provenance": Provenance.from_header(header, path)})


def wanted_sensitivity(words: Sequence[str], schema: Schema) -> tuple[float | None, dict[str, float]]:
    """That for every label, and those for single ones."""
    outcomes, every = outcomes_of(schema), None
    named: dict[str, float] = {}
    for word in words:
        name, _, number = word.rpartition("=")
        try:
            share = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            share = np.nan
        if not SENSITIVITIES[0] <= share <= SENSITIVITIES[-1]:
            raise InputError(
                f"`sensitivity` must lie between 0.01 and 0.99, as 0.9 and 90% do; got {number!r}"
            )
        if name and name not in outcomes:
            raise InputError(f"`sensitivity`: there is no label {name!r}. {suggest(list(outcomes), name)}")
        every = every if name else share
        named |= dict.fromkeys(outcomes.get(name, ()), share)
    if schema.single_label and (every or len(named) > 1):
        raise InputError(
            f"classes exclude each other; name the one to catch, as in `sensitivity={schema.labels[-1]}=0.9`"
        )
    return every, named


class SavedModel(ABC):
    schema: Schema
    use: Use
    balanced: ClassVar[bool] = False
    """Its scores are log odds less the site's average, which a risk needs back."""

    @abstractmethod
    def scores(self, x: np.ndarray) -> np.ndarray:
        """(cases, labels), of the encoded rows `x`, by the weights alone."""

    @property
    @abstractmethod
    def layers(self) -> Ensemble:
        """The weights, as a function of flat rows."""

    def using(self, use: Use) -> Self:
        return replace(self, use=use)  # type: ignore[type-var]

    @property
    def provenance(self) -> Provenance | None:
        return self.use.provenance

    @property
    def risks_are(self) -> RisksAre:
        if calibration := self.use.calibration:
            return "calibrated" if calibration.records else "estimated"
        return "absent" if self.balanced else "uncalibrated"

    @property
    def calibration(self) -> Calibration:
        labels = len(self.schema.labels)
        if self.risks_are == "absent":
            return Calibration(curves=(None,) * labels)
        return self.use.calibration or Calibration.plain(np.zeros(labels))

    @property
    def thresholds(self) -> np.ndarray:
        """For each label, the risk from which the decision is 1. NaN where no risk says that."""
        calibration, labels = self.calibration, self.schema.labels
        found = probabilities(calibration.logits(np.zeros((1, len(labels)))), classes=False)[0]
        found = np.where(np.isin(labels, self.schema.chained), calibration.of("average"), found)
        if self.schema.single_label:
            found[:] = np.nan
        for label, sensitivity in self.use.sensitivity.items():
            found[labels.index(label)] = calibration.threshold(labels.index(label), sensitivity)
        return found

    @property
    def caveats(self) -> list[str]:
        """What a reader of its risks must know."""
        if self.risks_are != "calibrated":
            return [_CAVEATS[self.risks_are]]
        untaught, found = getattr(self, "untaught", ()), []
        curves = [
            (label, curve)
            for at, (label, curve) in enumerate(zip(self.schema.labels, self.calibration.curves, strict=True))
            if at not in untaught
        ]
        if unseen := [label for label, curve in curves if not curve]:
            found.append(
                f"No risk for {', '.join(unseen)}: no record that calibrated the model says who has it. "
                "`capc calibrate` on labelled records adds one."
            )
        if rough := [
            f"{label} ({curve.cases})" for label, curve in curves if curve and curve.cases < FEW_CASES
        ]:
            found.append(
                f"Risks and thresholds are rough where under {FEW_CASES} cases set them: {', '.join(rough)}."
            )
        return found

    def stacked(self, x: np.ndarray, baseline: Baseline | None = None) -> np.ndarray:
        """The scores that `capc predict` writes. A model that builds on an existing one needs its scores."""
        if self.use.stack is None:
            return self.scores(x)
        if baseline is None:
            raise InputError("this model builds on an existing model's scores; pass those too")
        self.use.stack.check(baseline)
        return self.use.stack.scores(self.scores(x), baseline)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """That each label is 1, given `stacked` scores. For a chain's labels these are hazards."""
        return probabilities(self.calibration.logits(scores), self.schema.single_label)

    def risks(self, x: np.ndarray, baseline: Baseline | None = None) -> np.ndarray:
        """(cases, labels), of the encoded rows `x`. For a chain's label, the risk by its horizon."""
        return self.schema.risks(self.probabilities(self.stacked(x, baseline)))

    def decisions(self, scores: np.ndarray) -> np.ndarray:
        """(cases, labels) of 1, 0, or NaN for none, given `stacked` scores. Of classes, a row has one."""
        labels, thresholds = self.schema.labels, self.thresholds
        reached = self.schema.risks(self.probabilities(scores)) >= thresholds
        by_risk = np.isin(labels, [*self.use.sensitivity, *self.schema.chained]) & ~np.isnan(thresholds)
        if self.schema.single_label:
            ranks = np.where(by_risk, np.where(reached, np.inf, -np.inf), np.nan_to_num(scores, nan=-np.inf))
            yes = ranks.argmax(axis=1)[:, None] == np.arange(len(labels))
        else:
            yes = np.where(by_risk, reached, scores > 0)
        return np.where(np.isnan(scores), np.nan, yes)

    def predict(self, cases: Any, **reading: Any) -> np.ndarray:
        """The scores of some cases. They are NaN for a summary row, and for a row with no features.

        Args:
            cases: A file or a DataFrame, with the training table's feature columns.
            reading: The arguments of `capc.load` that say how to read a file, such as `sheet`.
        """
        options, baseline = Options(**reading), None
        table = self.read(cases, options)
        if self.use.stack:
            reader = BaselineReader(cases, table, self.schema, self.use.site_map or SiteMap(), options, [])
            baseline = reader.needed(self.use.stack.names, (), own_first=True)
        scores = self.stacked(table.records.x, baseline)
        return np.where(Gaps.of(table, self.schema).usable[:, None], scores, np.nan)

    def read(self, cases: Any, options: Options, *, labels: bool = False) -> SiteTable:
        """Through the site's map that the model was saved with, if any."""
        site_map = self.use.site_map
        table = read_site(cases, self.schema, site_map, labels=labels, strict=False, options=options)
        # With no site's map to accept odd values in, they are only findings.
        if labels or site_map:
            try:
                table.refuse_if_unfit()
            except InputError as error:
                raise InputError(f"{error}\n{_OWN_MAP}") from None
        if absent := [repr(each.name) for each in table.findings if each.kind == "absent" and each.blocking]:
            raise InputError(
                f"{table.name} lacks columns that the model needs: {', '.join(absent)}. "
                "Add them, empty if they are unknown."
            )
        if not len(table.records):
            raise InputError(f"{table.name} has no rows; export at least one")
        return table


@dataclass(frozen=True, eq=False, repr=False)
class SavedStudent(SavedModel):
    model: Ensemble
    schema: Schema
    untaught: list[int]
    """The labels of which the model has learned nothing. Their scores are NaN."""
    use: Use = Use()  # noqa: RUF009

    balanced = True

    def scores(self, x: np.ndarray) -> np.ndarray:
        scores = self.model.logits(x)[0].astype(np.float64)
        scores[:, self.untaught] = np.nan
        return scores

    @property
    def layers(self) -> Ensemble:
        return self.model

    @classmethod
    def load(cls, path: Path, schema: Schema | None = None) -> Self:
        """`schema` is the party's, for a file from release 0.1's `capc retrain`. Any other has its own."""
        model, header = Ensemble.load(path), header_of(path)
        if "whole_schema" in header:
            schema = Schema.from_json(header["whole_schema"])
        elif "student_schema" in header:
            if schema is None or header["student_schema"] != fingerprint_of(schema).hex():
                raise InputError(
                    f"{path} was trained under another schema; run `capc retrain` under this one"
                )
        elif len(model) == 1 and model.shards is None and (beside := path.with_name("schema.json")).is_file():
            schema, header = Schema.load(beside), {"untaught": "[]"}
        else:
            raise InputError(
                f"{path} does not say which schema it reads; use a model from `capc retrain`, or keep one "
                "from `capc simulate` beside its schema.json"
            )
        try:
            untaught = TypeAdapter(list[NonNegativeInt]).validate_json(header["untaught"], strict=True)
        except (KeyError, ValueError):
            untaught = None
        if untaught is None or any(label >= len(schema.labels) for label in untaught):
            raise InputError(f"{path} is damaged; train it again")
        shape = len(model), model.architecture.input_shape, model.architecture.outputs
        if shape != (1, schema.input_shape, len(schema.labels)):
            raise InputError(f"{path} does not fit its schema; train it again")
        return cls(model, schema, untaught, Use.from_header(header, schema, path))


def save_student(
    path: Path, model: Ensemble, schema: Schema | str, untaught: list[int], use: Use | None = None
) -> None:
    """With only its schema's fingerprint, as release 0.1 saved it, the model needs its party's folder."""
    named = {"student_schema": schema} if isinstance(schema, str) else {"whole_schema": schema.to_json()}
    write_private(path, model.to_bytes(**named, untaught=json.dumps(untaught), **(use or Use()).to_header()))


def save_copy(source: Path, path: Path, schema: Schema, use: Use) -> None:
    """A model of any kind, with the same weights and another use."""
    header = {"untaught": "[]"} | header_of(source) | {"whole_schema": schema.to_json()} | use.to_header()
    write_private(path, save(load(source.read_bytes()), header))


def header_of(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "np") as file:
            return dict(file.metadata() or {})
    except OSError:
        raise InputError(f"cannot read the model {path}; check its name and permissions") from None
    except SafetensorError:
        raise InputError(f"{path} is not a capc model, or is damaged; get another copy") from None
