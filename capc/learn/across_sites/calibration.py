"""Expected against observed cases, from one model's noisy histogram."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from capc.learn.across_sites.histograms import Binned
from capc.learn.across_sites.results import Bin, Estimate
from capc.sums.histogram import risk_edges

_ROWS = 5


@dataclass(frozen=True)
class Calibration:
    ratio: Estimate
    table: tuple[Bin, ...]
    noise: float
    sampling: float
    """The ratio's two standard errors."""


def calibration(
    found: Binned, count_noise: np.ndarray, offset: float, classes: bool, z: float
) -> Calibration:
    """`count_noise` is on the people without the label, and on those with it."""
    edges = risk_edges(found.knots[None], np.array([offset]))[0]
    low, high = (0 * edges[1:], 1 + 0 * edges[1:]) if classes else (edges[:-1], edges[1:])
    people, positives = found.people.sum(axis=0), found.people[1]
    expected = people * low + found.through * (high - low)
    variances = np.square(found.noise).sum() * low**2 + np.square(found.through_noise * (high - low))

    table = []
    for rows in np.array_split(np.arange(len(people)), _ROWS):
        total, (v0, v1) = max(people[rows].sum(), 1e-9), np.square(found.noise) * len(rows)
        bounds = low[rows[0]], high[rows[-1]]
        mean_risk = _ratio(expected[rows].sum(), total, variances[rows].sum(), 0, v0 + v1, z, *bounds)
        # This is Wilson's interval, with the noise added to the binomial's variance.
        observed = _ratio(positives[rows].sum(), total, v1, v1 - total / 2, v0 + v1 - total, z, 0, 1)
        table.append(Bin(float(total), mean_risk, observed))

    # The luck of the people, with everyone in a bin at its mean risk.
    sides = found.shares * found.people.sum(axis=1, keepdims=True)
    risks, observed_cases = (expected / people.clip(1e-9)).clip(low, high), float(positives.sum())
    apart = risks - np.average(risks, weights=sides.sum(axis=0))
    of_risks, together = float(sides.sum(axis=0) @ apart**2), float(sides[1] @ apart)
    of_cases = observed_cases * (1 - observed_cases / sides.sum()) + 1
    # The bins were shifted to add up to the counts, so the expected cases have part of the counts' noise.
    (of_without, of_having), level = np.square(count_noise), float(low.mean())
    of_bins = np.square(found.noise).sum() * np.square(low - level) + np.square(
        found.through_noise * (high - low)
    )
    noises = of_bins.sum() + level**2 * (of_without + of_having), level * of_having, of_having
    both = np.add(noises, (of_risks, together, of_cases)).tolist()
    ratio = _ratio(expected.sum(), observed_cases, both[0], both[1], both[2], z, 0, math.inf)
    noise = math.sqrt(noises[0] - 2 * ratio.mean * noises[1] + ratio.mean**2 * noises[2])
    sampling = math.sqrt(max(0.0, of_risks - 2 * ratio.mean * together + ratio.mean**2 * of_cases))
    return Calibration(ratio, tuple(table), noise / observed_cases, sampling / observed_cases)


def mean_ratio(labels: Sequence[Calibration], z: float) -> Estimate:
    """How the labels' sampling errors go together was not measured, so they are taken to add up."""
    if len(labels) == 1:
        return labels[0].ratio
    mean = float(np.mean([each.ratio.mean for each in labels]))
    errors = [each.noise for each in labels] + [sum(each.sampling for each in labels)]
    reach = z * math.hypot(*errors) / len(labels)
    return Estimate(mean, max(0.0, mean - reach), mean + reach)


def _ratio(
    top: float, bottom: float, of_top: float, together: float, of_bottom: float, z: float, *bounds: float
) -> Estimate:
    """Fieller's interval: each r for which top − r · bottom is within z deviations of zero."""
    a, b, c = bottom**2 - z**2 * of_bottom, top * bottom - z**2 * together, top**2 - z**2 * of_top
    ends: Sequence[float] = bounds
    if a > 0 and b**2 >= a * c:
        ends = [(b + sign * math.sqrt(b**2 - a * c)) / a for sign in (-1, 1)]
    return Estimate(*np.clip([top / bottom, *ends], bounds[0], bounds[1]).tolist())
