"""What noisy votes say about the weights of the querier's model.

A tiny linear teacher's weights are C @ w plus much noise, where C is the features' covariance and w
the weights of the pooled model. Its vote is nearly a coin toss, biased in proportion to the query's
direction times C @ w. So the yes count is linear in that direction, and the released labels follow a
probit regression whose slopes measure w. All of this is post-processing, and costs no privacy.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_ndtr
from scipy.stats import binom

from capc.learn.axes import Axes
from capc.learn.fitting import Examples, Prior, minimise

PRIOR_WEIGHT = 20  # how many axes' worth of evidence the querier's own view of the labels counts for
PROBIT_TO_LOGIT = 1.7
DAMPINGS = (0.05, 1.0, 30.0)
"""How timidly to undo C. The first suits tiny teachers; the last, teachers that have undone C themselves."""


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
    """The whitened weights as the votes measure them, (axes, labels), with each one's error variance."""

    axes: Axes
    measured: np.ndarray
    error: np.ndarray
    label_prior: np.ndarray
    released: Examples

    def priors(self, relevance: np.ndarray) -> list[Prior]:
        """Shrink the measurement into a prior on the weights, once for each of DAMPINGS.

        `relevance` is each feature's share of the prior variance: features that matter are shrunk less.
        """
        variances = self.axes.variances
        # Rotate to axes along which the true weights are independent, and the errors very nearly so.
        spread = np.exp(np.log(self.error).mean(axis=1) / 2)
        loadings = np.sqrt(relevance)[:, None] * self.axes.vectors * np.sqrt(variances) / spread
        sizes, rotation = np.linalg.eigh(loadings.T @ loadings)
        rotate, rotate_back = rotation.T / spread, spread[:, None] * rotation
        mean, root = _share_across_labels(
            rotate @ self.measured,
            np.square(rotate) @ self.error,
            sizes.clip(1e-12 * sizes.max()),
            self.label_prior,
        )
        energy = np.square(rotate_back @ mean).sum(axis=1) + 1e-12
        priors = []
        for damping in DAMPINGS:
            kept = variances / (variances + damping * variances.mean())
            kept /= np.sqrt(np.average(kept**2, weights=energy))
            priors.append(Prior(mean, root, self.axes.vectors * kept / np.sqrt(variances) @ rotate_back))
        return priors

    def explained(self, prior: Prior) -> float:
        """The share of the scores' variance that one of these priors pins down, from 0 to 1."""
        whitened = self.axes.whitened(prior.basis)
        known = np.square(whitened @ prior.mean).sum()
        unknown = np.square(whitened).sum(axis=0) @ np.square(prior.root).sum(axis=(1, 2))
        return float(known / (known + unknown))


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

    # How far a released label's logit moves with the true one, for a typical query.
    gain = PROBIT_TO_LOGIT * response * np.linalg.norm(axes.variances) / axes.variances.sum()
    released = Examples(votes.x, votes.labels, PROBIT_TO_LOGIT * fitted, votes.answered * gain.clip(max=1))
    return Evidence(axes, slopes / response, error / response**2, label_prior, released)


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
