"""Make a model's outputs mean what the labels do. A mismatch here would vote wrongly, and silently."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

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
    which = (
        "whether the model's only class" if len(names) == 1 else f"which of the model's {len(names)} classes"
    )
    raise InputError(f"cannot tell {which} means yes; fit it on 0 and 1")


def align(imported: Imported, labels: Sequence[str] | None, single_label: bool | None) -> Imported:
    """Give one logit for each label, in their order. `single_label` is None where no schema says."""
    outputs, classes = imported.ensemble.architecture.outputs, imported.classes
    if classes and len(classes) != outputs and (len(classes), outputs) != (2, 1):
        raise InputError(
            f"the model gives {outputs} logits and lists {len(classes)} classes; import the classifier itself"
        )
    if classes and len(classes) == 1:
        return _one_class(imported, classes[0], labels, single_label)
    if labels is None:
        return imported
    two_way = np.eye(2) if outputs == 2 else np.array([[-1.0], [1.0]])
    if len(labels) == 1 and (len(classes) == 2 if classes else imported.ranks_only and outputs == 2):
        yes = yes_among(classes, labels[0]) if classes else 1
        return Imported(mixed(imported.ensemble, np.sign(two_way[[yes]] - two_way[[1 - yes]])), imported.head)
    if (imported.ranks_only or classes) and (single_label is False or len(labels) == 1):
        raise picks_one_class()
    if classes:
        scores = two_way if outputs == 1 else np.eye(outputs)
        places = _places(classes, labels)
        # A class that the shard lacked gets less than the others' mean, so it never wins.
        matrix, bias = np.tile(scores.mean(0), (len(labels), 1)), np.full(len(labels), -1.0)
        matrix[places], bias[places] = scores, 0
        signed = outputs == 1 and len(labels) == 2
        return Imported(
            mixed(imported.ensemble, matrix, bias), imported.head, None if signed else tuple(labels)
        )
    if single_label and (outputs, len(labels)) == (1, 2) and len(imported.ensemble) == 1:
        return Imported(mixed(imported.ensemble, two_way), imported.head)
    if outputs != len(labels):
        raise InputError(f"the model gives {outputs} logits, but there are {len(labels)} labels")
    return imported


def _one_class(
    imported: Imported, only: object, labels: Sequence[str] | None, single_label: bool | None
) -> Imported:
    """A model that saw one class predicts it whatever its logit. It keeps the layers of any other shard's."""
    if labels is None:
        raise InputError(
            "the model saw only one class; give `labels` or `schema`, to say what the others are"
        )
    if len(labels) == 1:
        logits = signs_of([only], labels[0])
    elif single_label is False:
        raise picks_one_class()
    else:
        logits = np.where(np.arange(len(labels)) == _places([only], labels)[0], 1.0, -1.0)
    ensemble = mixed(imported.ensemble, np.zeros((len(labels), 1)), logits)
    return Imported(ensemble, imported.head, tuple(labels) if len(labels) > 2 else None)


def picks_one_class() -> InputError:
    return InputError(
        f"the labels are each yes or no, and the model does not fit them: {RANKS_ONLY}; "
        "train it with one sigmoid for each label"
    )


def by_label(
    classes: Any, labels: Sequence[str], single_label: bool | None, *, decides: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """As `align`, for a classifier that is only called: from its output to one logit for each label.

    `classes` are its own, or a list of them for each output. It gives a class if it `decides`, or scores.
    """
    several = np.ndim(classes[0]) > 0
    if several or len(labels) == 1:
        each = [np.asarray(own).tolist() for own in (classes if several else [classes])]
        if len(each) != len(labels):
            raise InputError(f"the model gives {len(each)} outputs, but there are {len(labels)} labels")
        signs = [signs_of(own, label) for own, label in zip(each, labels, strict=True)]

        def yes_or_no(output: np.ndarray) -> np.ndarray:
            columns = zip(output.reshape(len(output), -1).T, each, signs, strict=True)
            # A positive score stands for a classifier's last class.
            return np.column_stack(
                [
                    _one_hot(said, own) @ sign
                    if decides
                    else (said if len(own) > 1 else np.ones(len(said))) * sign[-1]
                    for said, own, sign in columns
                ]
            )

        return yes_or_no
    if single_label is False:
        raise picks_one_class()
    own = np.asarray(classes).tolist()
    places = _places(own, labels)

    def one_class(output: np.ndarray) -> np.ndarray:
        if len(own) == 1:
            output = np.ones((len(output), 1))
        elif decides:
            output = _one_hot(output.ravel(), own)
        elif output.ndim == 1:
            output = np.column_stack([-output, output])
        # A class that the shard lacked never wins, and is never a yes.
        logits = np.repeat(output.min(axis=1, keepdims=True).clip(None, 0) - 1.0, len(labels), axis=1)
        logits[:, places] = output
        return logits

    return one_class


def signs_of(classes: Sequence[object], label: str | None = None) -> np.ndarray:
    """1 for the class that means yes, and -1 for the other. A shard may hold only one of the two."""
    if len(classes) == 1:
        for pair in _NO_AND_YES:
            if (name := _name(classes[0])) in pair:
                return np.array([1.0 if name == pair[1] else -1.0])
        if label is not None and name == _name(label):
            return np.ones(1)
    return np.where(np.arange(len(classes)) == yes_among(classes, label), 1.0, -1.0)


def _one_hot(said: np.ndarray, classes: Sequence[object]) -> np.ndarray:
    return np.eye(len(classes))[[classes.index(each) for each in said.tolist()]]


def _name(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip().casefold()


def _places(classes: Sequence[object], labels: Sequence[str]) -> list[int]:
    """A class is a label's name. It is an index only where no name could be mistaken for one."""
    names = [_name(label) for label in labels]
    # Codes that differ only in case are different classes, which only their exact names can tell apart.
    known = {name: at if names.count(name) == 1 else -1 for at, name in enumerate(names)}
    if not any(name.isdecimal() for name in known):
        known |= {str(at): at for at in range(len(labels))}
    if len(labels) == 2:
        known = {"false": known.get("0", -1), "true": known.get("1", -1)} | known
    places = [labels.index(each) if each in labels else known.get(_name(each), -1) for each in classes]
    if -1 in places or len(set(places)) < len(places):
        raise InputError(
            "the model has a class that is not among the labels; fit it on the labels' names, "
            "or on their positions from 0"
        )
    return places


def mixed(ensemble: Ensemble, matrix: np.ndarray, bias: np.ndarray | float = 0.0) -> Ensemble:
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
