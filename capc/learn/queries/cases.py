"""Ways to pick real cases from the querier's pool. Each gives `count` different rows."""

import numpy as np
from scipy.special import entr, expit, softmax

from capc.learn.bayes.axes import Axes

BATCHES = 12


def diverse(cases: np.ndarray, count: int, earlier: np.ndarray) -> np.ndarray:
    """Rows whose directions, with those of the `earlier` queries, spread as evenly as they can.

    Random cases crowd along a few axes and leave the others unmeasured. This is a greedy D-optimal
    design: after a start from the first rows, each batch takes those that the others say least about.
    """
    axes = Axes.of(np.vstack([cases, earlier]))
    directions, asked = axes.directions(cases), axes.directions(earlier)
    known = asked.T @ asked + 0.1 * np.eye(directions.shape[1])
    rows, rest = np.split(np.arange(len(cases)), [count // BATCHES])
    for size in np.diff(np.linspace(len(rows), count, BATCHES).round().astype(int)):
        information = directions[rows].T @ directions[rows] + known
        leverage = (directions[rest] @ np.linalg.inv(information) * directions[rest]).sum(axis=1)
        rest = rest[np.argsort(-leverage, kind="stable")]
        rows, rest = np.concatenate([rows, rest[:size]]), rest[size:]
    return rows


def by_entropy(scores: np.ndarray, count: int, *, single_label: bool) -> np.ndarray:
    """The rows whose balanced predictions have the most entropy."""
    probabilities = softmax(scores, axis=1) if single_label else expit(np.hstack([scores, -scores]))
    return np.argsort(-entr(probabilities).sum(axis=1), kind="stable")[:count]


def by_margin(scores: np.ndarray, count: int, *, single_label: bool) -> np.ndarray:
    """The rows that are closest to a change of decision: of the best class, or of any one label."""
    if single_label and scores.shape[1] > 1:
        margins = np.diff(np.sort(scores, axis=1)[:, -2:], axis=1)[:, 0]
    else:
        margins = np.abs(scores).min(axis=1)
    return np.argsort(margins, kind="stable")[:count]
