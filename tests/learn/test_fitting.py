import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from capc.learn.bayes.fitting import Prior, base_log_odds, fit_linear
from capc.learn.bayes.validation import Folds


def test_independent_labels_give_ridge_logistic_regression(world):
    records = world.records(1000, seed=0)
    fitted = fit_linear(records.x, records.y, Prior.around_zero(np.ones(world.features), np.eye(3) / 10))
    intercepts = fitted.bias + base_log_odds(records.y)
    for label, y in enumerate(records.y.T):
        oracle = LogisticRegression(C=1 / 10, tol=1e-8).fit(records.x.astype(float), y)
        assert fitted.weights[:, label] == pytest.approx(oracle.coef_[0], abs=0.005)
        assert intercepts[label] == pytest.approx(
            oracle.intercept_[0], abs=0.03
        )  # ours adds a case of each class


def test_folds_keep_people_whole(world):
    records = world.records(300, seed=0, rows_per_person=3)
    fold = Folds(records, seed=0).fold.reshape(100, 3)
    assert (fold == fold[:, :1]).all()
    assert np.bincount(fold[:, 0]).tolist() == [20] * 5
