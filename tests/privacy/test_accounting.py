"""Noise, conversions and ledgers, against dp-accounting, closed forms and independent reference values."""

from fractions import Fraction

import dp_accounting
import numpy as np
import pytest
from harness import FALSE_ALARM
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import capc
from capc.privacy.accounting import epsilon_for, rho_for
from capc.privacy.noise import Gaussian


@pytest.mark.parametrize(
    ("queries", "analytic", "best"), [(13, 18.563271825, 19.7929491733), (403, 240.947961269, 249.068307956)]
)
def test_binary_matches_the_reference_values(queries, analytic, best):
    epsilon = epsilon_for(capc.Binary(7).price(20, queries), 1e-5)
    assert analytic < epsilon == pytest.approx(best, rel=1e-9)


@given(st.floats(-4, 7), st.sampled_from([1e-3, 1e-5, 1e-9]))
def test_epsilon_lies_between_the_exact_curve_and_dp_accountings_bound(exponent, delta):
    rho = 10**exponent
    accountant = dp_accounting.rdp.RdpAccountant().compose(dp_accounting.ZCDpEvent(rho))
    exact = dp_accounting.get_epsilon_gaussian((2 * rho) ** -0.5, delta)
    assert exact <= epsilon_for(rho, delta) <= accountant.get_epsilon(delta) * (1 + 1e-9)


@settings(max_examples=15)
@given(st.floats(1e-3, 1e6))
def test_the_budgets_rho_is_the_largest_that_fits(epsilon):
    rho = rho_for(epsilon, 1e-5)
    assert epsilon_for(rho, 1e-5) <= epsilon < epsilon_for(rho * (1 + 1e-7), 1e-5)


@given(st.floats(1e-3, 1e6))
def test_rounding_never_favours_the_querier(sigma):
    mechanism = capc.Binary(sigma)
    assert Fraction(mechanism.noise.deviation) ** 2 >= Fraction(sigma) ** 2 / 2
    assert mechanism.price(3, 7) >= 21 / Fraction(sigma) ** 2


def test_noise_is_the_discrete_gaussian_and_not_a_rounded_normal():
    """At this variance a rounded normal is 0 in 68% of draws, and the discrete Gaussian in 79%."""
    drawn = Gaussian(Fraction(1, 4)).sample(20_000).clip(-2, 2)
    z = np.arange(-20, 21)
    mass = np.bincount(z.clip(-2, 2) + 2, np.exp(-2.0 * z**2))
    assert chisquare(np.bincount(drawn + 2, minlength=5), mass / mass.sum() * len(drawn)).pvalue > FALSE_ALARM
