"""The first sums of an evaluation: the people with each label, where their scores lie, and both together.

Arrays end in (labels, 2) or (labels, 2, bins), for the people without a label and those with it. No record's
vector is ever long enough to be clipped here, so these counts have no bias. The guardian sees each sum's
length, so that follows from the declared people, and never from an earlier sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from capc.learn.across_sites.models import Sent, carrying
from capc.learn.metrics import MIN_PEOPLE
from capc.sums.asking import Sums
from capc.sums.histogram import MAX_KNOTS, Histogram

SURE = 3.0
"""Deviations of noise, beyond which a count is taken to be real."""
_SEARCHES = (0.4, 0.6)
_LEAST_BINS, _MOST_BINS = 5, 64
_BASELINE = 0.7
"""The weight of the baseline's histogram. The model's own also gives the calibration."""


@dataclass(frozen=True, eq=False, repr=False)
class Counts:
    people: np.ndarray
    noise: np.ndarray

    @property
    def enough(self) -> np.ndarray:
        """For each label, whether both of its sides stand clear of the noise."""
        return (self.people > np.maximum(MIN_PEOPLE - 0.01, SURE * self.noise)).all(axis=1)


@dataclass(frozen=True, eq=False, repr=False)
class Binned:
    """One model's scores on one label."""

    knots: np.ndarray
    people: np.ndarray
    """(2, bins), which add up to the label's counts. Noise may make one negative."""
    noise: np.ndarray
    """(2,): on each bin."""
    through: np.ndarray
    """For each bin, the sum of how far through its range of risks each person lies."""
    through_noise: float

    @property
    def shares(self) -> np.ndarray:
        """Each side's distribution over the bins."""
        return np.array([_distribution(side, side.sum()) for side in self.people])

    @property
    def relative_noise(self) -> np.ndarray:
        return self.noise / self.people.sum(axis=1)


def side_weights(importance: np.ndarray, single_label: bool) -> np.ndarray:
    """(labels, 2), such that a record has a norm of at most 1. With classes, it has only one label."""
    weights = np.sqrt(importance / importance.sum())[:, None].repeat(2, axis=1)
    if single_label and np.count_nonzero(importance) > 2:
        weights[:, 1] = np.sqrt(importance / importance.max())
        weights /= np.sqrt(2)
    return weights


def count(sums: Sums, sent: Sequence[Sent], weights: np.ndarray, rho: float) -> Counts:
    knots = np.tile([0.0, 1.0], (1, len(weights), 1))
    people, noise = _ask(sums, sent, knots, weights[None], rho)
    return Counts(people[0, ..., 0], noise[0])


def search(
    sums: Sums, sent: Sequence[Sent], counts: Counts, judged: np.ndarray, rho: float
) -> tuple[np.ndarray, np.ndarray]:
    """A grid (models, labels, knots), and the share of the people below each knot, in two tries."""
    gains = np.tile(judged / np.sqrt(len(sent) * judged.sum()), (len(sent), 1))[..., None]
    totals = counts.people.sum(axis=1).clip(1)
    noise = sums.deviation(rho / 2, Histogram.form) * np.sqrt(gains.size)
    bins = int(np.clip(sums.people / noise / 5, 10, MAX_KNOTS - 1))
    # Fine in the middle, and wide enough for real scores that are nothing like the made-up ones.
    steps = np.sinh(np.linspace(-2.8, 2.8, bins + 1))
    steps[[0, -1]] *= 4
    low, middle, high = np.quantile([each.typical for each in sent], [0.16, 0.5, 0.84], axis=1)
    for share in _SEARCHES:
        scale = np.maximum((high - low) / 2, 1e-5 * (1 + np.abs(middle)))
        grid = middle[..., None] + scale[..., None] * steps
        found = _ask(sums, sent, grid, gains, rho * share)[0][:, :, 0]
        shares = np.array([list(map(_distribution, model, totals)) for model in found])
        below = np.concatenate([np.zeros_like(shares[..., :1]), shares.cumsum(axis=-1)], axis=-1)
        for at in np.ndindex(middle.shape):
            low[at], middle[at], high[at] = _quantiles(grid[at], below[at], np.array([0.16, 0.5, 0.84]))
    return grid, below


def histograms(
    sums: Sums,
    sent: Sequence[Sent],
    counts: Counts,
    judged: np.ndarray,
    located: tuple[np.ndarray, np.ndarray],
    rho: float,
    *,
    single_label: bool,
    offsets: np.ndarray,
    classes: bool,
) -> tuple[np.ndarray, dict[int, list[Binned]], Counts]:
    """The knots, each judged label's histogram for each model, and the counts as these improve them."""
    people = counts.people.clip(1)
    weights = side_weights(judged / np.sqrt(people.min(axis=1)), single_label)
    gains = np.array([weights[:, [0, 1, 0]], weights[:, [0, 1, 0]] * [_BASELINE, _BASELINE, 0]])[: len(sent)]
    gains /= np.sqrt(2 + _BASELINE**2 * (len(sent) - 1))
    deviation = sums.deviation(rho, Histogram.form)
    most = int(_bins(np.full(2, 3 * deviation / sums.people)))
    bins = _bins(deviation / (gains[0, :, :2] * people).clip(1e-12)).clip(max=most)
    knots = np.empty((len(sent), len(judged), most + 1))
    for model, label in np.ndindex(knots.shape[:2]):
        grid, below = (each[model, label] for each in located)
        own = _knots(grid, below, bins[label], people[label, 1] / people[label].sum())
        knots[model, label] = np.pad(own, (0, most - bins[label]), "edge")
    found, noise = _ask(sums, sent, knots, gains, rho, offsets, classes)

    better, binned = Counts(counts.people.copy(), counts.noise.copy()), {}
    for label in np.flatnonzero(judged).tolist():
        own, own_noise, many = found[:, label, :, : bins[label]], noise[:, label], bins[label]
        totals = np.vstack([counts.people[label], own[:, :2].sum(axis=-1)])
        precisions = np.vstack([counts.noise[label], own_noise[:, :2] * np.sqrt(many)]) ** -2.0
        better.people[label] = np.average(totals, axis=0, weights=precisions).clip(1)
        better.noise[label] = precisions.sum(axis=0) ** -0.5
        own[:, :2] += (better.people[label] - totals[1:])[..., None] / many
        binned[label] = [
            Binned(knots[m, label, : many + 1], own[m, :2], own_noise[m, :2], own[m, 2], own_noise[m, 2])
            for m in range(len(sent))
        ]
    return knots, binned, better


def _ask(
    sums: Sums,
    sent: Sequence[Sent],
    knots: np.ndarray,
    gains: np.ndarray,
    rho: float,
    offsets: np.ndarray | None = None,
    classes: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """People (models, labels, planes, bins), and their noise. A plane that was not asked for has nobody."""
    offsets = np.zeros(knots.shape[1]) if offsets is None else offsets
    found = sums.ask(carrying(Histogram, sent, knots, gains, offsets, classes), rho)
    scale = np.divide(1, gains, out=np.zeros_like(gains), where=gains > 0)
    return found.parts[0].reshape(*gains.shape, -1) * scale[..., None], found.deviation * scale


def _bins(relative_noise: np.ndarray) -> np.ndarray:
    """More bins have less error of their own, and more noise. This keeps the two alike."""
    return np.clip((0.2 / relative_noise.prod(axis=-1)) ** 0.4, _LEAST_BINS, _MOST_BINS).astype(int)


def _knots(grid: np.ndarray, below: np.ndarray, bins: int, prevalence: float) -> np.ndarray:
    """The bins are finer at the end where the rarer side is to be expected."""
    inner = _quantiles(grid, below, ndtr(ndtri(np.arange(1, bins) / bins) + 0.6 * (1 - 2 * prevalence)))
    least = 1e-9 * (1 + np.abs(inner).max())
    first, last = 2.5 * np.diff(inner)[[0, -1]] + least
    return np.r_[inner[0] - first, inner, inner[-1] + last]


def _quantiles(grid: np.ndarray, below: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.interp(levels, below + np.linspace(0, 1e-9, len(below)), grid)


def _distribution(noisy: np.ndarray, total: float) -> np.ndarray:
    """The nearest shares that are not negative and add up to 1. That empties most bins of mere noise."""
    shares = noisy / total
    level = ((np.sort(shares)[::-1].cumsum() - 1) / np.arange(1, len(shares) + 1)).max()
    return np.maximum(shares - level, 0)
