import numpy as np
import pytest
from scipy.stats import ortho_group

from capc.learn.bayes.shrinkage import standouts
from capc.learn.bayes.slopes import from_counts, from_labels


def test_a_standout_feature_is_recovered_from_noise():
    rng, loadings = np.random.default_rng(0), ortho_group.rvs(200, random_state=0)
    weights = np.zeros((200, 2))
    weights[17, 0] = 9
    measured = loadings.T @ weights + rng.normal(size=(200, 2))
    found = loadings @ standouts(measured, np.full((200, 2), 1.5), loadings, np.full(2, 0.5))
    assert found[17, 0] > 5
    assert np.square(found - weights).sum() < 0.1 * np.square(loadings @ measured - weights).sum()


@pytest.mark.parametrize("release", ["labels", "scores"])
def test_slopes_miss_the_truth_by_their_stated_error(release):
    rng = np.random.default_rng(0)
    raw = rng.normal(size=(4000, 20))
    directions = np.linalg.qr(raw - raw.mean(axis=0)).Q * np.sqrt(4000 / 20)
    truth = rng.normal(0, 0.5, (20, 20))
    counts = directions @ truth + 0.3 + rng.normal(size=(4000, 20))
    if release == "labels":
        slopes = from_labels(directions, counts > 0, np.ones(counts.shape, bool), np.ones(truth.shape))
    else:
        slopes = from_counts(directions, counts)
    # Chi-squared on 400 degrees of freedom: under 1e-6 false alarms.
    assert 0.65 < (np.square(slopes.values - truth) / slopes.error).mean() < 1.45
