"""DP-SGD and Adaptive DP-SGD, the baselines that studies compare voting with."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from capc.data.records import Records
from capc.device import choose_device
from capc.errors import InputError
from capc.learn.networks.clipping import Clipper
from capc.learn.settings import check_count, check_positive
from capc.privacy.sampled import epsilon_of, least_multiplier, schedule

# Momentum beat Adam on validation records, for linear and one-hidden-layer models alike.
_MOMENTUM = 0.9
# The result is the mean of the weights over this last share of the steps, which averages noise away.
_AVERAGED = 0.5


@dataclass(frozen=True)
class PrivateTraining:
    epsilon: float  # an upper bound, for replacing, adding or removing one person
    multiplier: float  # the first step's noise deviation over the clip norm
    steps: int


def train_dp_sgd(
    model: nn.Module,
    records: Records,
    *,
    people: int,
    epsilon: float,
    delta: float,
    single_label: bool,
    epochs: float,
    batch_size: int,
    learning_rate: float,
    clip_norm: float,
    noise_decay: float = 1.0,
    label_weights: np.ndarray | None = None,
    seed: int,
) -> PrivateTraining:
    """Train `model`, which maps rows to logits, in place, at a cost of (ε, δ) to each person.

    This is a baseline for studies: a trusted curator sees every record in the clear, and the noise is
    floating-point and seeded. Whoever knows the seed gets past the guarantee, so release no such model.

    `people` is the declared, rough number of people. Each step samples people at the rate
    `batch_size / people` and takes one row of each. `noise_decay` is the last multiplier over the first;
    below 1 it gives Adaptive DP-SGD. `label_weights` weigh each label's positives. They and the model's
    first weights must not come from these records. Dropout is off, and frozen layers stay as they are.
    The optimiser is SGD with momentum and step size `learning_rate / clip_norm`; 1 is a good first rate.
    """
    for name, count in {"people": people, "batch_size": batch_size}.items():
        check_count(name, count, least=1)
    for name, value in {"epochs": epochs, "learning_rate": learning_rate, "clip_norm": clip_norm}.items():
        check_positive(name, value)
    check_count("seed", seed, least=0)
    _check_records(records, single_label)
    inputs, labels = records.x.shape[1], records.y.shape[1]
    device = choose_device()
    tensor = partial(torch.tensor, dtype=torch.float32, device=device)
    weights = tensor(_checked_weights(label_weights, labels))
    clipper = Clipper(model, inputs=inputs, labels=labels, clip_norm=clip_norm, device=device)

    expected = min(batch_size, people)
    rate, steps = expected / people, math.ceil(epochs * people / expected)
    first = least_multiplier(epsilon, delta, rate, steps, "replace", noise_decay)
    multipliers = schedule(first, steps, noise_decay)

    x, y, known = tensor(records.x), tensor(records.y), tensor(records.known_cells)
    sampling, noise = np.random.default_rng(seed).spawn(2)
    sample = _sampler(records, rate, sampling)
    # In units of the clip norm, so that the two can be tuned apart.
    optimizer = torch.optim.SGD(clipper.parameters, lr=learning_rate / clip_norm, momentum=_MOMENTUM)
    averaged = math.ceil(steps * _AVERAGED)
    means = [torch.zeros_like(parameter) for parameter in clipper.parameters]
    for step, multiplier in enumerate(multipliers):
        # An empty sample takes its step too: skipping it would show that it was empty.
        for parameter in clipper.parameters:
            parameter.grad = tensor(noise.normal(0, multiplier * clip_norm, parameter.shape))
        batch = torch.from_numpy(sample()).to(device)
        for start in range(0, len(batch), clipper.rows_at_once):
            rows = batch[start : start + clipper.rows_at_once]
            x_rows, y_rows, known_rows = (table.index_select(0, rows) for table in (x, y, known))
            clipper.add(x_rows, partial(_losses, y_rows, known_rows, weights, single_label))
        for parameter in clipper.parameters:
            assert parameter.grad is not None
            parameter.grad /= expected
        optimizer.step()
        if step >= steps - averaged:
            for mean, parameter in zip(means, clipper.parameters, strict=True):
                mean.add_(parameter.detach(), alpha=1 / averaged)

    if not all(mean.isfinite().all() for mean in means):
        raise InputError("DP-SGD diverged. Lower learning_rate, or scale the inputs.")
    with torch.no_grad():
        for target, mean in zip((p for p in model.parameters() if p.requires_grad), means, strict=True):
            target.copy_(mean)
    return PrivateTraining(epsilon_of(multipliers, rate, delta), first, steps)


def _sampler(records: Records, rate: float, rng: np.random.Generator) -> Callable[[], NDArray[np.intp]]:
    """Draws a Poisson sample of people, and one row of each."""
    order = np.argsort(records.person, kind="stable")
    _, starts, counts = np.unique(records.person[order], return_index=True, return_counts=True)

    def sample() -> NDArray[np.intp]:
        chosen = np.flatnonzero(rng.random(len(starts)) < rate)
        return order[starts[chosen] + (rng.random(len(chosen)) * counts[chosen]).astype(np.intp)]

    return sample


def _losses(y: Tensor, known: Tensor, weights: Tensor, single_label: bool, logits: Tensor) -> Tensor:
    if single_label:
        return -(functional.log_softmax(logits, 1) * y * known * weights).sum(1)
    cell_weights = known * (1 + y * (weights - 1))
    return functional.binary_cross_entropy_with_logits(logits, y, cell_weights, reduction="none").sum(1)


def _check_records(records: Records, single_label: bool) -> None:
    if records.x.ndim != 2 or not np.isfinite(records.x).all():
        raise InputError("DP-SGD needs x as flat rows of finite numbers, as capc.load encodes them.")
    if single_label and (records.y.shape[1] < 2 or ((records.y & records.known_cells).sum(1) > 1).any()):
        raise InputError(
            "single_label needs a column for each class and at most one class a row. Pass single_label=False."
        )


def _checked_weights(label_weights: np.ndarray | None, labels: int) -> np.ndarray:
    weights = np.ones(labels) if label_weights is None else np.asarray(label_weights)
    numeric = weights.dtype.kind in "fiu"
    if not (numeric and weights.shape == (labels,) and (np.isfinite(weights) & (weights > 0)).all()):
        raise InputError(f"label_weights must be {labels} positive numbers, one for each label.")
    return weights
