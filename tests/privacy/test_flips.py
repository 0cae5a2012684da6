"""The planner's flip rates, against the mechanisms' own ballots, noise and decisions."""

import math

import numpy as np
import pytest
from harness import FALSE_ALARM
from scipy.stats import binomtest, norm

import capc
from capc.planning.flips import flips
from capc.roles.kinds.labels import clear_ballots

TEACHERS, AGREEING, LABELS, TRIALS = 30, 24, 3, 5000
CONFIDENT = {"threshold": 22.5, "sigma_threshold": 4}


def logits(mechanism):
    """The last label or class, or the set of the last two labels, is the one agreed on."""
    if isinstance(mechanism, capc.ClippedBinary):
        agreed, rival = [np.roll([1, 2, 3], turn) for turn in range(AGREEING)], [-1, -1, -1]
    elif isinstance(mechanism, capc.Powerset):
        agreed, rival = [[-1, 1, 1] if mechanism.tau else [1, 1, 1]] * AGREEING, [1, -1, -1]
    else:
        agreed, rival = [[-1, -1, 1]] * AGREEING, [1, -1, -1]
    return np.array(agreed + [rival] * (TEACHERS - AGREEING), float)[:, None]


@pytest.mark.parametrize(
    "mechanism",
    [
        capc.Binary(12),
        capc.Binary(10, threshold=7, publish=True),
        capc.ClippedBinary(4, 1.2),
        capc.ClippedBinary(1, 2, "top"),
        capc.Powerset(12),
        capc.Powerset(10, 2, threshold=3),
        capc.GNMax(10, publish=True),
        capc.GNMax(500, threshold=200),
        capc.LNMax(8),
        capc.LNMax(6, threshold=4, publish=True),
        capc.ConfidentBinary(12, **CONFIDENT),
        capc.ConfidentGNMax(12, **CONFIDENT),
    ],
    ids=repr,
)
def test_against_simulation(mechanism):
    counts = clear_ballots(mechanism, logits(mechanism)).sum(1)
    per_label = isinstance(mechanism, capc.mechanisms.PerLabel)
    outputs = mechanism.in_the_clear(np.tile(counts[-1:] if per_label else counts, TRIALS), TEACHERS)
    answered = outputs.get("answered", np.ones(TRIALS, bool)).ravel()
    wrong = outputs["labels"].ravel() != (True if per_label else len(counts) - 1)
    expected = flips(mechanism, LABELS, TEACHERS, AGREEING / TEACHERS)
    assert expected.flipped > 0.01
    assert binomtest(int((wrong & answered).sum()), TRIALS, expected.flipped).pvalue > FALSE_ALARM
    assert binomtest(int((~answered).sum()), TRIALS, expected.abstained).pvalue > FALSE_ALARM


@pytest.mark.parametrize("sigma", [250, 1e4, 1e6])
@pytest.mark.parametrize("kind", [capc.Binary, capc.GNMax])
def test_wide_noise_follows_the_normal_curve(kind, sigma):
    found = flips(kind(sigma), 2, int(4 * sigma), 0.8).flipped
    assert found == pytest.approx(norm.cdf(-(2.4 * sigma - 0.5) / (math.sqrt(2) * sigma)), abs=2e-4)


def test_empty_classes_and_clipping_flip_unanimous_votes():
    assert (
        flips(capc.Powerset(7), 2, 25, 1).flipped < 0.02 < 0.4 < flips(capc.Powerset(7, 3), 20, 25, 1).flipped
    )
    assert flips(capc.ClippedBinary(7, 1), 20, 5000, 1, positives=5).flipped == pytest.approx(1)
