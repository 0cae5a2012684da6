"""Gradient descent on many small networks at once, with no path from one shard to another's network.

Every network takes the same number of steps on batches of the same size, both set by the declared
shard size. Batches are drawn with replacement, so nothing is padded to the largest shard.
A GPU gets one batch at a time, so no record has a say in whether its memory suffices.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from capc.data.records import Records
from capc.device import CPU, choose_device, fall_back

BLOCK = 128  # networks that step together: few enough to stay in the processor's cache
GPU_BLOCK = 512
BATCH = 32
EPOCHS = 20
MIN_STEPS, MAX_STEPS = 15, 1000
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.05, 0.8, 0.01
UNKNOWN = -1  # a target that is neither yes nor no, and so has no weight in the loss

Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets, each (networks, BATCH, columns)


def train_mlps(
    records: Records,
    shard: np.ndarray,
    prevalence: np.ndarray,
    *,
    start: list[tuple[np.ndarray, np.ndarray]],
    streams: list[np.random.Generator],
    shard_size: float,
    report: Callable[[int], None],
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the hidden and the output layer of each shard's network. An empty shard's are meaningless."""
    teachers = len(streams)
    steps = int(np.clip(EPOCHS * shard_size / BATCH, MIN_STEPS, MAX_STEPS))
    sizes = np.bincount(shard, minlength=teachers)
    members = np.split(np.argsort(shard, kind="stable"), np.cumsum(sizes)[:-1])
    # Empty shards train on one blank row, so that every block keeps its shape.
    x = np.concatenate([records.x, np.zeros((1, records.x.shape[1]))], dtype=np.float32)
    targets = np.where(records.known_cells, records.y, np.float32(UNKNOWN))
    y = np.concatenate([targets, np.zeros((1, records.y.shape[1]))], dtype=np.float32)
    members = [rows if len(rows) else np.array([len(records)]) for rows in members]

    (first, first_bias), (last, last_bias) = start
    parameters = [first * np.float32(0.5), first_bias.copy(), last * np.float32(0.1), last_bias.copy()]
    device = choose_device()
    together = BLOCK if device == CPU else GPU_BLOCK
    for begin in range(0, teachers, together):
        block = slice(begin, begin + together)
        batches = [
            rows[stream.integers(len(rows), size=(steps, BATCH))]
            for rows, stream in zip(members[block], streams[block], strict=True)
        ]
        own, by_step = [p[block] for p in parameters], np.stack(batches, axis=1)
        try:
            _descend_on(device, own, ((x[rows], y[rows]) for rows in by_step), prevalence[block])
        except RuntimeError as error:
            device = fall_back(device, error, "the teachers' training")
            _descend_on(device, own, ((x[rows], y[rows]) for rows in by_step), prevalence[block])
        report(min(begin + together, teachers))

    # Centre each logit on the teacher's own rows, so that rare labels get their share of yes votes.
    first, first_bias, last, last_bias = parameters
    for index, rows in enumerate(members):
        last_bias[index] = -last[index] @ np.maximum(x[rows] @ first[index].T + first_bias[index], 0).mean(0)
    return [(first, first_bias), (last, last_bias)]


def _descend_on(
    device: str, parameters: list[np.ndarray], batches: Iterable[Batch], prevalence: np.ndarray
) -> None:
    """Train one block in place. If the device fails, the parameters are as they were."""
    if device == CPU:
        _descend(parameters, batches, prevalence, place=np.asarray, sigmoid=expit)
        return
    import torch

    place = partial(torch.tensor, device=device)
    placed = [place(parameter) for parameter in parameters]
    _descend(placed, batches, prevalence, place=place, sigmoid=torch.sigmoid)
    for parameter, trained in zip(parameters, [each.cpu().numpy() for each in placed], strict=True):
        parameter[...] = trained


def _descend(
    parameters: list[Any],
    batches: Iterable[Batch],
    prevalence: np.ndarray,
    *,
    place: Callable[[np.ndarray], Any],
    sigmoid: Callable[[Any], Any],
) -> None:
    """Minimise the class-balanced log loss in place, in words that numpy and torch share."""
    first, first_bias, last, last_bias = parameters
    share = prevalence[:, None, :].astype(np.float32)
    both_classes = (share > 0) & (share < 1)
    per_cell = both_classes / np.float32(2 * BATCH * np.sqrt(share.shape[2]))
    positive_weight = place(per_cell / share.clip(1e-3))
    negative_weight = place(per_cell / (1 - share).clip(1e-3))
    velocities = [place(np.zeros(parameter.shape, np.float32)) for parameter in parameters]
    for x, y in batches:
        inputs, targets = place(x), place(y)
        hidden = (inputs @ first.mT + first_bias[:, None]).clip(0)
        error = sigmoid(hidden @ last.mT + last_bias[:, None]) - targets
        error *= (targets == 1) * positive_weight + (targets == 0) * negative_weight
        hidden_error = (error @ last) * (hidden > 0)
        gradients = [hidden_error.mT @ inputs, hidden_error.sum(1), error.mT @ hidden, error.sum(1)]
        # Each network's own gradient norm caps its step, so wide inputs cannot make it diverge.
        norm = sum((g * g).reshape(len(g), -1).sum(1) for g in gradients) ** 0.5
        damping = 1 / norm.clip(1)
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity *= MOMENTUM
            velocity += gradient * damping.reshape(-1, *[1] * (gradient.ndim - 1)) + WEIGHT_DECAY * parameter
            parameter -= LEARNING_RATE * velocity
