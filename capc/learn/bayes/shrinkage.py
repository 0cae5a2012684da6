"""Turn noisy measurements of the weights into beliefs about them.

Row i of the truth is N(0, variances[i] * S) over the labels, plus a few features that stand out.
"""

import numpy as np
from scipy.special import expit, logit

from capc.learn.bayes.spread import FACTORS, Spread, Term, factored, quadratic_forms, weighted_squares

PRIOR_WEIGHT = 20  # how many rows' worth of evidence the querier's own view of S counts for
STANDOUT_SHARE, STANDOUT_VARIANCE = 0.03, 30.0  # of the features, and against a typical weight's
MAX_STANDOUTS = 25
EM_STEPS = 25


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
        found += loadings[best].T * (expit(log_odds[best, labels]) * weight[best, labels])
        prior_odds[best, labels] = -np.inf
    return found


def share_across_labels(
    measured: np.ndarray, error: np.ndarray, variances: np.ndarray, label_prior: np.ndarray
) -> tuple[np.ndarray, Spread]:
    """Empirical Bayes, where EM learns S.

    Labels that go together lend each other their votes. Gives each row's posterior mean and spread.
    """
    if len(label_prior) > FACTORS:
        return _share_by_factors(measured, error, variances, label_prior)
    identity = np.eye(len(label_prior))
    size = variances[:, None, None]
    between_labels = label_prior
    for _ in range(EM_STEPS):
        prior = size * between_labels
        trust = np.linalg.solve(prior + error[:, :, None] * identity, prior).mT
        mean = np.einsum("ijk,ik->ij", trust, measured)
        covariance = trust * error[:, None, :]
        moments = (mean[:, :, None] * mean[:, None, :] + covariance) / size
        between_labels = (moments.sum(axis=0) + PRIOR_WEIGHT * label_prior) / (len(mean) + PRIOR_WEIGHT)
    return mean, Spread.whole(np.linalg.cholesky((covariance + covariance.mT) / 2 + 1e-12 * identity))


def _share_by_factors(
    measured: np.ndarray, error: np.ndarray, variances: np.ndarray, label_prior: np.ndarray
) -> tuple[np.ndarray, Spread]:
    """The same where S is diag(own) + factors @ factors.T: factor analysis, with each cell's known error."""
    size, rows = np.sqrt(variances)[:, None], len(measured) + PRIOR_WEIGHT
    measured, error = measured / size, error / size**2
    # EM cannot grow a factor from nothing, so the first ones also point where the measurements go together.
    trust = np.diag(label_prior) / (np.diag(label_prior) + error)
    start = (trust * measured).T @ (trust * measured) + np.diag((trust * error).sum(axis=0))
    own, factors = factored((start + PRIOR_WEIGHT * label_prior) / rows)
    prior_own, prior_factors = factored(label_prior)
    identity = np.eye(factors.shape[1])
    for step in range(1, EM_STEPS + 1):
        # Each row's level of each factor, and how unsure those are. They reach a cell as far as it is noisy.
        precision = 1 / (own + error)
        unsure = np.linalg.inv(identity + weighted_squares(factors, precision))
        levels = (unsure @ (measured * precision @ factors)[:, :, None])[:, :, 0]
        reach = error * precision
        mean = reach * (levels @ factors.T) + own * precision * measured
        if step == EM_STEPS:
            break

        # The expected sums of cell × cell, cell × level and level × level.
        squares = (mean**2 + own * reach + reach**2 * quadratic_forms(factors, unsure)).sum(axis=0)
        reached = (reach.T @ unsure.reshape(len(unsure), -1)).reshape(-1, *identity.shape)
        crossed = mean.T @ levels + (factors[:, None] @ reached)[:, 0]
        moments = levels.T @ levels + unsure.sum(axis=0)
        # The querier's own view counts as some more rows, which are seen with no error.
        prior_unsure = np.linalg.inv(identity + factors.T / own @ factors)
        to_levels = factors / own[:, None] @ prior_unsure
        prior_crossed = prior_own[:, None] * to_levels + prior_factors @ (prior_factors.T @ to_levels)
        squares += PRIOR_WEIGHT * np.diag(label_prior)
        crossed += PRIOR_WEIGHT * prior_crossed
        moments += PRIOR_WEIGHT * (to_levels.T @ prior_crossed + prior_unsure)

        factors = np.linalg.solve(moments, crossed.T).T
        own = (squares - (factors * crossed).sum(axis=1)).clip(1e-6 * squares) / rows
        # Parameter expansion: without it, the factors take many steps to find their size.
        factors = factors @ np.linalg.cholesky((moments + moments.T) / 2 / rows)
    mixing = np.linalg.cholesky((unsure + unsure.mT) / 2 + 1e-14 * identity)
    return size * mean, Spread((Term(size * np.sqrt(own * reach)), Term(size * reach, factors, mixing)))
