"""How many tokens a budget buys, and at what noise."""

import math
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

from capc.engines.guarantee import holds_against, total_sigma
from capc.errors import InputError
from capc.mechanisms import ThreatModel
from capc.mechanisms.tokens import Tokens
from capc.privacy.accounting import Budget, round_up
from capc.privacy.planner import MAX_QUERIES, plan

STRAY_CHANCE = 1e-3
"""At the default noise, the most that one attempt may give a token for which nobody voted."""
_THRESHOLD_SHARES = {"homogeneous": 1 / 2, "heterogeneous": 1 / 4}
_NO_NOISE = 1e-3
_GUARDIAN = ThreatModel()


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
    kind: Tokens,
    budget: Budget,
    *,
    sigma: float | None,
    wanted: int | None,
    sites_per_person: int = 1,
    threat: ThreatModel = _GUARDIAN,
    answerers: int = 1,
) -> TokenPlan:
    """`kind` has every setting but the noise. That is the least that fits the `wanted` attempts into the
    budget, or else the most that the threshold bears."""
    price = partial(_price, kind, threat, sites_per_person)
    if math.isinf(budget.epsilon) and wanted:
        mechanism = threat.among(replace(kind, sigma=_NO_NOISE if sigma is None else sigma), answerers)
        return TokenPlan(mechanism, wanted, math.inf, budget.delta)
    within = partial(plan, price, epsilon=budget.epsilon, delta=budget.delta)
    if sigma is None:
        sigma = _default_sigma(kind, threat, answerers, within(queries=wanted).sigma if wanted else math.inf)
    attempts = min(within(sigma=sigma).queries, wanted or MAX_QUERIES)
    mechanism = threat.among(replace(kind, sigma=sigma), answerers)
    return TokenPlan(mechanism, attempts, budget.spent(price(sigma, attempts)), budget.delta)


def price_tokens(
    kind: Tokens,
    delta: float,
    *,
    sigma: float | None,
    attempts: int,
    sites_per_person: int,
    threat: ThreatModel,
    answerers: int,
) -> TokenPlan:
    sigma = _default_sigma(kind, threat, answerers) if sigma is None else sigma
    found = plan(partial(_price, kind, threat, sites_per_person), delta=delta, sigma=sigma, queries=attempts)
    return TokenPlan(threat.among(replace(kind, sigma=sigma), answerers), attempts, found.epsilon, delta)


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
    threat: ThreatModel = _GUARDIAN,
    answerers: int | None = None,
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
    parties: dict[str, Any] = {
        "sites_per_person": sites_per_person,
        "threat": threat,
        "answerers": answerers or 1,
    }
    if epsilon is None:
        assert attempts is not None
        found = price_tokens(kind, delta, sigma=sigma, attempts=attempts, **parties)
    else:
        found = plan_tokens(kind, Budget(epsilon, delta), sigma=sigma, wanted=attempts, **parties)
    return {
        "epsilon": found.epsilon,
        "delta": delta,
        "sigma": found.mechanism.sigma,
        "total_sigma": total_sigma(found.mechanism),
        **asdict(threat),
        "answerers": answerers,
        "holds_against": holds_against(threat, public=True, answerers=answerers),
        "queries": found.attempts,
        "tokens": found.attempts,
        "threshold": least,
        "stray_chance": found.stray_chance,
    }


def _default_sigma(kind: Tokens, threat: ThreatModel, answerers: int, enough: float = math.inf) -> float:
    """The most whose total the threshold bears, unless less is `enough` for the budget."""
    # Under the guardian's noise, the querier adds as much again.
    variances = answerers / max(1, answerers - threat.colluders) if threat.noise == "shared" else 2
    deviations = math.sqrt(2 * math.log(kind.vocabulary / STRAY_CHANCE))
    sigma = min(enough, kind.threshold / math.sqrt(variances) / deviations)
    # No answerer's part goes below a least variance, so a low threshold may bear no shared noise at all.
    needed = threat.among(replace(kind, sigma=sigma), answerers).count_noise * deviations
    if needed > kind.threshold * (1 + 1e-9):
        raise InputError(
            f"the least noise that {answerers:,} answerers can share needs a threshold of "
            f"{math.ceil(needed):,} votes, or stray tokens would pass; raise `teachers` or `threshold`"
        )
    return sigma


def _price(kind: Tokens, threat: ThreatModel, sites_per_person: int, sigma: float, attempts: int) -> float:
    # Each attempt is a round of its own.
    one = threat.price(replace(kind, sigma=sigma), 1, 1, sites_per_person, public=True)
    return round_up(attempts * Fraction(one))
