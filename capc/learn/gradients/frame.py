"""The first few sums: how many people there are, how common each label is, and how the inputs vary.

They give the frame in which gradients are asked for. The noise is the same on every entry of a sum, so the
frame gives every direction that can be learned an equal part of the clipping norm, and the rest less.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.stats import gmean

from capc.sums.asking import Sums
from capc.sums.moments import Moments, Outline, Sketch, stretch

_OUTLINE_SHARE, _MOMENTS_SHARE = 0.02, 0.05
SURVEY_SHARE = 2 * _OUTLINE_SHARE + _MOMENTS_SHARE
"""Of the job's budget."""
MAX_SQUARE_INPUTS = 200
"""With more, the strongest axes are found by the power method, and the whole square is never asked for."""
SKETCH_AXES, _SKETCH_STEPS = 48, 3
SCORE_VARIANCE = 2.0
"""Of a label's true log odds, as expected before any gradient. It is that of an AUC near 0.83."""
_FLOOR = 3.0
"""It errs high, since a direction that is given too much takes from all the others."""
_DAMPING = 0.02
"""Of the mean variance. Even with no noise, a direction in which nothing varies must not be blown up."""


@dataclass(frozen=True, eq=False, repr=False)
class Frame:
    """As `Framed` has it."""

    scale: np.ndarray
    axes: np.ndarray
    gains: np.ndarray

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> Self:
        return cls(scale, np.zeros((len(scale), 0)), np.zeros(0))

    def padded(self) -> dict[str, Any]:
        """For a question. The guardian sees its size, which must not follow from an earlier sum."""
        inputs, found = self.axes.shape
        idle = (inputs if inputs <= MAX_SQUARE_INPUTS else SKETCH_AXES) - found
        axes, gains = np.pad(self.axes, [(0, 0), (0, idle)]), np.r_[self.gains, np.ones(idle)]
        return {"scale": self.scale, "axes": axes, "gains": gains}

    def inputs(self, x: np.ndarray) -> np.ndarray:
        return stretch(x * self.scale, self.axes, self.gains)

    def plain(self, weights: np.ndarray) -> np.ndarray:
        """From weights (inputs, outputs) in this frame to those on the inputs as they come."""
        return (stretch(weights.T, self.axes, self.gains) * self.scale).T

    def dual(self, gradients: np.ndarray) -> np.ndarray:
        """Likewise for gradients."""
        return (stretch(gradients.T, self.axes, 1 / self.gains) / self.scale).T


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """A typical record has the length 1 in the frame.

    A direction is one of the frame's axes, or what they leave of one input. So there are more than inputs.
    """

    frame: Frame
    people: float
    prevalence: np.ndarray
    variances: np.ndarray
    """Of the records, along each direction."""
    doubt: np.ndarray
    """By how much each of those may be too small."""
    prior: np.ndarray
    """The variance of a weight along each direction, for scores of the variance 1."""

    def split(self, weights: np.ndarray) -> np.ndarray:
        along = self.frame.axes.T @ weights
        return np.vstack([along, weights - self.frame.axes @ along])

    def join(self, directions: np.ndarray) -> np.ndarray:
        axes = self.frame.axes
        along, rest = np.split(directions, [axes.shape[1]])
        return rest + axes @ (along - axes.T @ rest)

    def noisiness(self, deviation: float) -> float:
        """The variance that noise of this `deviation` gives a weight, over that from sampling people."""
        directions = 1 / (self.counts @ self.variances**2)
        return float(deviation**2 * directions * len(self.prevalence) / self.people)

    @property
    def counts(self) -> np.ndarray:
        """How much of a dimension each direction is."""
        return _counts(self.frame.axes)


def _counts(axes: np.ndarray) -> np.ndarray:
    return np.r_[np.ones(axes.shape[1]), (1 - np.square(axes).sum(axis=1)).clip(1e-9)]


class _Outlined(NamedTuple):
    people: float
    length: float
    positives: np.ndarray
    unknown: np.ndarray
    variances: np.ndarray
    """They add up to 1."""
    error: float
    """Of each variance."""
    count_error: float
    """Of each label's positives."""


def _outline(sums: Sums, frame: Frame, rho: float) -> _Outlined:
    found = sums.ask(Outline(**frame.padded()), rho)
    heads, length, positives, unknown, squares = (
        part.ravel() / share for part, share in zip(found.parts, Outline.SHARES, strict=True)
    )
    of_heads, of_length, of_positives, of_unknown, of_squares = found.deviation / np.array(Outline.SHARES)
    # The declared number is rough, but better than a count that drowns in its noise.
    trust = 1 / (1 + (of_heads / (0.3 * found.people)) ** 2)
    people = max(trust * heads[0] + (1 - trust) * found.people, 1.0)
    edge = min(max(of_length / people, 1e-4), 0.5)
    saturation = np.clip(length[0] / people, edge, 1 - edge)
    total = max(squares.sum(), of_squares * np.sqrt(len(squares)), 1e-12)
    cap = np.sqrt(min(len(positives), Outline.POSITIVES))
    return _Outlined(
        people,
        saturation / (1 - saturation),
        positives * cap,
        (unknown - 2 * of_unknown).clip(0) * np.sqrt(len(unknown)),
        _denoised(squares / total, of_squares / total),
        of_squares / total,
        of_positives * cap,
    )


def _denoised(variances: np.ndarray, error: float) -> np.ndarray:
    """Posterior means, under a prior on a grid that EM fits to the noisy `variances` themselves."""
    error = max(error, 1e-9)
    grid = np.geomspace(error / 10, 10 * error, 30)
    low = variances < 8 * error
    likelihood = np.exp(-0.5 * np.square((variances[low, None].clip(-5 * error) - grid) / error))
    prior = np.ones(len(grid))
    for _ in range(20):
        posterior = likelihood * prior
        posterior /= posterior.sum(axis=1, keepdims=True)
        prior = posterior.sum(axis=0) + 0.1
    denoised = variances.copy()
    denoised[low] = posterior @ grid
    return denoised / denoised.sum()


def _floor(variances: np.ndarray, noise: float) -> float:
    """The variance below which a direction's part of the score is less than its noise would be.

    `noise` is that on one direction's part, if it had the whole norm. It grows as more share the norm.
    """
    floor = variances.mean()
    for _ in range(50):
        floor = _FLOOR * noise / SCORE_VARIANCE * max(1, np.sum(variances / (variances + floor)))
    return float(floor)


class _Axes(NamedTuple):
    vectors: np.ndarray
    variances: np.ndarray
    edge: float
    """The largest variance that the noise alone would give."""


def _standing_out(
    sums: Sums, frame: Frame, diagonal: np.ndarray, people: float, rho: float, seed: int
) -> _Axes:
    """The axes along which the moments differ from `diagonal` by more than the noise."""
    if len(diagonal) <= MAX_SQUARE_INPUTS:
        basis, found = np.eye(len(diagonal)), sums.ask(Moments(**vars(frame)), rho)
    else:
        rho, gains = rho / (_SKETCH_STEPS + 1), np.ones(SKETCH_AXES)
        basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(diagonal), SKETCH_AXES))).Q
        for _ in range(_SKETCH_STEPS):
            basis = np.linalg.qr(sums.ask(Sketch(frame.scale, basis, gains), rho).parts[0]).Q
        found = sums.ask(Moments(frame.scale, basis, gains, along_axes=True), rho)
    moments, expected = (found.parts[0] + found.parts[0].T) / 2 / people, basis.T * diagonal @ basis
    edge = found.deviation / people * np.sqrt(2 * len(moments))
    excess, vectors = np.linalg.eigh(moments - expected)
    clear = np.abs(excess) > np.maximum(1.05 * edge, 0.1 * (np.diag(expected) @ np.square(vectors)))
    # Noise pushes an eigenvalue outwards: a true t shows as t + edge² / 4t.
    excess, vectors = excess[clear], vectors[:, clear]
    excess = (excess + np.sign(excess) * np.sqrt(excess**2 - edge**2)) / 2
    variances, rotation = np.linalg.eigh(vectors.T @ expected @ vectors + np.diag(excess))
    # An eigenvector's sign is the machine's choice, and a job may be resumed on another.
    axes = basis @ vectors @ rotation
    axes *= np.where(np.cos(np.arange(len(axes))) @ axes < 0, -1, 1)
    return _Axes(axes, variances.clip(edge / 4 + 1e-12), edge)


def survey(sums: Sums, rho: float, *, seed: int) -> Survey:
    """`rho` is the whole job's. This spends `SURVEY_SHARE` of it."""
    inputs, labels = sums.widths
    # A schema scales its inputs to about a quarter of their bound.
    scale = np.full(inputs, 4 / (sums.task.input_bound * np.sqrt(inputs)))
    first = _outline(sums, Frame.diagonal(scale), _OUTLINE_SHARE * rho)
    prevalence = _prevalence([first])
    noise = labels * (sums.deviation(rho) / first.people) ** 2 / gmean(prevalence * (1 - prevalence))

    # First each input by itself: one far above the floor gets the variance `even`, and one below it less.
    floor = _floor(first.variances, noise) + _DAMPING / inputs
    kept = first.variances / (first.variances + floor)
    even, diagonal = 1 / kept.sum(), kept / kept.sum()
    scale = scale / first.length * np.sqrt(even / (first.variances + floor))

    # Then the axes along which they vary together, with the same floor.
    axes, along, edge = _standing_out(
        sums, Frame.diagonal(scale), diagonal, first.people, _MOMENTS_SHARE * rho, seed
    )
    counts, loads = _counts(axes), np.square(axes).T
    left = float(np.clip((1 - along.sum()) / (counts[len(along) :] @ diagonal), 0.05, 2))
    gains = np.sqrt(left * even / (along + (loads @ (1 - kept) + _DAMPING) * even + edge / 4))
    variances = np.r_[along * gains**2, left * diagonal]
    doubt = np.r_[edge / 2 * gains**2, np.full(inputs, min(edge / 2, left * even))]
    # The weights on the inputs as they come are taken to be of one size.
    prior = np.r_[loads @ scale**-2 / gains**2, scale**-2]

    size = counts @ variances
    frame = Frame(scale / np.sqrt(size), axes, gains)
    second = _outline(sums, frame, _OUTLINE_SHARE * rho)
    return Survey(
        replace(frame, scale=frame.scale / second.length),
        (first.people + second.people) / 2,
        _prevalence([first, second]),
        variances / size,
        doubt / size,
        prior * size / (counts @ (prior * variances)),
    )


def _prevalence(outlines: list[_Outlined]) -> np.ndarray:
    positives = np.mean([each.positives for each in outlines], axis=0)
    known = np.mean([each.people - each.unknown for each in outlines], axis=0)
    error = max(outlines[0].count_error / np.sqrt(len(outlines)), 0.5)
    # A count that is lost in the noise is taken to be about as large as the noise.
    yes, no = ((count + np.hypot(count, 2 * error)) / 2 for count in (positives, known - positives))
    return (yes / (yes + no)).clip(1e-4, 1 - 1e-4)
