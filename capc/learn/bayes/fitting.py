"""Fit one model with given settings: logistic regression under a Gaussian prior, and a hidden layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import diags_array

from capc.data.records import Records
from capc.learn.bayes.axes import MAX_AXES, principal
from capc.learn.bayes.predictor import Predictor
from capc.learn.bayes.spread import Spread

HIDDEN_UNITS = 24
BIAS_SPREAD = 2.0
SHARED_SCALE_SPREAD, LABEL_SCALE_SPREAD = 0.5, 0.3

Objective = Callable[..., tuple[float, list[np.ndarray]]]


def minimise(objective: Objective, start: list[np.ndarray], *, steps: int = 80) -> list[np.ndarray]:
    """L-BFGS over several arrays. `objective(*arrays)` gives the loss and its gradient for each."""
    ends = np.cumsum([array.size for array in start])

    def unpack(flat: np.ndarray) -> list[np.ndarray]:
        return [flat[end - a.size : end].reshape(a.shape) for a, end in zip(start, ends, strict=True)]

    def pack(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)

    def flat_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradients = objective(*unpack(flat))
        return loss, pack(gradients)

    options = {"maxiter": steps, "ftol": 1e-6}
    return unpack(minimize(flat_objective, pack(start), jac=True, method="L-BFGS-B", options=options).x)


def targets_of(records: Records) -> np.ndarray:
    """The labels as every fit here takes them: 0, 1, or NaN where unknown."""
    return np.where(records.known_cells, records.y, np.nan).astype(np.float32)


def has_both_classes(y: np.ndarray) -> np.ndarray:
    return np.asarray((y == 1).any(axis=0) & (y == 0).any(axis=0))


def base_log_odds(y: np.ndarray) -> np.ndarray:
    """Each label's log odds before any feature is seen. Finite also where a class is absent."""
    odds = np.log(((y == 1).sum(axis=0) + 1) / ((y == 0).sum(axis=0) + 1))
    seen = ~np.isnan(y).all(axis=0)
    # A label that no record has is more likely as rare as the others than an even bet.
    return np.where(seen, odds, np.median(odds[seen])) if seen.any() else odds


def _smoothed(y: np.ndarray) -> np.ndarray:
    """Targets whose mean agrees with `base_log_odds`, so that a very rare label's scores straddle 0 too."""
    known = (~np.isnan(y)).sum(axis=0)
    return ((known * y + 1) / (known + 2)).astype(np.float32)


def log_loss(logits: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The loss of each row and label, and its derivative; both are 0 where the label is unknown."""
    logits = logits.astype(np.float32, copy=False)  # several times faster
    softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
    losses, error = softplus - y * logits, np.exp(logits - softplus) - y
    if (unknown := np.isnan(y)).any():
        losses[unknown] = error[unknown] = 0
    return losses, error


@dataclass(frozen=True, eq=False, repr=False)
class Prior:
    """A belief about the weights, which are `basis @ coordinates`.

    Each row of the coordinates is Gaussian over the labels. The mean's overall size is trusted less than its
    direction.
    """

    mean: np.ndarray
    spread: Spread
    basis: Any
    """A matrix, which may be sparse or one of scipy's linear operators."""

    @classmethod
    def around_zero(
        cls, feature_spread: np.ndarray, label_covariance: np.ndarray, x: np.ndarray | None = None
    ) -> Self:
        """If it is only for a fit to `x`, it may leave out the directions in which that fit stays at zero."""
        labels, basis = len(label_covariance), diags_array(feature_spread)
        if x is not None and _fewer_by_rows(len(x), len(feature_spread), labels):
            basis = basis @ principal(x * feature_spread, len(x))[1]
        rows = basis.shape[1]
        return cls(np.zeros((rows, labels)), Spread.alike(np.ones(rows), label_covariance), basis)


def _fewer_by_rows(rows: int, features: int, labels: int) -> bool:
    """Whether finding the rows' span costs less than the unknowns that it saves."""
    return features * labels > 1 << 14 and 0 < rows < min(features, MAX_AXES, 150 * labels**0.5)


def relevance_of(weights: np.ndarray, trust: float) -> np.ndarray:
    """Each feature's share of the prior variance, around 1, going by the size of its fitted weights."""
    size = np.square(weights).mean(axis=1) + 1e-12
    return 1 - trust + trust * size / size.mean()


def fit_linear(x: np.ndarray, y: np.ndarray, prior: Prior) -> Predictor:
    """The most probable logistic regression for all labels together."""
    x, terms = np.ascontiguousarray(x @ prior.basis, np.float32), prior.spread.terms
    offset, y = base_log_odds(y), _smoothed(y)

    # Every unknown is standard normal under the prior. L-BFGS sees each divided by its likely
    # posterior spread, which saves most of its steps.
    curvature = (~np.isnan(y)).sum(axis=0) / (2 + 2 * np.cosh(offset))
    energy = np.square(x).sum(axis=0) / max(len(x), 1)
    along_mean = curvature * np.square(x @ prior.mean).sum(axis=0) / max(len(x), 1)
    units = [
        (1 + information) ** -0.5
        for information in (
            *(energy[:, None] * term.curvature(curvature) for term in terms),
            SHARED_SCALE_SPREAD**2 * along_mean.sum(keepdims=True),
            LABEL_SCALE_SPREAD**2 * along_mean,
            BIAS_SPREAD**2 * curvature,
        )
    ]

    def model(unknowns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        *departures, shared_scale, label_scale, bias = unknowns
        scale = 1 + SHARED_SCALE_SPREAD * shared_scale + LABEL_SCALE_SPREAD * label_scale
        departure = sum(term.times(each) for term, each in zip(terms, departures, strict=True))
        return prior.mean * scale + departure, BIAS_SPREAD * bias

    def objective(*scaled: np.ndarray) -> tuple[float, list[np.ndarray]]:
        unknowns = [value * unit for value, unit in zip(scaled, units, strict=True)]
        coordinates, bias = model(unknowns)
        losses, error = log_loss(x @ coordinates.astype(np.float32) + (bias + offset).astype(np.float32), y)
        pull = (x.T @ error).astype(np.float64)
        pull_on_scale = (pull * prior.mean).sum(axis=0)
        gradients = [
            *(term.pulled(pull) for term in terms),
            SHARED_SCALE_SPREAD * pull_on_scale.sum(keepdims=True),
            LABEL_SCALE_SPREAD * pull_on_scale,
            BIAS_SPREAD * error.sum(axis=0, dtype=np.float64),
        ]
        loss = losses.sum(dtype=np.float64) + sum(np.vdot(value, value) for value in unknowns) / 2
        return loss, [(g + value) * unit for g, value, unit in zip(gradients, unknowns, units, strict=True)]

    best = minimise(objective, [np.zeros(unit.shape) for unit in units])
    coordinates, bias = model([value * unit for value, unit in zip(best, units, strict=True)])
    return Predictor.linear(prior.basis @ coordinates, bias)


@dataclass(frozen=True, eq=False, repr=False)
class Examples:
    """Labelled cases for a hidden layer to explain: their logits are `offset + gain * correction`."""

    x: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    gain: np.ndarray


def fit_hidden_layer(
    linear: Predictor,
    x: np.ndarray,
    y: np.ndarray,
    *,
    decay: float,
    seed: int,
    released: Examples | None = None,
) -> Predictor:
    """Add a hidden layer that learns what `linear` misses, in the records and in any released labels."""
    offset = linear.scores(x) + base_log_odds(y)
    y, gain = _smoothed(y), np.ones_like(offset)
    if released is not None:
        x, y = np.vstack([x, released.x]), np.vstack([y, released.y])
        offset, gain = np.vstack([offset, released.offset]), np.vstack([gain, released.gain])
    x, y, offset, gain = (array.astype(np.float32) for array in (x, y, offset, gain))

    def objective(*parameters: np.ndarray) -> tuple[float, list[np.ndarray]]:
        first, first_bias, last, last_bias = (p.astype(np.float32) for p in parameters)
        hidden = np.maximum(x @ first + first_bias, 0)
        losses, error = log_loss(offset + gain * (hidden @ last + last_bias), y)
        error *= gain
        hidden_error = (error @ last.T) * (hidden > 0)
        gradients = [x.T @ hidden_error, hidden_error.sum(axis=0), hidden.T @ error, error.sum(axis=0)]
        decays = (decay, decay, decay, BIAS_SPREAD**-2)
        penalty = sum(d * np.vdot(p, p) for d, p in zip(decays, parameters, strict=True)) / 2
        return losses.sum(dtype=np.float64) + penalty, [
            g + d * p for g, d, p in zip(gradients, decays, parameters, strict=True)
        ]

    rng = np.random.default_rng(seed)
    features, labels = linear.weights.shape
    start = [
        rng.normal(0, features**-0.5, (features, HIDDEN_UNITS)),
        np.zeros(HIDDEN_UNITS),
        rng.normal(0, 0.1 * HIDDEN_UNITS**-0.5, (HIDDEN_UNITS, labels)),
        np.zeros(labels),
    ]
    first, first_bias, last, last_bias = minimise(objective, start, steps=60)
    return replace(
        linear, bias=linear.bias + last_bias, hidden_in=first, hidden_bias=first_bias, hidden_out=last
    )
