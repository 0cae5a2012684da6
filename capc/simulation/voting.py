"""Records as a mechanism needs them: yes-or-no labels, or classes."""

from capc.data.dataset import Dataset
from capc.data.load import load
from capc.errors import InputError
from capc.learn.voting import mechanism_class
from capc.mechanisms import Mechanism


def wants_classes(mechanism: str | type[Mechanism] | None) -> bool | None:
    """`capc.load`'s `classes` for this mechanism."""
    return None if mechanism is None else mechanism_class(mechanism).single_label


def match(data: Dataset | None, mechanism: str | type[Mechanism] | None) -> Dataset:
    """With no data, the built-in table."""
    if not isinstance(data, Dataset | None):
        raise InputError(
            f"simulate takes what capc.load(path, labels=...) gives, not a {type(data).__name__}"
        )
    data = load(classes=wants_classes(mechanism)) if data is None else data
    kind = mechanism_class(mechanism, data.single_label)
    if data.single_label and not kind.single_label:
        raise InputError(
            f"{kind.name} votes on yes-or-no labels, but {data.class_column!r} is a class column; "
            "use `mechanism=gnmax` or lnmax"
        )
    return data.as_classes() if kind.single_label else data
