"""The kinds of model that capc trains itself, and the checks on arguments that every step shares."""

from collections.abc import Collection
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from capc.errors import InputError
from capc.learn.registry import MODELS as MODELS

# The noise on a count does not grow with the teachers, so many weak teachers beat a few good ones.
# An MLP needs more rows to learn anything, and costs more under MPC.
ROWS_PER_TEACHER = {"linear": 16, "mlp": 32, "trees": 64, "mixed": 24}
MAX_LABELS, MAX_WEIGHTS = 2000, 1 << 22


def size_problem(inputs: int, labels: int) -> str | None:
    """Why capc's own students refuse this size, if they do."""
    if labels <= MAX_LABELS and inputs * labels <= MAX_WEIGHTS:
        return None
    return (
        f"{inputs:,} inputs and {labels:,} labels are too many for a linear or mlp student, which takes at "
        f"most {MAX_LABELS:,} labels, and {MAX_WEIGHTS:,} inputs × labels. Keep fewer columns or labels; "
        "a consortium needs a smaller schema, before it pays for any labels"
    )


def check_model(model: str) -> None:
    check_choice("model", model, MODELS)


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose one of {', '.join(choices)}")


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}")


def check_positive(name: str, value: float) -> None:
    if not 0 < value < np.inf:
        raise InputError(f"{name} must be a finite number above 0, got {value!r}")


def check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, got {value!r}")


def as_cases(name: str, x: ArrayLike, features: int | None = None) -> np.ndarray:
    """Return `x` as a finite float32 table with one case in each row."""
    try:
        cases = np.asarray(x, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers, with one case in each row") from None
    if cases.ndim != 2 or features not in (None, cases.shape[1]):
        raise InputError(
            f"{name} must have the shape (cases, {features or 'features'}), got {cases.shape}; "
            "encode them with the schema of the records"
        )
    if not np.isfinite(cases).all():
        raise InputError(f"{name} must hold no NaN or infinity; encode them with the schema of the records")
    return cases
