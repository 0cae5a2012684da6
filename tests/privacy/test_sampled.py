import math
from itertools import groupby

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from capc.errors import InputError
from capc.privacy.sampled import epsilon_of, least_multiplier, schedule

pytest.importorskip("dp_accounting")


def gaussian_epsilon(mu, delta):
    def excess(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu) - delta

    return brentq(excess, 0, 200)


@pytest.mark.parametrize(("adjacency", "expected"), [("replace", 2.47780), ("add-remove", 1.51537)])
def test_reference_values(adjacency, expected):
    assert expected <= epsilon_of([1.1] * 1000, 0.01, 1e-5, adjacency) <= expected * 1.002


def test_the_default_adjacency_is_replacement():
    assert epsilon_of([1.1] * 1000, 0.01, 1e-5) > 2.47


@pytest.mark.parametrize(("adjacency", "shift"), [("replace", 2), ("add-remove", 1)])
@pytest.mark.parametrize(("epsilon", "steps", "decay"), [(0.01, 100, 1), (1, 3, 0.5), (20, 1, 1)])
def test_full_batches_cost_what_one_gaussian_does(adjacency, shift, epsilon, steps, decay):
    multipliers = schedule(least_multiplier(epsilon, 1e-5, 1, steps, adjacency, decay), steps, decay)
    exact = gaussian_epsilon(shift * math.sqrt(sum(z**-2 for z in multipliers)), 1e-5)
    assert 0.995 * epsilon <= exact <= epsilon_of(multipliers, 1, 1e-5, adjacency) <= epsilon


def test_add_remove_lies_within_opacus_bounds():
    accountant = pytest.importorskip("opacus.accountants").PRVAccountant()
    accountant.history = [(2.0, 0.1, 20), (1.5, 0.1, 30)]
    upper = accountant.get_epsilon(1e-5, eps_error=0.02)
    assert upper - 0.045 <= epsilon_of([2.0] * 20 + [1.5] * 30, 0.1, 1e-5, "add-remove") <= upper


def test_replacement_covers_any_two_vectors_and_an_absent_person():
    rate, delta = 0.3, 1e-3
    epsilon = epsilon_of([1.0], rate, delta)
    axis, width = np.linspace(-8, 8, 401, retstep=True)

    def density(vector):
        sampled = np.outer(norm.pdf(axis - vector[0]), norm.pdf(axis - vector[1]))
        return rate * sampled + (1 - rate) * np.outer(norm.pdf(axis), norm.pdf(axis))

    densities = [density(vector) for vector in [(1, 0), (-1, 0), (0, 1), (-0.6, 0.8), (0, 0)]]
    gaps = [(p - math.exp(epsilon) * q).clip(0).sum() * width**2 for p in densities for q in densities]
    assert max(gaps) == pytest.approx(delta, rel=0.01)


@pytest.mark.parametrize(("epsilon", "decay"), [(0.01, 1), (1, 0.5), (20, 1)])
def test_the_multiplier_is_the_least_that_fits(epsilon, decay):
    first = least_multiplier(epsilon, 1e-5, 0.1, 100, decay=decay)
    fitting, short = (epsilon_of(schedule(z, 100, decay), 0.1, 1e-5) for z in (first, 0.995 * first))
    assert fitting <= epsilon < short


def test_the_schedule_is_a_geometric_staircase():
    stairs = [(z, len(list(run))) for z, run in groupby(schedule(4.0, 80, 0.25))]
    assert [z for z, _ in stairs] == pytest.approx(np.geomspace(4, 1, 8))
    assert {length for _, length in stairs} == {10}
    assert schedule(4.0, 2, 0.25) == [4, 1]
    assert schedule(4.0, 1, 0.25) == [4]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"epsilon": math.inf}, "epsilon"),
        ({"delta": 0}, "delta"),
        ({"rate": 1.5}, "rate"),
        ({"steps": 0}, "steps"),
        ({"decay": 2}, "decay"),
        ({"adjacency": "swap"}, "replace or add-remove"),
    ],
)
def test_bad_settings_are_named(change, cause):
    with pytest.raises(InputError, match=cause):
        least_multiplier(**{"epsilon": 1, "delta": 1e-5, "rate": 0.1, "steps": 10} | change)
