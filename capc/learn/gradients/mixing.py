"""A weighted sum of a site's own model and a shared one, for where their weights cannot be merged."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

from capc.data.records import Records
from capc.learn.bayes.fitting import base_log_odds
from capc.learn.bayes.validation import Folds, advantage
from capc.learn.gradients.shared_model import SharedModel
from capc.learn.settings import as_cases
from capc.models.architecture import MAX_LAYERS, Architecture
from capc.models.ensemble import Ensemble
from capc.models.layers import Layer, Scale, Sum

SHARES = (0.25, 0.5, 0.75, 0.9, 1.0)
_MIN_PROBABILITY = 1e-4

NO_HELP = "Cross-validation on the querier's own records found no help in the shared model."


@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """It scores as the student that it was made from does, and learns no further."""

    model: Ensemble
    single_label: bool
    share: float
    """The shared model's."""
    untaught: list[int]
    records: Records
    held_out: np.ndarray
    """The logits of the site's `records`, each from a fit that did not see it."""

    kept_old = False
    reason = ""

    def scores(self, x: np.ndarray) -> np.ndarray:
        """One score for each case and label. The decision is `score > 0`, or the top class."""
        logits = self.model.logits(as_cases("the cases", x, self.model.architecture.sizes[0]))[0]
        return log_softmax(logits, axis=1) if self.single_label else logits


def mixed(
    student: Any,
    shared: SharedModel,
    folds: Folds,
    held_out: np.ndarray,
    cases: np.ndarray,
    *,
    balanced: bool,
    trust: float = 0.0,
) -> Mixture | None:
    """The best mixture, if it beats `student` by a standard error.

    Otherwise that in which the shared model has the share `trust`, if any, unless `student` so beats it.
    `held_out` has the student's logits for the records of `folds`, each from a fit that did not see it.
    With `balanced` they are log odds less the prevalence's, and the shared model's are made so too.
    """
    single_label, offset = shared.single_label, base_log_odds(folds.y)
    with np.errstate(all="ignore"):
        theirs, on_cases = (shared.model.logits(x)[0].astype(np.float64) for x in (folds.records.x, cases))
    too_deep = len(shared.model.architecture.layers) + len(student.model.architecture.layers) > MAX_LAYERS - 3
    if too_deep or not (np.abs(np.vstack([theirs, on_cases])) < 1e6).all():
        return None
    if shared.measurement is None:
        shared, theirs = _fine_tuned(shared, folds)
        on_cases = shared.model.logits(cases)[0].astype(np.float64)
    average = (softmax(on_cases, axis=1) if single_label else expit(on_cases)).mean(axis=0)
    bias = (
        -(np.log if single_label else logit)(average.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)) * balanced
    )
    # Clipped gradients leave a model too sure or too unsure, so it is brought to the student's size.
    own_size, size = (each.std(axis=0).mean() + 1e-9 for each in (held_out, on_cases))
    factor = float(np.clip(own_size / size, 0.25, 1))

    def unseen(share: float) -> np.ndarray:
        return np.asarray((1 - share) * held_out + share * factor * (theirs + bias))

    def losses(share: float) -> np.ndarray:
        logits = unseen(share)
        if single_label:
            return _class_losses(logits + balanced * offset, folds)
        return folds.losses(logits - (not balanced) * offset)

    alone, tried = losses(0), {share: losses(share) for share in SHARES}
    if any(advantage(each, alone) > 0 for each in tried.values()):
        share = min(tried, key=lambda share: tried[share].sum())
    elif trust and advantage(alone, losses(trust)) < 0:
        share = trust
    else:
        return None
    model = _summed([student.model, shared.model], [1 - share, share * factor], share * factor * bias)
    return Mixture(model, single_label, share, [], folds.records, unseen(share))


def _fine_tuned(shared: SharedModel, folds: Folds) -> tuple[SharedModel, np.ndarray]:
    """A network, trained further on the site's records if that helps; and its held-out logits for them."""
    from capc.learn.networks.fine_tuning import fine_tuned

    def losses(logits: np.ndarray) -> np.ndarray:
        if shared.single_label:
            return _class_losses(logits, folds)
        return folds.losses(
            logits - logit(expit(logits).mean(0).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
        )

    model, held_out = fine_tuned(shared.model, folds, losses, single_label=shared.single_label)
    return SharedModel(model, shared.single_label), held_out


def _class_losses(logits: np.ndarray, folds: Folds) -> np.ndarray:
    by_row = (
        -(log_softmax(t * logits, axis=1) * (folds.y == 1)).sum(axis=1) for t in np.geomspace(0.25, 8, 16)
    )
    return np.bincount(np.unique(folds.records.person, return_inverse=True)[1], min(by_row, key=np.sum))


def _summed(models: list[Ensemble], factors: list[float], bias: np.ndarray) -> Ensemble:
    """Two `models` side by side, as one whose logits are their weighted sum."""
    layers: list[Layer] = []
    weights: dict[int, np.ndarray] = {}
    biases: dict[int, np.ndarray] = {}
    ends = []
    for model, factor in zip(models, factors, strict=True):
        start = len(layers)
        for layer in model.architecture.layers:
            layers.append(layer.model_copy(update={"inputs": tuple(i and i + start for i in layer.inputs)}))
        weights |= {start + at: each for at, each in model.weights.items()}
        biases |= {start + at: each for at, each in model.biases.items()}
        weights[len(layers)] = np.full((1, len(bias), 1), factor, np.float32)
        biases[len(layers)] = np.zeros((1, len(bias)), np.float32)
        layers.append(Scale(inputs=(len(layers),)))
        ends.append(len(layers))
    biases[len(layers)] = bias[None].astype(np.float32)
    layers.append(Sum(inputs=tuple(ends), signs=(1, 1)))
    return Ensemble(
        Architecture(input_shape=models[0].architecture.input_shape, layers=tuple(layers)), weights, biases
    )
