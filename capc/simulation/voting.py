"""From a simulation's settings to its mechanism, at any noise."""

from dataclasses import fields

from capc import mechanisms
from capc.data.dataset import Dataset
from capc.data.load import load
from capc.errors import InputError
from capc.mechanisms import Mechanism
from capc.simulation.settings import Settings

TEST_NOISE = 3  # a Confident mechanism's default sigma_threshold, in sigmas
CONFIDENT_SHARE = 1.1  # its default threshold, against what each class gets of an evenly split vote


def wants_classes(mechanism: str | type[Mechanism] | None) -> bool | None:
    """`capc.load`'s `classes` for this mechanism."""
    return None if mechanism is None else _kind(mechanism).single_label


def match(data: Dataset | None, mechanism: str | type[Mechanism] | None) -> tuple[Dataset, type[Mechanism]]:
    """The data as the mechanism needs it, or the mechanism that the data needs."""
    if not isinstance(data, Dataset | None):
        raise InputError(
            f"simulate takes what capc.load(path, labels=...) gives, not a {type(data).__name__}"
        )
    data = load(classes=wants_classes(mechanism)) if data is None else data
    kind = _kind(mechanism or ("gnmax" if data.single_label else "binary"))
    if data.single_label and not kind.single_label:
        raise InputError(
            f"{kind.name} votes on yes-or-no labels, but {data.class_column!r} is a class column; "
            "use --mechanism gnmax or lnmax"
        )
    return data.as_classes() if kind.single_label else data, kind


def _kind(mechanism: str | type[Mechanism]) -> type[Mechanism]:
    return mechanism if isinstance(mechanism, type) else mechanisms.named(mechanism)


def build(
    kind: type[Mechanism], settings: Settings, sigma: float, *, teachers: int, labels: int
) -> Mechanism:
    options = {
        name: getattr(settings, name)
        for name in ("tau", "clip", "threshold", "sigma_threshold", "release", "publish")
    }
    if "sigma_threshold" in {field.name for field in fields(kind)}:
        if settings.sigma_threshold is None:
            options["sigma_threshold"] = min(TEST_NOISE * sigma, 1e12)
        if settings.threshold is None:
            options["threshold"] = round(CONFIDENT_SHARE * teachers / (labels if kind.single_label else 2))
    return mechanisms.build(kind.name, sigma, **options)


def check(kind: type[Mechanism], settings: Settings) -> None:
    if kind.plaintext_only and settings.engine != "plaintext":
        raise InputError(
            f"{kind.name} tests the true counts, so it needs --engine plaintext. "
            "In a secure run, --threshold makes any other mechanism abstain, at no extra cost"
        )
