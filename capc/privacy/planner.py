"""Given two of ε, σ and the number of queries, work out the third."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real

from capc.errors import InputError
from capc.privacy.accounting import Budget, epsilon_for

Price = Callable[[float, int], float]
"""The ρ of a round, from its σ and its number of queries. It falls with σ and rises with the queries."""

MAX_QUERIES = 10**15
MIN_SIGMA, MAX_SIGMA = 1e-12, 1e12


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A round that a fresh ledger with the cap (epsilon, delta) accepts."""

    epsilon: float
    delta: float
    sigma: float
    queries: int


def plan(
    price: Price,
    *,
    delta: float,
    epsilon: float | None = None,
    sigma: float | None = None,
    queries: int | None = None,
) -> Plan:
    """Fill in the one that is None: the `epsilon` spent at `delta`, the least `sigma` or the most `queries`.

    `price` gives the ρ of a round from its σ and its number of queries.
    """
    _check(epsilon, sigma, queries)
    budget = Budget(math.inf if epsilon is None else epsilon, delta)
    if epsilon is not None and sigma is not None and queries is None:
        queries = _max_queries(price, budget, sigma)
    elif epsilon is not None and sigma is None and queries is not None:
        sigma = _least_sigma(price, budget, int(queries))
    elif epsilon is None and sigma is not None and queries is not None:
        epsilon = epsilon_for(price(sigma, int(queries)), delta)
    else:
        raise InputError("give exactly two of `epsilon`, `sigma` and `queries`; the plan is the third")
    return Plan(epsilon=float(epsilon), delta=float(delta), sigma=float(sigma), queries=int(queries))


def _check(epsilon: float | None, sigma: float | None, queries: int | None) -> None:
    if epsilon == math.inf:
        raise InputError("epsilon must be finite: with no cap there is nothing to plan")
    if sigma is not None and not (isinstance(sigma, Real) and MIN_SIGMA <= sigma <= MAX_SIGMA):
        raise InputError(f"sigma must be a number from 1e-12 to 1e12, such as 7; got {sigma!r}")
    if queries is not None and not (isinstance(queries, Integral) and 1 <= queries <= MAX_QUERIES):
        raise InputError(f"queries must be a whole number from 1 to 1e15; got {queries!r}")


def _least_sigma(price: Price, budget: Budget, queries: int) -> float:
    # Budget.rho leaves room for rounding, so the queries may also be asked in several rounds.
    refused, allowed = MIN_SIGMA, MAX_SIGMA
    if price(allowed, queries) > budget.rho:
        raise InputError(
            f"no usable noise fits {queries:,} queries into ε = {budget.epsilon:g}; ask fewer, "
            "or raise ε or any `sigma_threshold`"
        )
    while refused < (middle := math.sqrt(refused * allowed)) < allowed:
        refused, allowed = (refused, middle) if price(middle, queries) <= budget.rho else (middle, allowed)
    return allowed


def _max_queries(price: Price, budget: Budget, sigma: float) -> int:
    def affords(queries: int) -> bool:
        # The ledger's own test, so that the ε planned for n queries gives n queries back.
        return budget.spent(price(sigma, queries)) <= budget.epsilon

    allowed, refused = 0, 1
    while affords(refused):
        if refused >= MAX_QUERIES:
            raise InputError(f"sigma = {sigma:g} affords over 1e15 queries; use less noise")
        allowed, refused = refused, 2 * refused
    while refused - allowed > 1:
        middle = (allowed + refused) // 2
        allowed, refused = (middle, refused) if affords(middle) else (allowed, middle)
    return allowed
