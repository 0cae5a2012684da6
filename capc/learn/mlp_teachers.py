"""Gradient descent on many small networks at once, with no path from one shard to another's network.

Every network takes the same number of steps on batches of the same size, both set by the declared
shard size. Batches are drawn with replacement, so nothing is padded to the largest shard.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from capc.data.records import Records

BLOCK = 128  # networks that step together: few enough to stay in the processor's cache
BATCH = 32
EPOCHS = 20
FEWEST_STEPS, MOST_STEPS = 15, 1000
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.05, 0.8, 0.01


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
    steps = int(np.clip(EPOCHS * shard_size / BATCH, FEWEST_STEPS, MOST_STEPS))
    sizes = np.bincount(shard, minlength=teachers)
    members = np.split(np.argsort(shard, kind="stable"), np.cumsum(sizes)[:-1])
    # Empty shards train on one blank row, so that every block keeps its shape.
    x = np.concatenate([records.x, np.zeros((1, records.x.shape[1]))], dtype=np.float32)
    y = np.concatenate([records.y, np.zeros((1, records.y.shape[1]))], dtype=np.float32)
    members = [rows if len(rows) else np.array([len(records)]) for rows in members]

    (first, first_bias), (last, last_bias) = start
    parameters = [first * np.float32(0.5), first_bias.copy(), last * np.float32(0.1), last_bias.copy()]
    for begin in range(0, teachers, BLOCK):
        block = slice(begin, begin + BLOCK)
        batches = [
            rows[stream.integers(len(rows), size=(steps, BATCH))]
            for rows, stream in zip(members[block], streams[block], strict=True)
        ]
        _descend([p[block] for p in parameters], x, y, np.stack(batches, axis=1), prevalence[block])
        report(min(begin + BLOCK, teachers))

    # Centre each logit on the teacher's own rows, so that rare labels get their share of yes votes.
    first, first_bias, last, last_bias = parameters
    for index, rows in enumerate(members):
        last_bias[index] = -last[index] @ np.maximum(x[rows] @ first[index].T + first_bias[index], 0).mean(0)
    return [(first, first_bias), (last, last_bias)]


def _descend(
    parameters: list[np.ndarray], x: np.ndarray, y: np.ndarray, batches: np.ndarray, prevalence: np.ndarray
) -> None:
    """Minimise the class-balanced log loss in place. `batches` holds rows as (steps, networks, BATCH)."""
    first, first_bias, last, last_bias = parameters
    share = prevalence[:, None, :].astype(np.float32)
    both_classes = (share > 0) & (share < 1)
    per_cell = both_classes / np.float32(2 * BATCH * np.sqrt(y.shape[1]))
    positive_weight, negative_weight = per_cell / share.clip(1e-3), per_cell / (1 - share).clip(1e-3)
    velocities = [np.zeros_like(parameter) for parameter in parameters]
    for rows in batches:
        inputs, targets = x[rows], y[rows]
        hidden = np.maximum(inputs @ first.mT + first_bias[:, None], 0)
        error = expit(hidden @ last.mT + last_bias[:, None]) - targets
        error *= np.where(targets > 0, positive_weight, negative_weight)
        hidden_error = (error @ last) * (hidden > 0)
        gradients = [hidden_error.mT @ inputs, hidden_error.sum(1), error.mT @ hidden, error.sum(1)]
        # Each network's own gradient norm caps its step, so wide inputs cannot make it diverge.
        norm = np.sqrt(sum(np.square(g).reshape(len(g), -1).sum(1) for g in gradients))
        damping = 1 / np.maximum(norm, 1)
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity *= MOMENTUM
            velocity += (gradient.T * damping).T + WEIGHT_DECAY * parameter
            parameter -= LEARNING_RATE * velocity
