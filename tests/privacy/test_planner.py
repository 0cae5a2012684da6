import math

import dp_accounting
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capc import Binary, BudgetExceeded, InputError
from capc.privacy.accounting import Budget
from capc.privacy.ledger import AnswererLedger, GuardianLedger
from capc.privacy.planner import plan

epsilons = st.floats(-2, 4).map(lambda power: 10**power)
deltas = st.floats(-12, -2).map(lambda power: 10**power)
sigmas = st.floats(1, 1000)
label_counts, query_counts = st.integers(1, 100), st.integers(1, 10**6)
thorough = settings(max_examples=15, deadline=None)


def binary(labels):
    return lambda sigma, queries: Binary(sigma).price(labels, queries)


def charge(found, price):
    budget = Budget(found.epsilon, found.delta)
    guardian = GuardianLedger(":memory:", create=True)
    guardian.open("round", "querier", price)
    AnswererLedger(":memory:", create=True).reserve("round", "querier", price, budget)
    guardian.charge("round", ["answerer"], budget)
    return budget.spent(guardian.spent("answerer"))


# `exact` is the Gaussian privacy curve, which no accountant may go below. `best_order` is dp-accounting's
# conversion, optimised over all orders. One label of Binary costs what one GNMax query does.
@pytest.mark.parametrize(
    ("labels", "sigma", "queries", "delta", "exact", "best_order"),
    [
        (1, 40, 1, 1e-5, 0.109581480719, 0.122003912556),
        (1, 40, 286, 1e-5, 2.43535974942, 2.64240141817),
        (1, 7, 100, 1e-6, 11.1323136042, 11.8311997053),
        (20, 7, 13, 1e-5, 18.563271825, 19.7929491733),
        (20, 7, 403, 1e-5, 240.947961269, 249.068307956),
        (5, 12, 50, 1e-4, 8.12014350743, 8.8369992953),
    ],
)
def test_reference_epsilon_and_sigma(labels, sigma, queries, delta, exact, best_order):
    found = plan(binary(labels), sigma=sigma, queries=queries, delta=delta)
    assert exact < found.epsilon == pytest.approx(best_order, rel=1e-6)
    found = plan(binary(labels), epsilon=best_order, queries=queries, delta=delta)
    assert found.sigma == pytest.approx(sigma, rel=1e-6)


@pytest.mark.parametrize(("labels", "sigma", "epsilon", "queries"), [(20, 7, 20, 13), (1, 40, 2, 173)])
def test_reference_queries(labels, sigma, epsilon, queries):
    assert plan(binary(labels), sigma=sigma, epsilon=epsilon, delta=1e-5).queries == queries


@pytest.mark.parametrize("epsilon", [1, 8, 20])
def test_dp_accounting_prices_a_plan_alike(epsilon):
    sigma = plan(binary(11), epsilon=epsilon, queries=2000, delta=1e-5).sigma
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(dp_accounting.GaussianDpEvent(sigma / math.sqrt(2)), 11 * 2000)
    assert epsilon * (1 - 1e-6) <= accountant.get_epsilon(1e-5) <= epsilon * 1.005


@thorough
@given(epsilons, deltas, label_counts, query_counts)
def test_the_ledgers_accept_a_planned_sigma_and_no_less(epsilon, delta, labels, queries):
    price = binary(labels)
    found = plan(price, epsilon=epsilon, delta=delta, queries=queries)
    assert epsilon * (1 - 1e-6) <= charge(found, price(found.sigma, queries)) <= epsilon
    with pytest.raises(BudgetExceeded):
        charge(found, price(found.sigma * (1 - 1e-6), queries))


@thorough
@given(epsilons, deltas, label_counts, sigmas)
def test_the_ledgers_accept_the_planned_queries_and_no_more(epsilon, delta, labels, sigma):
    price = binary(labels)
    found = plan(price, epsilon=epsilon, delta=delta, sigma=sigma)
    assert charge(found, price(sigma, found.queries)) <= epsilon
    with pytest.raises(BudgetExceeded):
        charge(found, price(sigma, found.queries + 1))


@pytest.mark.parametrize("queries", [1, 24, 100_000])
def test_a_planned_epsilon_gives_its_queries_back(queries):
    epsilon = plan(binary(11), sigma=7, queries=queries, delta=1e-5).epsilon
    assert plan(binary(11), sigma=7, epsilon=epsilon, delta=1e-5).queries == queries


@pytest.mark.parametrize(
    ("known", "words"),
    [
        ({"epsilon": 8}, "exactly two"),
        ({"epsilon": 8, "sigma": 7, "queries": 1}, "exactly two"),
        *(({"epsilon": bad, "sigma": 7}, "epsilon") for bad in (0, -1, math.nan, math.inf)),
        *(({"epsilon": 8, "sigma": bad}, "sigma") for bad in (0, math.nan, math.inf, 1e12, 1e300)),
        *(({"epsilon": 8, "queries": bad}, "queries") for bad in (0, 2.5, 10**400)),
        ({"sigma": 7, "queries": 1, "delta": 1}, "delta"),
    ],
)
def test_bad_input(known, words):
    with pytest.raises(InputError, match=words):
        plan(binary(3), **{"delta": 1e-5, **known})
