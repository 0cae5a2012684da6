"""Risks and thresholds, against true risks that are known, and against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit, softmax
from sklearn.metrics import roc_auc_score

from capc.data.records import Records
from capc.learn.calibration import Calibration, agreement, probabilities
from capc.learn.comparison import versus
from capc.learn.stacking import Baseline, Stack
from capc.schema import Chain, NumericFeature, Schema


def schema_of(labels, **more):
    return Schema(features=(NumericFeature(name="x", centre=0, scale=1),), labels=tuple(labels), **more)


def records(y, known=None):
    return Records(np.zeros((len(y), 1), np.float32), y, np.arange(len(y), dtype=np.uint64), known)


def sample(rows, seed, slopes=(0.6, 0.7, 0.8), intercepts=(-1, -2, -3)):
    rng = np.random.default_rng(seed)
    scores = 2 * rng.normal(size=(rows, len(slopes)))
    risks = expit(scores * slopes + intercepts)
    return scores, risks, rng.random(scores.shape) < risks


def test_the_true_risks_are_found_and_unknown_labels_count_for_nothing():
    scores, risks, y = sample(20_000, 0)
    known = np.random.default_rng(1).random(y.shape) < 0.7
    found = Calibration.fit(scores, records(y | ~known, known), schema_of("abc"))
    # Each standard error is below 0.02 for a slope and 0.05 for an intercept, so these are four or more.
    assert found.of("slope") == pytest.approx([0.6, 0.7, 0.8], abs=0.08)
    assert found.of("intercept") == pytest.approx([-1, -2, -3], abs=0.2)
    assert np.abs(expit(found.logits(scores)) - risks).mean() < 0.01


def test_the_measures_of_calibration_are_the_textbooks():
    scores, _, y = sample(3000, 2)
    said = expit(scores - 1)
    ratio, slope = agreement(said, records(y))
    assert ratio == pytest.approx(said.sum(axis=0) / y.sum(axis=0))
    fits = (sm.Logit(y[:, at], sm.add_constant(logit(said[:, at]))).fit(disp=0) for at in range(3))
    assert slope == pytest.approx([fit.params[1] for fit in fits], abs=1e-3)


def test_a_small_site_catches_the_share_that_it_asked_for_on_average():
    scores, risks, _ = sample(50_000, 99)
    caught = []
    for seed in range(30):
        own, _, y = sample(400, seed)
        found = Calibration.fit(own, records(y), schema_of("abc"))
        flagged = expit(found.logits(scores)) >= [found.threshold(at, 0.85) for at in range(3)]
        caught.append((flagged * risks).sum(axis=0) / risks.sum(axis=0))
    # A site's own varies by about 0.04, so this is four standard errors.
    assert np.mean(caught, axis=0) == pytest.approx([0.85] * 3, abs=0.03)


def test_labels_with_no_case_no_record_or_a_useless_score():
    scores, _, y = sample(500, 3, slopes=(1, 1, -1), intercepts=(-99, 0, 0))
    found = Calibration.fit(scores, records(y, np.tile([True, False, True], (500, 1))), schema_of("abc"))
    assert expit(found.logits(scores))[:, 0].sum() == pytest.approx(0.5, abs=0.01)
    assert found.curves[1] is None and 0 < found.curves[2].slope < 0.05


def test_the_risks_of_classes_add_up_to_one():
    rng = np.random.default_rng(4)
    scores = 3 * rng.normal(size=(10_000, 3))
    truth = softmax(0.5 * scores + [0, -1, -2], axis=1)
    y = (rng.random((10_000, 1)) > truth.cumsum(axis=1)).sum(axis=1, keepdims=True) == np.arange(3)
    found = Calibration.fit(scores, records(y), schema_of("abc", single_label=True))
    assert np.abs(probabilities(found.logits(scores), True) - truth).mean() < 0.01


def test_risks_and_thresholds_by_a_horizon_allow_for_censoring():
    rng, rows = np.random.default_rng(5), 20_000
    schema = schema_of((), chains=(Chain(name="death", unit="years", horizons=(1, 2)),))
    # Early deaths are easier to foresee, and most people leave before the second year.
    scores = rng.normal(size=(rows, 1)) * [2, 0.5]
    events = rng.random((rows, 2)) < expit(scores - [3, 1])
    known = np.c_[np.ones(rows, bool), ~events[:, 0] & (rng.random(rows) < 0.3)]
    found = Calibration.fit(scores, records(events & known, known), schema)
    risks, died = schema.risks(expit(found.logits(scores)))[:, 1], events.any(axis=1)
    assert risks.mean() == pytest.approx(died.mean(), abs=0.025)
    assert (risks[died] >= found.threshold(1, 0.7)).mean() == pytest.approx(0.7, abs=0.04)


@pytest.mark.parametrize(
    ("written", "top"),
    [
        (lambda z: expit(2 * z - 3), 1),
        (lambda z: 100 * expit(2 * z - 3), 100),
        (lambda z: 700 - 40 * z, None),
    ],
)
def test_building_on_a_score_finds_the_true_risk_on_any_scale(written, top):
    rng = np.random.default_rng(6)
    ours, theirs = rng.normal(size=(2, 8000, 1))
    y, given = rng.random(ours.shape) < expit(ours + 1.5 * theirs - 2), written(theirs)
    given[:500] = np.nan
    stack = Stack.fit(ours, baseline := Baseline(given, ("old",)), records(y))
    scores = stack.scores(ours, baseline)
    risks = expit(Calibration.fit(scores, records(y), schema_of("a")).logits(scores))
    assert stack.blends[0].top == top
    assert np.abs(risks - expit(ours + 1.5 * theirs - 2))[500:].mean() < 0.015
    assert risks[:500].mean() == pytest.approx(y.mean(), abs=0.03)

    found = versus(baseline, scores, records(y))
    assert found.existing.auc == pytest.approx(roc_auc_score(y[500:], theirs[500:]))
    assert found.model.auc == pytest.approx(roc_auc_score(y[500:], scores[500:]))
    assert (found.verdict, found.turned) == ("better", (0,) * (top is None))
    assert versus(baseline, ours, records(y)).verdict == "worse"
