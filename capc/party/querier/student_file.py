"""The querier's model file: an ordinary model, whose header also says which schema it reads."""

import json
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter
from safetensors import safe_open

from capc.errors import InputError
from capc.files import write_private
from capc.models.ensemble import Ensemble


def save_student(path: Path, model: Ensemble, fingerprint: str, untaught: list[int]) -> None:
    """`untaught` lists the labels of which the model has learned nothing."""
    write_private(path, model.to_bytes(student_schema=fingerprint, untaught=json.dumps(untaught)))


def student_scores(path: Path, fingerprint: str, x: np.ndarray) -> np.ndarray:
    """(cases, labels), with NaN for the labels of which the model has learned nothing."""
    model, header = Ensemble.load(path), _header(path)
    if "student_schema" not in header:
        raise InputError(f"{path} does not say which schema it reads; use a model from `capc retrain`")
    if header["student_schema"] != fingerprint:
        raise InputError(f"{path} was trained under another schema; run `capc retrain` under this one")
    try:
        scores = model.logits(x)[0].astype(np.float64)
        scores[:, TypeAdapter(list[NonNegativeInt]).validate_json(header["untaught"], strict=True)] = np.nan
    except (KeyError, ValueError, IndexError, OverflowError):
        raise InputError(f"{path} is damaged; run `capc retrain` again") from None
    return scores


def _header(path: Path) -> dict[str, str]:
    with safe_open(path, "np") as file:
        return dict(file.metadata() or {})
