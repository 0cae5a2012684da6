"""Noise, conversions and ledgers, against dp-accounting, closed forms and independent reference values."""

import sqlite3
from fractions import Fraction

import dp_accounting
import numpy as np
import pytest
from harness import FALSE_ALARM
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import capc
from capc.privacy.accounting import Budget, epsilon_for, rho_for
from capc.privacy.ledger import AnswererLedger, GuardianLedger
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


def test_a_charge_is_all_or_nothing(tmp_path):
    ledger = GuardianLedger(tmp_path / "g", Budget(8, 1e-5))
    for round_id in ("first", "second"):
        ledger.open(round_id, "q", b"", ["a", "b"], 0.75)
    ledger.charge("first", ["b"], 0.75, b"outcome", b"share")
    with pytest.raises(capc.BudgetExceeded):
        ledger.charge("second", ["a", "b"], 0.75, b"outcome", b"share")
    assert (ledger.spent("a"), ledger.spent("b"), ledger.entry("second").share) == (0, 0.75, None)


def test_a_round_ends_once(tmp_path):
    ledger = GuardianLedger(tmp_path / "g", Budget(8, 1e-5))
    ledger.open("r", "q", b"", ["a"], 0.25)
    ledger.charge("r", ["a"], 0.25, b"charged", b"share")
    ledger.void("r", b"void")
    with pytest.raises(capc.Refused):
        ledger.charge("r", ["b"], 0.25, b"again", b"fresh noise")
    assert (ledger.entry("r").outcome, ledger.entry("r").share) == (b"charged", b"share")


def test_an_answerer_remembers_its_rounds_and_never_refunds_a_charge(tmp_path):
    AnswererLedger(tmp_path / "a", Budget(8, 1e-5)).reserve("r", "q", 0.75)
    ledger = AnswererLedger(tmp_path / "a", Budget(8, 1e-5))
    with pytest.raises(capc.Refused, match="has been used"):
        ledger.reserve("r", "q", 0.0)
    with pytest.raises(capc.BudgetExceeded):
        ledger.reserve("s", "q", 0.75)
    ledger.settle("r", charged=True)
    ledger.settle("r", charged=False)
    assert ledger.spent() == ledger.committed() == 0.75


def test_another_file_never_reads_as_a_fresh_budget(tmp_path):
    budget = Budget(8, 1e-5)
    AnswererLedger(tmp_path / "answerer", budget)
    GuardianLedger(tmp_path / "newer", budget)
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 99")
    (tmp_path / "text").write_text("not a database" * 100)
    for name in ("answerer", "newer", "text"):
        with pytest.raises(capc.CapcError, match="ledger"):
            GuardianLedger(tmp_path / name, budget)
