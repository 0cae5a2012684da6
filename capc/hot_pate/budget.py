"""How many tokens a budget buys, and at what noise."""

import math
from dataclasses import dataclass, replace
from functools import partial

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


def _max_sigma(kind: Tokens) -> float:
    # Both the guardian and the querier add the noise.
    return kind.threshold / math.sqrt(2) / math.sqrt(2 * math.log(kind.vocabulary / STRAY_CHANCE))


def _price(kind: Tokens, sites_per_person: int, sigma: float, attempts: int) -> float:
    return replace(kind, sigma=sigma).price(1, attempts, sites_per_person)
