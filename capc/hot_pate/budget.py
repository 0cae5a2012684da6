"""How many tokens a budget buys, and at what noise."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from capc.errors import InputError
from capc.mechanisms.tokens import Tokens
from capc.privacy.accounting import Budget
from capc.privacy.planner import MAX_QUERIES, plan

STRAY_CHANCE = 1e-3
"""At the default noise, the most that one attempt may give a token for which nobody voted."""
_THRESHOLD_SHARES = {"homogeneous": 1 / 2, "heterogeneous": 1 / 4}
_NO_NOISE = 1e-3


@dataclass(frozen=True)
class TokenPlan:
    mechanism: Tokens
    attempts: int
    epsilon: float
    """Of all the attempts. How many are used depends on the text, so this is the guarantee."""
    delta: float

    @property
    def stray_chance(self) -> float:
        """A bound, as a sum of discrete Gaussians is sub-Gaussian."""
        mechanism = self.mechanism
        return min(
            1.0, mechanism.vocabulary * math.exp(-((mechanism.threshold / mechanism.count_noise) ** 2) / 2)
        )


def default_threshold(teachers: int, ensemble: str) -> float:
    return max(1.0, teachers * _THRESHOLD_SHARES.get(ensemble, 1))


def plan_tokens(
    kind: Tokens, budget: Budget, *, sigma: float | None, wanted: int | None, sites_per_person: int = 1
) -> TokenPlan:
    """`kind` has every setting but the noise. That is the least that fits the `wanted` attempts into the
    budget, or else the most that the threshold bears."""
    price = partial(_price, kind, sites_per_person)
    if math.isinf(budget.epsilon) and wanted:
        return TokenPlan(
            replace(kind, sigma=_NO_NOISE if sigma is None else sigma), wanted, math.inf, budget.delta
        )
    within = partial(plan, price, epsilon=budget.epsilon, delta=budget.delta)
    if sigma is None:
        sigma = min(_max_sigma(kind), within(queries=wanted).sigma if wanted else math.inf)
    attempts = min(within(sigma=sigma).queries, wanted or MAX_QUERIES)
    return TokenPlan(replace(kind, sigma=sigma), attempts, budget.spent(price(sigma, attempts)), budget.delta)


def price_tokens(
    kind: Tokens, delta: float, *, sigma: float | None, attempts: int, sites_per_person: int
) -> TokenPlan:
    sigma = _max_sigma(kind) if sigma is None else sigma
    found = plan(partial(_price, kind, sites_per_person), delta=delta, sigma=sigma, queries=attempts)
    return TokenPlan(replace(kind, sigma=sigma), attempts, found.epsilon, delta)


def summarise_plan(
    *,
    vocabulary: int,
    teachers: int | None,
    epsilon: float | None,
    delta: float,
    sigma: float | None,
    attempts: int | None,
    threshold: float | None,
    ensemble: str,
    sites_per_person: int,
) -> dict[str, Any]:
    """The plan for a generation: its ε, σ and tokens, of which one or two are given."""
    if teachers is None:
        raise InputError("give `teachers`: their number sets the threshold, and the noise that it bears")
    if (epsilon is None and attempts is None) or None not in (epsilon, sigma, attempts):
        raise InputError("give `epsilon` or `queries`, or any two of those and `sigma`")
    least = default_threshold(teachers, ensemble) if threshold is None else threshold
    if least > teachers:
        raise InputError(f"{teachers:,} teachers can never reach the threshold; lower it")
    if attempts is not None and attempts < 1:
        raise InputError(f"`queries` must be 1 or more, got {attempts}")
    kind = Tokens(1.0, vocabulary=vocabulary, threshold=least, ensemble=ensemble)
    if epsilon is None:
        assert attempts is not None
        found = price_tokens(kind, delta, sigma=sigma, attempts=attempts, sites_per_person=sites_per_person)
    else:
        found = plan_tokens(
            kind, Budget(epsilon, delta), sigma=sigma, wanted=attempts, sites_per_person=sites_per_person
        )
    return {
        "epsilon": found.epsilon,
        "delta": delta,
        "sigma": found.mechanism.sigma,
        "queries": found.attempts,
        "tokens": found.attempts,
        "threshold": least,
        "stray_chance": found.stray_chance,
    }


def _max_sigma(kind: Tokens) -> float:
    # Both the guardian and the querier add the noise.
    return kind.threshold / math.sqrt(2) / math.sqrt(2 * math.log(kind.vocabulary / STRAY_CHANCE))


def _price(kind: Tokens, sites_per_person: int, sigma: float, attempts: int) -> float:
    return replace(kind, sigma=sigma).price(1, attempts, sites_per_person)
