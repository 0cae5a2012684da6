"""A consortium's data-dependent ε."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import capc
from capc.privacy import data_dependent as pate
from capc.privacy.accounting import epsilon_for

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
QUERIES = np.zeros((100, 1))
CONFIDENT = {"threshold": 35, "sigma_threshold": 5}
ANALYSED = [
    capc.Binary(7),
    capc.ClippedBinary(7, 1),
    capc.ClippedBinary(7, 1, "top"),
    capc.Powerset(7),
    capc.GNMax(7),
    capc.LNMax(4),
    capc.ConfidentBinary(7, **CONFIDENT),
    capc.ConfidentGNMax(7, **CONFIDENT),
]


@dataclass(frozen=True)
class Own(capc.Binary):
    name = "own-in-hindsight"


def consortium(yes, engine="plaintext", **options):
    """Fifty teachers, of whom so many say yes to each label, whatever the query."""
    bias = np.where(np.arange(50)[:, None] < np.array(yes), 1.0, -1.0)
    teachers = capc.Ensemble.dense([(np.zeros((*bias.shape, 1)), bias)])
    task = {"input_shape": (1,), "input_bound": 1, "labels": list("abcdef")[: len(yes)]}
    return capc.LocalConsortium([teachers], epsilon=math.inf, engine=engine, **task, **options)


def both(yes, *mechanisms, **options):
    with consortium(yes, **options) as local:
        for mechanism in mechanisms:
            local.ask(QUERIES, mechanism)
    return local.data_dependent_epsilon, local.spent


@pytest.mark.parametrize("mechanism", ANALYSED, ids=repr)
def test_agreement_costs_less_than_the_worst_case(mechanism):
    found, worst = both([50, 0, 0], mechanism)
    assert 0 < found < worst / 3


@pytest.mark.parametrize("mechanism", [capc.Binary(7), capc.Powerset(7)], ids=repr)
def test_a_tie_costs_the_worst_case(mechanism):
    found, worst = both([25, 25], mechanism)
    assert found == worst


def test_the_reference_round_and_rounds_add():
    yes = [1, 3, 47, 0, 12, 6]
    rdp = 100 * pate.gaussian_rdp(pate.binary_log_miss(yes, 50, 7), 7).sum(0)
    assert both(yes, capc.Binary(7))[0] == pytest.approx(pate.epsilon_from_rdp(rdp, 1e-5))
    scores = capc.Binary(70, release="scores")
    rdp += pate.ORDERS * scores.price(6, 100)
    assert both(yes, capc.Binary(7), scores)[0] == pytest.approx(pate.epsilon_from_rdp(rdp, 1e-5))


@pytest.mark.parametrize(
    "mechanism",
    [capc.Binary(7, release="scores"), capc.GNMax(7, threshold=5), capc.Binary(7, publish=True), Own(7)],
    ids=repr,
)
def test_where_the_analysis_does_not_apply(mechanism):
    found, worst = both([50, 0], mechanism, mechanisms=[Own])
    assert found == worst


def test_confident_voting_pays_the_second_noise_for_answers_only():
    # Ties at the threshold, so that neither step is cheaper than its worst case.
    with consortium([25, 25]) as local:
        answered = local.ask(QUERIES, capc.ConfidentBinary(7, threshold=25, sigma_threshold=20)).answered
    expected = epsilon_for(200 / (2 * 20**2) + int(answered.sum()) / 7**2, 1e-5)
    assert local.data_dependent_epsilon == pytest.approx(expected, rel=1e-3)
    assert local.data_dependent_epsilon < local.spent


@pytest.mark.parametrize("sigma", [1e-12, 1e-3, 0.5, 1e5])
@pytest.mark.parametrize("kind", [capc.Binary, capc.GNMax, capc.LNMax])
def test_extreme_noise(kind, sigma):
    found, worst = both([50, 25, 3], kind(sigma))
    assert 0 <= found <= worst


def test_nothing_asked_and_nothing_known():
    with consortium([50, 0]) as local:
        local.ask(QUERIES[:0], capc.GNMax(7))
        assert local.data_dependent_epsilon == 0
    with consortium([50, 0], engine="secure") as local:
        assert local.data_dependent_epsilon is None
