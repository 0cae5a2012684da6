"""Make a model's outputs mean what the labels do. A mismatch here would vote wrongly, and silently."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from capc.errors import InputError
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.models.importers.imported import Imported
from capc.models.layers import Linear

RANKS_ONLY = (
    "it picks one class (by a softmax, or as a multi-class classifier), so its logits have an order "
    "but no yes or no"
)
_NO_AND_YES = [
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
]


def yes_among(classes: Sequence[object], label: str | None = None) -> int:
    """Which of two classes means yes."""
    names = [_name(each) for each in classes]
    for no, yes in _NO_AND_YES:
        if set(names) == {no, yes}:
            return names.index(yes)
    if len(names) == 2 and label is not None and _name(label) in names:
        return names.index(_name(label))
    raise InputError(f"cannot tell which of the model's {len(names)} classes means yes; fit it on 0 and 1")


def align(imported: Imported, labels: Sequence[str] | None, single_label: bool | None) -> Imported:
    """Give one logit for each label, in their order. `single_label` is None where no schema says."""
    if labels is None:
        return imported
    outputs, classes = imported.ensemble.architecture.outputs, imported.classes
    two_way = np.eye(2) if outputs == 2 else np.array([[-1.0], [1.0]])
    if len(labels) == 1 and (len(classes) == 2 if classes else imported.ranks_only and outputs == 2):
        yes = yes_among(classes, labels[0]) if classes else 1
        return Imported(
            _mixed(imported.ensemble, np.sign(two_way[[yes]] - two_way[[1 - yes]])), imported.head
        )
    if (imported.ranks_only or classes) and (single_label is False or len(labels) == 1):
        raise InputError(
            f"the labels are each yes or no, and the model does not fit them: {RANKS_ONLY}; "
            "train it with one sigmoid for each label"
        )
    if classes:
        scores = two_way if outputs == 1 else np.eye(outputs)
        places = _places(classes, labels)
        # A class that the shard lacked gets less than the others' mean, so it never wins.
        matrix, bias = np.tile(scores.mean(0), (len(labels), 1)), np.full(len(labels), -1.0)
        matrix[places], bias[places] = scores, 0
        signed = outputs == 1 and len(labels) == 2
        return Imported(
            _mixed(imported.ensemble, matrix, bias), imported.head, None if signed else tuple(labels)
        )
    if single_label and (outputs, len(labels)) == (1, 2) and len(imported.ensemble) == 1:
        return Imported(_mixed(imported.ensemble, two_way), imported.head)
    if outputs != len(labels):
        raise InputError(f"the model gives {outputs} logits, but there are {len(labels)} labels")
    return imported


def _name(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip().casefold()


def _places(classes: Sequence[object], labels: Sequence[str]) -> list[int]:
    """A class is a label's name. It is an index only where no name could be mistaken for one."""
    known = {_name(label): at for at, label in enumerate(labels)}
    if not any(name.isdecimal() for name in known):
        known |= {str(at): at for at in range(len(labels))}
    if len(labels) == 2:
        known = {"false": known.get("0", -1), "true": known.get("1", -1)} | known
    places = [known.get(_name(each), -1) for each in classes]
    if -1 in places or len(set(places)) < len(places):
        raise InputError(
            "the model has a class that is not among the labels; fit it on the labels' names, "
            "or on their positions from 0"
        )
    return places


def _mixed(ensemble: Ensemble, matrix: np.ndarray, bias: np.ndarray | float = 0.0) -> Ensemble:
    """The logits times a matrix, folded into the last layer where that is linear."""
    layers = list(ensemble.architecture.layers)
    weight, biases = matrix[None], np.zeros((1, len(matrix))) + bias
    if isinstance(layers[-1], Linear):
        at = len(layers) - 1
        weight, biases = matrix @ ensemble.weights[at], ensemble.biases[at] @ matrix.T + bias
        layers[at] = Linear(inputs=layers[at].inputs, outputs=len(matrix))
    else:
        at = len(layers)
        layers.append(Linear(inputs=(at,), outputs=len(matrix)))
    return replace(
        ensemble,
        architecture=Architecture(input_shape=ensemble.architecture.input_shape, layers=tuple(layers)),
        weights=ensemble.weights | {at: weight.astype(np.float32)},
        biases=ensemble.biases | {at: biases.astype(np.float32)},
        peaks=None,
    )
