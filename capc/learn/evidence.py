"""What noisy votes say about the weights of the querier's model.

A tiny linear teacher's weights are C @ w plus much noise, where C is the features' covariance and w
the weights of the pooled model. Its vote is nearly a coin toss, biased in proportion to the query's
direction times C @ w. So the yes count is linear in that direction, and the released labels follow a
probit regression whose slopes measure w. All of this is post-processing, and costs no privacy.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, log_ndtr
from scipy.stats import binom

from capc.learn.fitting import Examples, Prior, minimise

PRIOR_WEIGHT = 20  # how many axes' worth of evidence the querier's own view of the labels counts for
PROBIT_TO_LOGIT = 1.7


@dataclass(frozen=True, eq=False, repr=False)
class Axes:
    """The principal axes of the querier's cases, without those along which nothing varies."""

    vectors: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, covariance: np.ndarray) -> Self:
        variances, vectors = np.linalg.eigh(covariance)
        keep = variances > max(1e-3 * variances.mean(), 1e-12)
        return cls(vectors[:, keep], variances[keep])

    def directions(self, x: np.ndarray) -> np.ndarray:
        """Each query as a teacher meets it: a unit vector, in axes where the teacher's error is round."""
        stretched = x @ self.vectors * np.sqrt(self.variances)
        return stretched / np.linalg.norm(stretched, axis=1, keepdims=True).clip(1e-12)

    def whitened(self, weights: np.ndarray) -> np.ndarray:
        return np.sqrt(self.variances)[:, None] * (self.vectors.T @ weights)


@dataclass(frozen=True, eq=False, repr=False)
class Votes:
    """The released labels, and the public facts about how they came to be."""

    x: np.ndarray
    labels: np.ndarray
    answered: np.ndarray
    teachers: int
    count_noise: float
    shard_size: float


@dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """A Gaussian belief about the whitened weights, axis by axis, and the fit that it came from."""

    axes: Axes
    mean: np.ndarray
    root: np.ndarray
    released: Examples

    def prior(self, damping: float) -> Prior:
        """Turn the belief into a prior on weights, undoing C only as far as `damping` allows.

        A small damping suits tiny teachers. A large one suits teachers with enough rows to have undone C
        themselves, whose votes already follow w.
        """
        variances = self.axes.variances
        kept = variances / (variances + damping * variances.mean())
        if damping > 1:
            energy = np.square(self.mean).sum(axis=1) + 1e-12
            kept /= np.sqrt(np.average(kept**2, weights=energy))
        return Prior(self.mean, self.root, self.axes.vectors * kept / np.sqrt(variances))


def weigh(votes: Votes, axes: Axes, log_odds: np.ndarray, label_prior: np.ndarray) -> Evidence:
    """Measure the weights from the votes. `label_prior` is the covariance of one feature's weights."""
    # By the arcsine law, 1/2π of a vote's variance of 1/4 is linear in the query. That part is an error
    # in the slopes, which no number of queries averages away; the rest acts like more noise.
    slope_variance = votes.teachers / (2 * np.pi)
    noise = np.sqrt(votes.count_noise**2 + votes.teachers / 4 - slope_variance)
    response = votes.teachers * _vote_response(expit(log_odds), votes.shard_size) / noise

    loose_prior = 4 * np.outer(axes.variances, np.diag(label_prior) * response**2)
    slopes, error, fitted = _probit_slopes(axes.directions(votes.x), votes, loose_prior)
    error = error + slope_variance / noise**2
    mean, root = _share_across_labels(slopes / response, error / response**2, axes.variances, label_prior)

    # How far a released label's logit moves with the true one, for a typical query.
    gain = PROBIT_TO_LOGIT * response * np.linalg.norm(axes.variances) / axes.variances.sum()
    released = Examples(votes.x, votes.labels, PROBIT_TO_LOGIT * fitted, votes.answered * gain.clip(max=1))
    return Evidence(axes, mean, root, released)


def _vote_response(prevalence: np.ndarray, shard_size: float) -> np.ndarray:
    """How far one teacher's chance of a yes moves for a unit of whitened weight."""
    rows = int(np.clip(round(shard_size), 2, 10_000))
    positives = np.arange(rows + 1)[:, None]
    strength = np.sqrt(positives * (rows - positives) / rows)
    return (binom.pmf(positives, rows, prevalence) * strength).sum(axis=0) / np.sqrt(2 * np.pi)


def _probit_slopes(
    directions: np.ndarray, votes: Votes, prior_variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each label's slope along each axis, its variance, and the fitted probit of each cell."""
    # An intercept absorbs teachers that lean to yes or to no.
    design = np.column_stack([directions, np.ones(len(directions))])
    precision = np.vstack([1 / prior_variance, np.ones(prior_variance.shape[1])])
    sign = np.where(votes.labels, 1.0, -1.0)
    unit = (np.square(design).T @ votes.answered + precision) ** -0.5

    def log_density(z: np.ndarray) -> np.ndarray:
        return -(z * z + np.log(2 * np.pi)) / 2

    def objective(scaled: np.ndarray) -> tuple[float, list[np.ndarray]]:
        slopes = scaled * unit
        agreement = sign * (design @ slopes)
        log_chance = log_ndtr(agreement)
        error = -sign * votes.answered * np.exp(log_density(agreement) - log_chance)
        loss = (precision * slopes**2).sum() / 2 - log_chance[votes.answered].sum()
        return loss, [(design.T @ error + precision * slopes) * unit]

    slopes = minimise(objective, [np.zeros(unit.shape)])[0] * unit
    fitted = design @ slopes
    per_cell = votes.answered * np.exp(2 * log_density(fitted) - log_ndtr(fitted) - log_ndtr(-fitted))
    information = (np.square(design).T @ per_cell).clip(1e-9 * precision)
    # The loose prior only kept the fit finite. Take its pull out again: the real prior comes next.
    unshrunk = slopes * (1 + precision / information)
    return unshrunk[:-1], 1 / information[:-1], fitted


def _share_across_labels(
    measured: np.ndarray, error: np.ndarray, variances: np.ndarray, label_prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Empirical Bayes, where row i of the truth is N(0, variances[i] * S) and EM learns S.

    Labels that go together lend each other their votes. Gives each row's posterior mean and Cholesky root.
    """
    identity = np.eye(len(label_prior))
    size = variances[:, None, None]
    between_labels = label_prior
    for _ in range(25):
        prior = size * between_labels
        trust = np.linalg.solve(prior + error[:, :, None] * identity, prior).mT
        mean = np.einsum("ijk,ik->ij", trust, measured)
        covariance = trust * error[:, None, :]
        moments = (mean[:, :, None] * mean[:, None, :] + covariance) / size
        between_labels = (moments.sum(axis=0) + PRIOR_WEIGHT * label_prior) / (len(mean) + PRIOR_WEIGHT)
    return mean, np.linalg.cholesky((covariance + covariance.mT) / 2 + 1e-12 * identity)
