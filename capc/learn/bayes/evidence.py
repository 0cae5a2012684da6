"""What noisy votes say about the weights of the querier's model.

A tiny linear teacher's weights are C @ w plus much noise, where C is the features' covariance and w
the weights of the pooled model. Its vote is nearly a coin toss, biased in proportion to the query's
direction times C @ w. So the yes count is linear in that direction, and the released labels follow a
probit regression whose slopes measure w. All of this is post-processing, and costs no privacy.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from scipy.stats import binom

from capc.learn.bayes.axes import Axes
from capc.learn.bayes.fitting import Examples, Prior
from capc.learn.bayes.shrinkage import share_across_labels, standouts
from capc.learn.bayes.slopes import Slopes, from_counts, from_labels
from capc.learn.bayes.votes import VOTE_NOISE, Votes, centred

PROBIT_TO_LOGIT = 1.7
SCALES = np.geomspace(1e-3, 3, 50)
DAMPINGS = (0.1, 1.0, 30.0)
"""Ridge penalties for inverting C. The first suits tiny teachers, and the last those that fit w itself."""


@dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """The whitened weights as the votes measure them, (directions, labels), and each one's error variance.

    The columns of `frame` are those directions, chosen so that the errors are independent.
    """

    axes: Axes
    frame: np.ndarray
    measured: np.ndarray
    error: np.ndarray
    released: Examples
    asked: np.ndarray
    """The labels that have any answer."""

    def priors(self, relevance: np.ndarray, label_prior: np.ndarray) -> list[Prior]:
        """Shrink the measurement into a prior on the weights along the axes, once for each of DAMPINGS.

        `relevance` is each feature's share of the prior variance: features that matter are shrunk less.
        """
        variances = self.axes.variances
        # Rotate to axes along which the true weights are independent, and the errors very nearly so.
        spread = np.exp(np.log(self.error).mean(axis=1) / 2)
        spread = spread.clip(max=1e3 * spread.min())
        loadings = self.axes.loadings(relevance) @ self.frame / spread
        sizes, rotation = np.linalg.eigh(loadings.T @ loadings)
        rotate, rotate_back = rotation.T / spread, self.frame * spread @ rotation
        # A direction that no query probes must not spoil those that it is rotated into.
        unprobed = self.error > 1e6 * self.error.min(axis=0)
        measured = rotate @ np.where(unprobed, 0, self.measured)
        error = np.square(rotate) @ np.minimum(self.error, 1e6 * self.error.min(axis=0))
        sizes, label_variance = sizes.clip(1e-14 * sizes.max()), np.diag(label_prior)
        large = standouts(
            measured, np.outer(sizes, label_variance) + error, loadings @ rotation, label_variance
        )
        mean, unsure = share_across_labels(measured - large, error, sizes, label_prior)
        mean += large
        energy = np.square(rotate_back @ mean).sum(axis=1) + 1e-12
        priors = []
        for damping in DAMPINGS:
            kept = variances / (variances + damping * variances.mean())
            kept /= np.sqrt(np.average(kept**2, weights=energy))
            priors.append(Prior(mean, unsure, (kept / np.sqrt(variances))[:, None] * rotate_back))
        return priors

    def explained(self, prior: Prior) -> float:
        """The share of the asked labels' scores' variance that one of these priors pins down, from 0 to 1."""
        whitened = np.sqrt(self.axes.variances)[:, None] * prior.basis
        known = np.square(whitened @ prior.mean[:, self.asked]).sum()
        unknown = np.square(whitened).sum(axis=0) @ prior.spread.variances[:, self.asked].sum(axis=1)
        return float(known / (known + unknown))


def weigh(votes: Votes, axes: Axes, log_odds: np.ndarray, label_prior: np.ndarray) -> Evidence:
    """Measure the weights from the votes. `label_prior` is the covariance of one feature's weights."""
    directions = axes.directions(votes.x) * votes.clarity
    # Only differences between queries tell a slope from a lean to yes or no.
    directions -= directions.mean(axis=0)
    frame = np.linalg.eigh(directions.T @ directions).eigenvectors
    directions = directions @ frame
    weight_variance = np.outer(axes.variances @ np.square(frame), np.diag(label_prior))

    strength, informed = _one_teacher(expit(log_odds), votes.shard_size)
    # By the arcsine law, 1/2π of a vote's variance of 1/4 is linear in the query. That part is an error
    # in the slopes, which no number of queries averages away; the rest acts like more noise.
    voters = votes.teachers * (informed if votes.plain else np.ones_like(informed))
    noise = np.sqrt(votes.count_noise**2 + voters * VOTE_NOISE)
    sampling_error = voters / (2 * np.pi) / (votes.teachers * strength) ** 2
    response = votes.teachers * strength / noise

    loose_prior = 4 * weight_variance * response**2
    if votes.counts is None:
        slopes = from_labels(directions, votes.labels, votes.answered, loose_prior)
    else:
        slopes = from_counts(directions, votes.counts / noise, loose_prior)
    if not votes.plain:
        response = response * _observed_scale(slopes, (weight_variance + sampling_error) * response**2)

    # How far a released label's logit moves with the true one, for a typical query.
    gain = PROBIT_TO_LOGIT * response * np.linalg.norm(axes.variances) / axes.variances.sum()
    gain = gain * votes.clarity
    targets = votes.labels if votes.counts is None else centred(votes.counts) > 0
    released = Examples(votes.x, targets, PROBIT_TO_LOGIT * slopes.fitted, votes.answered * gain.clip(max=1))
    # C itself is known only from the querier's cases.
    error = slopes.error / response**2 + sampling_error + weight_variance.sum(axis=0) / axes.cases
    asked = np.asarray(votes.answered.any(axis=0))
    return Evidence(axes, frame, slopes.values / response, error, released, asked)


def _one_teacher(prevalence: np.ndarray, shard_size: float) -> tuple[np.ndarray, np.ndarray]:
    """How far P(yes) moves for a unit of whitened weight, and P(a shard has both classes)."""
    # Rows of one person say less than this, but then so do the querier's own, and the balance holds.
    rows = int(np.clip(round(shard_size), 2, 10_000))
    positives = np.arange(rows + 1)[:, None]
    pmf, strength = binom.pmf(positives, rows, prevalence), np.sqrt(positives * (rows - positives) / rows)
    return (pmf * strength).sum(axis=0) / np.sqrt(2 * np.pi), pmf[1:-1].sum(axis=0)


def _observed_scale(slopes: Slopes, expected_variance: np.ndarray) -> float:
    """How strongly other ballots or teachers respond, against a plain majority of linear teachers.

    It is the least scale that the slopes do not reject, so that pure noise counts for nothing.
    """
    variances = (scale**2 * expected_variance + slopes.error for scale in SCALES)
    deviance = np.array([(np.log(variance) + slopes.values**2 / variance).sum() for variance in variances])
    return float(SCALES[np.argmax(deviance <= deviance.min() + 4)])
