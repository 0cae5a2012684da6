"""Turn noisy measurements of the weights into beliefs about them.

Row i of the truth is N(0, variances[i] * S) over the labels, plus a few features that stand out.
"""

import numpy as np
from scipy.special import expit, logit

PRIOR_WEIGHT = 20  # how many rows' worth of evidence the querier's own view of S counts for
STANDOUT_SHARE, STANDOUT_VARIANCE = 0.03, 30.0  # of the features, and against a typical weight's
MAX_STANDOUTS = 25


def standouts(
    measured: np.ndarray, variance: np.ndarray, loadings: np.ndarray, label_variance: np.ndarray
) -> np.ndarray:
    """The part of `measured` that is owed to single features with a large weight, such as a keyword.

    A Gaussian prior would shrink them away with the noise. This is matching pursuit under a spike and
    slab prior. `variance` is each measurement's without them, and `loadings` is (features, rows).
    """
    labels, slab = np.arange(measured.shape[1]), STANDOUT_VARIANCE * label_variance
    widening = 1 + slab * (np.square(loadings) @ (1 / variance))
    prior_odds = logit(STANDOUT_SHARE) - np.log(widening) / 2
    found = np.zeros(measured.shape)
    for _ in range(min(MAX_STANDOUTS, len(loadings))):
        match = loadings @ ((measured - found) / variance)
        weight = slab * match / widening
        log_odds = prior_odds + match * weight / 2
        best = log_odds.argmax(axis=0)
        found += loadings[best].T * (expit(log_odds) * weight)[best, labels]
        prior_odds[best, labels] = -np.inf
    return found


def share_across_labels(
    measured: np.ndarray, error: np.ndarray, variances: np.ndarray, label_prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Empirical Bayes, where EM learns S.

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
