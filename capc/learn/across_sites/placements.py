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

from capc.learn.across_sites.histograms import SURE, Binned, Counts
from capc.learn.across_sites.models import Sent, carrying
from capc.learn.across_sites.results import Estimate
from capc.sums.asking import Sums
from capc.sums.histogram import ROOM, SQUARES, Placements, PlacementSizes

_FOR_SIZES = 0.2
_SIZES, _LEAST_CLIP, _CLIP_MARGIN = 10, 0.1, 1.3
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
    bounds: tuple[float, float]


AUC = Target((1,), 0.7, 0.15, 0.3, (0.0, 1.0))
GAIN = Target((1, -1), 0.0, 0.05, 0.1, (-1.0, 1.0))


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
    # A label too rare to show in the histogram of sizes gets no more weight than the rarest that does show.
    seen = 20 * sums.deviation(rho * _FOR_SIZES, PlacementSizes.form)
    weights = np.maximum(scarce, seen) ** -0.5
    weights *= scarce / weights.max()
    for at, label in enumerate(labels):
        guesses[at], own = _influences(target, binned[label])
        values[:, :, label] = np.pad(own * weights[at], [(0, 0), (0, 0), (0, knots.shape[2] - own.shape[2])])

    clip = _clipping_norm(sums, sent, knots, values, rho * _FOR_SIZES)
    units, along = clip / weights, np.zeros(knots.shape[1])
    along[labels] = units / np.linalg.norm(units)
    found = sums.ask(carrying(Placements, sent, knots, values / clip, along), rho * (1 - _FOR_SIZES))
    corrections, noise = found.parts[0][labels, 0] * ROOM * units, found.deviation * ROOM * units
    # One deviation more, so that a variance which the noise has lowered does not narrow the interval.
    squares = (found.parts[1][[*labels, -1], 0].clip(0) + found.deviation) * ROOM / SQUARES

    z = ndtri((1 + confidence) / 2)
    widening = np.square(stdtrit((scarce - 1).clip(1), (1 + confidence) / 2) / z)
    miscount = corrections * (counts.noise / counts.people.clip(1))[labels].max(axis=1)
    crossed, binning = np.array([_errors(binned[label][: len(knots)]) for label in labels]).T
    # A few people can agree by chance, so each label gets one more, with a typical placement.
    unseen = np.square(target.typical_placement / scarce)
    independent = np.square(noise) + np.square(miscount) + crossed + binning + widening * unseen
    sampling = squares[:-1] * np.square(units)
    together = squares[-1] * (units @ units) * np.average(widening, weights=sampling + unseen)

    def estimate(mean: float, variance: float) -> Estimate:
        reach = z * np.sqrt(variance)
        return Estimate(*np.clip([mean, mean - reach, mean + reach], *target.bounds).tolist())

    means = guesses + corrections
    each = map(estimate, means, independent + widening * sampling)
    macro = estimate(means.mean(), (independent.sum() + together) / len(labels) ** 2)
    return macro, dict(zip(labels, each, strict=True))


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
    sums: Sums, sent: Sequence[Sent], knots: np.ndarray, values: np.ndarray, rho: float
) -> float:
    """The norm beyond which the people are too few to be told from none."""
    reach = np.maximum(values.max(axis=3).sum(axis=1), -values.min(axis=3).sum(axis=1)).max(axis=0)
    most = max(float(np.linalg.norm(reach)), _LEAST_CLIP)
    norms = np.geomspace(_LEAST_CLIP, most, _SIZES)
    found = sums.ask(carrying(PlacementSizes, sent, knots, values, norms[:-1]), rho)
    sizes = found.parts[0][::-1, 0] / found.deviation
    real = (sizes > SURE) | (sizes.cumsum() > SURE * np.sqrt(np.arange(1, _SIZES + 1)))
    return min(most, _CLIP_MARGIN * float(norms[::-1][real.argmax()])) if real.any() else most


def _errors(models: list[Binned]) -> tuple[float, float]:
    """The variances that are left by the product of the two sides' noise, and by the bins' width."""
    crossed = sum(np.square(model.relative_noise.prod() * (len(model.knots) - 1) / 2) for model in models)
    binning = sum(np.square(_BINNING * model.shares.prod(axis=0)).sum() for model in models)
    return float(crossed), float(binning)
