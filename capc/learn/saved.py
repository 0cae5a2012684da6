"""What every saved model can do, and the student's file: a model whose header says which schema it reads."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter
from safetensors import SafetensorError, safe_open

from capc.data.options import Options
from capc.data.site import SiteTable, read_site
from capc.data.site.gaps import Gaps
from capc.errors import InputError
from capc.files import write_private
from capc.fingerprint import fingerprint_of
from capc.models.ensemble import Ensemble
from capc.schema import Schema


class SavedModel(ABC):
    schema: Schema

    @abstractmethod
    def scores(self, x: np.ndarray) -> np.ndarray:
        """(cases, labels), of the encoded rows `x`."""

    def predict(self, cases: Any, **reading: Any) -> np.ndarray:
        """The scores of some cases. They are NaN for a summary row, and for a row with no features.

        Args:
            cases: A file or a DataFrame, with the training table's feature columns.
            reading: The arguments of `capc.load` that say how to read a file, such as `sheet`.
        """
        table = self.read(cases, Options(**reading))
        return np.where(Gaps.of(table, self.schema).usable[:, None], self.scores(table.records.x), np.nan)

    def read(self, cases: Any, options: Options) -> SiteTable:
        # With no site's map to accept odd values in, they are only findings.
        table = read_site(cases, self.schema, labels=False, strict=False, options=options)
        if absent := [repr(each.name) for each in table.findings if each.kind == "absent"]:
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

    def scores(self, x: np.ndarray) -> np.ndarray:
        scores = self.model.logits(x)[0].astype(np.float64)
        scores[:, self.untaught] = np.nan
        return scores

    @classmethod
    def load(cls, path: Path, schema: Schema | None = None) -> Self:
        """`schema` is the party's, for a file from `capc retrain`. A simulation's has its own."""
        model, header = Ensemble.load(path), header_of(path)
        if "student_schema" in header:
            if schema is None or header["student_schema"] != fingerprint_of(schema).hex():
                raise InputError(
                    f"{path} was trained under another schema; run `capc retrain` under this one"
                )
        elif "whole_schema" in header:
            schema = Schema.from_json(header["whole_schema"])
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
        return cls(model, schema, untaught)


def save_student(path: Path, model: Ensemble, schema: Schema | str, untaught: list[int]) -> None:
    """A party gives only its schema's fingerprint, so that the model is never used without the site's map."""
    named = {"student_schema": schema} if isinstance(schema, str) else {"whole_schema": schema.to_json()}
    write_private(path, model.to_bytes(**named, untaught=json.dumps(untaught)))


def header_of(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "np") as file:
            return dict(file.metadata() or {})
    except OSError:
        raise InputError(f"cannot read the model {path}; check its name and permissions") from None
    except SafetensorError:
        raise InputError(f"{path} is not a capc model, or is damaged; get another copy") from None
