"""Made-up queries, which measure linear teachers better than real cases do."""

import numpy as np

from capc.data.memory import check_room
from capc.learn.bayes.axes import Axes, blocks

PRECISION_PER_PROBE = 40.0
"""About what one answer adds, where the scores have unit variance and the noise is the default plan's."""
RESERVE = 0.1  # for directions that the prior may have underrated


def make_probes(
    axes: Axes, relevance: np.ndarray, count: int, *, input_bound: float, seed: int
) -> np.ndarray:
    """Spread `count` queries over all directions, and most over those of the features with most `relevance`.

    They come in orthogonal blocks, so that no direction is measured twice while another waits.
    """
    rank, inputs = len(axes.variances), len(axes.vectors)
    # In singles, and once more while they are checked or sent.
    check_room(
        8 * count * inputs, f"{count:,} probes of {inputs:,} inputs", "Ask fewer, or keep fewer columns."
    )
    if not count or not rank:
        return np.zeros((count, inputs), np.float32)
    loadings = axes.loadings(relevance)
    variances, rotation = np.linalg.eigh(loadings.T @ loadings)

    rng = np.random.default_rng(seed)
    bases = np.linalg.qr(rng.standard_normal((-(-count // rank), rank, rank))).Q
    # QR fixes a sign in each block, which would lean the probes one way.
    even = bases.reshape(-1, rank)[:count] * rng.choice([-1, 1], (count, 1))
    directions = even * np.sqrt(_shares(variances.clip(1e-12), count)) @ rotation.T
    probes = np.empty((count, inputs), np.float32)
    for rows in blocks(*probes.shape):
        x = directions[rows] / np.sqrt(axes.variances) @ axes.vectors.T
        # A linear teacher ignores a query's length. Other teachers know best the length of a real case.
        to_typical = np.sqrt(axes.variances.sum()) / np.linalg.norm(x, axis=1)
        probes[rows] = x * np.minimum(to_typical, input_bound / np.abs(x).max(axis=1))[:, None]
    return probes.clip(-input_bound, input_bound, out=probes)


def _shares(variances: np.ndarray, count: int) -> np.ndarray:
    """Each direction's share of the probes, by water-filling: a few probes go only where most is unknown."""
    variances = variances / variances.sum()
    precisions = np.sort(1 / variances)
    levels = (PRECISION_PER_PROBE * count + precisions.cumsum()) / np.arange(1, len(precisions) + 1)
    shares = (levels.min() - 1 / variances).clip(0) * np.sqrt(variances)
    return shares / shares.sum() + RESERVE * variances
