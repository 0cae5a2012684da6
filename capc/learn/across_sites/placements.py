"""AUC, and a paired gain in it, from a second look at each person.

A person's placement is the share of the other side that they are rightly ordered against (DeLong). Read from
the noisy histograms, the mean placements of the two sides, less the histograms' own AUC, give the true AUC
but for the product of the two histograms' errors. A gain takes each person's difference, which is small, and
so needs little noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from capc.learn.across_sites.histograms import Binned, Counts
from capc.learn.across_sites.models import Sent, carrying
from capc.learn.across_sites.results import Estimate
from capc.sums.asking import Sums
from capc.sums.histogram import ROOM, SQUARES, Placements, PlacementSizes

_FOR_SIZES, _FOR_MEAN = 0.15, 0.7
_SIZES, _CLIP_MARGIN = 6, 1.2
_SURE = 4.0
"""Deviations of noise. To take noise for people with large values would widen every interval severalfold."""
_BINNING = 0.05
"""How far the AUC within one bin is taken to stray from that of straight lines between the knots."""


@dataclass(frozen=True)
class Target:
    signs: tuple[int, ...]
    """Of each model's AUC."""
    usual: float
    spread: float
    """With `usual`, what to expect where the histograms say little. A poor guess costs only precision."""
    typical_placement: float
    room: float
    """The share of the largest possible value on one label that is never clipped."""
    bounds: tuple[float, float]


AUC = Target((1,), 0.7, 0.15, 0.3, 0.95, (0.0, 1.0))
GAIN = Target((1, -1), 0.0, 0.05, 0.1, 0.7, (-1.0, 1.0))


def measure(
    sums: Sums,
    sent: Sequence[Sent],
    target: Target,
    knots: np.ndarray,
    binned: dict[int, list[Binned]],
    counts: Counts,
    rho: float,
    confidence: float,
) -> tuple[Estimate, dict[int, Estimate]]:
    """The mean over the labels of `binned`, and each one's own. It takes two sums."""
    labels, knots = list(binned), knots[: len(target.signs)]
    scarce = counts.people[labels].min(axis=1)
    values, guesses = np.zeros((2, *knots.shape)), np.empty(len(labels))
    # Scaled by its rarer side, each label's values are placements, however rare the label is.
    for at, label in enumerate(labels):
        guesses[at], own = _influences(target, binned[label])
        values[:, :, label] = np.pad(own * scarce[at], [(0, 0), (0, 0), (0, knots.shape[2] - own.shape[2])])

    # The mean over the labels has an entry of its own, with less noise than theirs would add up to.
    along, tilt = np.zeros(knots.shape[1]), _FOR_MEAN * scarce.min() / scarce
    along[labels] = tilt
    clip = _clipping_norm(sums, sent, target, knots, values, along, rho * _FOR_SIZES)
    found = sums.ask(carrying(Placements, sent, knots, values / clip, along), rho * (1 - _FOR_SIZES))
    (entries, squares), units = (part[[*labels, -1], 0] for part in found.parts), clip / scarce
    # Least squares makes the labels' entries agree with the mean's.
    pull, deviation = tilt / (1 + tilt @ tilt), found.deviation * ROOM
    corrections = (entries[:-1] + pull * (entries[-1] - tilt @ entries[:-1])) * ROOM * units
    noise = np.square(deviation * units) * (1 - pull * tilt)
    # One deviation more, so that a variance which the noise has lowered does not narrow the interval.
    squares = (squares.clip(0) + found.deviation) * ROOM / SQUARES

    z = ndtri((1 + confidence) / 2)
    widening = np.square(stdtrit((scarce - 1).clip(1), (1 + confidence) / 2) / z)
    miscount = corrections * (counts.noise / counts.people.clip(1))[labels].max(axis=1)
    crossed, binning = np.array([_errors(binned[label][: len(knots)]) for label in labels]).T
    # A few people can agree by chance, so each label gets one more, with a typical placement.
    unseen = np.square(target.typical_placement / scarce)
    independent = np.square(miscount) + crossed + binning + widening * unseen
    sampling = squares[:-1] * np.square(units)
    together = squares[-1] * np.average(widening, weights=sampling + unseen) + deviation**2 * (pull @ tilt)
    together *= (units[0] / tilt[0]) ** 2

    def estimate(mean: float, variance: float) -> Estimate:
        reach = z * np.sqrt(variance)
        return Estimate(*np.clip([mean, mean - reach, mean + reach], *target.bounds).tolist())

    means = guesses + corrections
    each = list(map(estimate, means, independent + noise + widening * sampling))
    macro = estimate(means.mean(), (independent.sum() + together) / len(labels) ** 2)
    return macro if len(each) > 1 else each[0], dict(zip(labels, each, strict=True))


def _influences(target: Target, models: list[Binned]) -> tuple[float, np.ndarray]:
    """A first guess, and (2, models, knots): what a person of each side adds to its correction."""
    tables, rough, variances = [], 0.0, np.zeros(2)
    for sign, model in zip(target.signs, models, strict=False):
        without, having = shares = model.shares
        below = np.pad(shares.cumsum(axis=1), [(0, 0), (1, 0)])
        tables.append(sign * np.array([1 - below[1], below[0]]))
        rough += sign * float(having @ (below[0, :-1] + without / 2))
        variances += np.square(model.relative_noise) * len(having) / 12
    guess = target.usual + (rough - target.usual) / (1 + variances.sum() / target.spread**2)
    # Each side is centred near its own mean, so that an error in its count matters little.
    centres = rough + (guess - rough) * variances / variances.sum()
    values = np.stack(tables, axis=1) - centres[:, None, None] / len(tables)
    return guess, values / models[0].people.sum(axis=1)[:, None, None]


def _clipping_norm(
    sums: Sums,
    sent: Sequence[Sent],
    target: Target,
    knots: np.ndarray,
    values: np.ndarray,
    along: np.ndarray,
    rho: float,
) -> float:
    """The norm beyond which the people are too few to be told from none.

    A few people can carry a whole gain, as where one model alone knows a rare risk factor. No noisy sum would
    show them, so the norm always leaves room for a large value on any one label.
    """
    reach = np.maximum(values.max(axis=3).sum(axis=1), -values.min(axis=3).sum(axis=1)).max(axis=0)
    least = max(target.room * float((reach * np.hypot(1, along)).max()), 1e-6)
    most = max(float(np.linalg.norm([*reach, reach @ along])), least)
    norms = np.geomspace(least / _CLIP_MARGIN, most, _SIZES)
    found = sums.ask(carrying(PlacementSizes, sent, knots, values, along, norms[:-1]), rho)
    sizes = found.parts[0][::-1, 0] / found.deviation
    real = (sizes > _SURE) | (sizes.cumsum() > _SURE * np.sqrt(np.arange(1, _SIZES + 1)))
    return min(most, _CLIP_MARGIN * float(norms[::-1][real.argmax()])) if real.any() else most


def _errors(models: list[Binned]) -> tuple[float, float]:
    """The variances that are left by the product of the two sides' noise, and by the bins' width."""
    crossed = sum(np.square(model.relative_noise.prod() * (len(model.knots) - 1) / 2) for model in models)
    binning = sum(np.square(_BINNING * model.shares.prod(axis=0)).sum() for model in models)
    return float(crossed), float(binning)
