"""`capc plan --mechanism tokens`: how many tokens a budget buys."""

from capc.cli.party.options import report
from capc.errors import InputError
from capc.hot_pate import budget
from capc.mechanisms import Tokens
from capc.privacy.accounting import Budget
from capc.rounding import at_least
from capc.wording import counted

_USUAL_VOCABULARY = 50_000


def plan_tokens(
    *,
    vocabulary: int | None,
    teachers: int | None,
    epsilon: float | None,
    delta: float,
    sigma: float | None,
    attempts: int | None,
    threshold: float | None,
    ensemble: str,
    sites_per_person: int,
    json: bool,
) -> None:
    if teachers is None:
        raise InputError("give --teachers: their number sets the threshold, and the noise that it bears")
    if (epsilon is None and attempts is None) or None not in (epsilon, sigma, attempts):
        raise InputError("give --epsilon or --queries, or any two of those and --sigma")
    least = budget.default_threshold(teachers, ensemble) if threshold is None else threshold
    if least > teachers:
        raise InputError(f"{teachers:,} teachers can never reach the threshold; lower it")
    if attempts is not None and attempts < 1:
        raise InputError(f"--queries must be 1 or more, got {attempts}")
    kind = Tokens(1.0, vocabulary=vocabulary or _USUAL_VOCABULARY, threshold=least, ensemble=ensemble)
    if epsilon is None:
        assert attempts is not None
        found = budget.price_tokens(
            kind, delta, sigma=sigma, attempts=attempts, sites_per_person=sites_per_person
        )
    else:
        found = budget.plan_tokens(
            kind, Budget(epsilon, delta), sigma=sigma, wanted=attempts, sites_per_person=sites_per_person
        )
    facts = {
        "epsilon": found.epsilon,
        "delta": delta,
        "sigma": found.mechanism.sigma,
        "queries": found.attempts,
        "tokens": found.attempts,
        "threshold": least,
        "stray_chance": found.stray_chance,
    }
    report(
        json,
        facts,
        f"Hot PATE with {counted(teachers, 'teacher')} and a vocabulary of {kind.vocabulary:,}",
        f"ε          {at_least(found.epsilon, 6)} at δ = {delta:g}",
        f"σ          {at_least(found.mechanism.sigma, 6)}, from the guardian and again from the querier",
        f"threshold  {least:g} votes; a stray token's chance is {found.stray_chance:.2g} an attempt, at most",
        f"tokens     {found.attempts:,}, counting those of the public model, and any retries",
    )
