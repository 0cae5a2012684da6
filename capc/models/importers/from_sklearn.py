"""Turn a fitted scikit-learn classifier, with its scalers, into an ensemble of one."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import preprocessing
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from capc.errors import InputError
from capc.models.columns import given_names
from capc.models.importers import steps
from capc.models.importers.imported import Imported, finish, refusal, verify
from capc.models.importers.outputs import by_label, yes_among
from capc.models.importers.steps import Value

_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
)
_SHAPING = ("hidden_layer_sizes", "activation", "clip")
_BY_CLASS = ("predict", "decision_function", "predict_proba", "predict_log_proba")
_SUPPORTED = (
    "linear classifiers, MLPClassifier with relu or identity, OneVsRestClassifier and MultiOutputClassifier "
    "of those, and pipelines with StandardScaler, MinMaxScaler, MaxAbsScaler or RobustScaler"
)


def read_sklearn(
    estimator: Any, input_shape: Sequence[int] | None = None, input_bound: float = 4.0
) -> Imported:
    name = type(estimator).__name__
    if problems := list(_problems(estimator, "")):
        raise refusal(name, problems, _SUPPORTED)
    parts = _parts(estimator)
    features = parts[0].n_features_in_
    if input_shape is not None and tuple(input_shape) != (features,):
        raise InputError(f"{name} takes {features} features, but one input is {tuple(input_shape)}")
    imported = finish(_scores(estimator, Value.query((1, features))))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        if isinstance(parts[-1], OneVsRestClassifier) and not _is_multilabel(parts[-1]):
            imported = _as_one_layer(estimator, imported, features)
        verify(name, imported, lambda x: _original(estimator, x.astype(np.float64)), input_bound)
    classes = None if _is_multilabel(parts[-1]) else tuple(parts[-1].classes_.tolist())
    return replace(imported, classes=classes, columns=given_names(_fitted_columns(estimator)))


def wrap_estimator(
    estimator: Any, method: Any, labels: Sequence[str], single_label: bool | None
) -> tuple[Callable[[np.ndarray], np.ndarray], tuple[str, ...]]:
    """Any estimator's `method` as a function from rows to the labels' logits, and its columns' names.

    This is for public queries. Its classes are matched to the labels by the rules of an import.
    """
    columns, classes = _fitted_columns(estimator), getattr(estimator, "classes_", None)
    name = getattr(method, "__name__", "")
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray
    if classes is not None and name in _BY_CLASS and not _gives_indicators(estimator):
        convert = by_label(classes, labels, single_label, decides=name == "predict")

    def function(x: np.ndarray) -> np.ndarray:
        if not columns:
            return convert(np.asarray(method(x)))
        import pandas as pd

        # A pipeline may pick its columns by name.
        return convert(np.asarray(method(pd.DataFrame(x, columns=list(columns)))))

    return function, given_names(columns)


def _fitted_columns(estimator: Any) -> tuple[str, ...]:
    return tuple(getattr(next(iter(_parts(estimator)), None), "feature_names_in_", ()))


def _gives_indicators(estimator: Any) -> bool:
    """Then its `classes_` only number its outputs, and each output is 0 or 1."""
    last = _parts(estimator)[-1]
    return _is_multilabel(last) and not isinstance(last, MultiOutputClassifier)


def _as_one_layer(estimator: Any, branched: Imported, features: int) -> Imported:
    """A branch for each class would show other parties which classes the shard holds."""
    if any(layer.op == "relu" for layer in branched.ensemble.architecture.layers) or branched.head:
        raise InputError(
            "OneVsRestClassifier on a class column must be linear, or its shape would show which classes "
            "the shard holds; use MLPClassifier by itself, and no scaler that clips"
        )
    scores = _original(estimator, np.vstack([np.zeros(features), np.eye(features)]))
    return finish(steps.linear(Value.query((1, features)), (scores[1:] - scores[0]).T, scores[0]))


def _parts(estimator: Any) -> list[Any]:
    """The scalers, and then the classifier. A search stands for its winner."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not isinstance(estimator, Pipeline):
        return [estimator]
    return [part for _, step in estimator.steps if step not in (None, "passthrough") for part in _parts(step)]


def _problems(estimator: Any, within: str) -> Iterator[str]:
    parts = _parts(estimator)
    for searched in getattr(estimator, "best_params_", ()):
        if searched.endswith(_SHAPING) or searched in getattr(estimator.estimator, "named_steps", ()):
            yield f"{within}a search over {searched}: other parties see the shape, so fix it beforehand"
    if not parts:
        yield "Pipeline: it has no steps"
    for at, part in enumerate(parts, 1):
        place = within + (f"step {at} ({type(part).__name__})" if len(parts) > 1 else type(part).__name__)
        if at < len(parts) and not isinstance(part, _SCALERS):
            yield f"{place}: it is not a supported scaler"
        elif not _is_fitted(part):
            yield f"{place}: it has not been fitted"
        elif at < len(parts):
            continue
        elif isinstance(part, OneVsRestClassifier | MultiOutputClassifier):
            for each in part.estimators_:
                if len(getattr(each, "classes_", ())) != 2:
                    yield f"{place}: each of its outputs must have been fitted on exactly two classes"
                else:
                    yield from _problems(each, f"{place}, ")
        elif isinstance(part, MLPClassifier):
            if part.activation not in ("relu", "identity"):
                yield f"{place}: the activation {part.activation} is not supported"
        elif not (is_classifier(part) and hasattr(part, "coef_") and hasattr(part, "decision_function")):
            yield f"{place}: it is not a linear classifier"
        elif hasattr(part, "support_") and len(part.classes_) > 2:
            yield f"{place}: it votes between pairs of classes; use LinearSVC"


def _is_fitted(part: Any) -> bool:
    try:
        check_is_fitted(part)
    except (NotFittedError, TypeError):
        return False
    return True


def _is_multilabel(classifier: Any) -> bool:
    binarizer = getattr(classifier, "_label_binarizer", getattr(classifier, "label_binarizer_", None))
    return isinstance(classifier, MultiOutputClassifier) or getattr(binarizer, "y_type_", "").startswith(
        "multilabel"
    )


def _scores(estimator: Any, x: Value) -> Value:
    *scalers, last = _parts(estimator)
    for scaler in scalers:
        x = _scaled(scaler, x)
    if isinstance(last, OneVsRestClassifier | MultiOutputClassifier):
        each = [(_scores(one, x), _sign(one)) for one in last.estimators_]
        joined = steps.concat([v if sign > 0 else steps.affine(v, -1.0) for v, sign in each], 1)
        return replace(joined, head=each[0][0].head)
    if not isinstance(last, MLPClassifier):
        weight = last.coef_.toarray() if sparse.issparse(last.coef_) else last.coef_
        return steps.linear(x, np.atleast_2d(weight), last.intercept_)
    for at, (weight, bias) in enumerate(zip(last.coefs_, last.intercepts_, strict=True)):
        x = steps.linear(steps.relu(x) if at and last.activation == "relu" else x, weight.T, bias)
    return steps.head(x, "softmax" if last.out_activation_ == "softmax" else "sigmoid")


def _sign(binary: Any) -> int:
    return 1 if yes_among(binary.classes_.tolist()) else -1


def _scaled(scaler: Any, x: Value) -> Value:
    # Every scaler is affine in each feature, but for its clipping.
    if isinstance(scaler, preprocessing.MinMaxScaler):
        x = steps.affine(x, scaler.scale_, scaler.min_)
        return steps.clip(x, *scaler.feature_range) if scaler.clip else x
    centre = scaler.mean_ if getattr(scaler, "with_mean", False) else getattr(scaler, "center_", None)
    factor = 1.0 if scaler.scale_ is None else 1 / scaler.scale_
    x = steps.affine(x, factor, 0.0 if centre is None else -centre * factor)
    return steps.clip(x, -1, 1) if getattr(scaler, "clip", False) else x


def _original(estimator: Any, x: np.ndarray) -> np.ndarray:
    """scikit-learn's own scores: probabilities for an MLP, and else the decision function."""
    *scalers, last = _parts(estimator)
    for scaler in scalers:
        x = scaler.transform(x.copy())
    if isinstance(last, OneVsRestClassifier | MultiOutputClassifier):
        squashed = isinstance(_parts(last.estimators_[0])[-1], MLPClassifier)
        columns = [(_original(one, x), _sign(one)) for one in last.estimators_]
        return np.column_stack([scores if sign > 0 else squashed - scores for scores, sign in columns])
    if isinstance(last, MLPClassifier):
        return last.predict_proba(x)[:, -last.n_outputs_ :]
    return last.decision_function(x)
