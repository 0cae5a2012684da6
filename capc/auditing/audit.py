"""Test the privacy claim from outside: run the secure protocol on neighbours, and try to tell them apart."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from capc.auditing.neighbours import Case, cases, scores_say_first
from capc.engines.local import LocalConsortium
from capc.errors import InputError
from capc.mechanisms import Answer, LNMax
from capc.models.ensemble import Ensemble
from capc.privacy import evidence
from capc.progress import Progress, silent
from capc.roles.kinds import clear_counts

_SIDES = (0, 1)


@dataclass(frozen=True, kw_only=True)
class Attack:
    """How well one decision told a pair of neighbours apart."""

    case: str
    mechanism: str
    statistic: str
    """Either "mu", for Φ⁻¹(TPR) − Φ⁻¹(FPR), or "epsilon", for ln(TPR / FPR)."""
    true_positive_rate: float
    false_positive_rate: float
    estimate: float
    lower_bound: float
    claim: float
    """What the price of one query allows."""
    holds: bool


@dataclass(frozen=True, kw_only=True)
class Independence:
    across: str
    likeness: float
    """The largest correlation of the noise's signs at any offset, in standard errors."""
    limit: float
    holds: bool


@dataclass(frozen=True, kw_only=True)
class Audit:
    sigma: float
    decisions: int
    false_alarm: float
    attacks: Sequence[Attack]
    independence: Sequence[Independence]

    @property
    def holds(self) -> bool:
        """False if the claim is broken. True shows only that these attacks failed."""
        return all(a.holds for a in self.attacks) and all(check.holds for check in self.independence)

    @property
    def has_power(self) -> bool:
        """Whether halved noise would very likely show. It takes 5,000 decisions at σ = 4, and grows as σ²."""
        return self.decisions >= 5000 * (self.sigma / 4) ** 2

    def as_dict(self) -> dict[str, Any]:
        return {"holds": self.holds, "has_power": self.has_power, **asdict(self)}


def audit(
    mechanism: str = "all",
    *,
    sigma: float = 4.0,
    decisions: int = 20_000,
    false_alarm: float = 1e-3,
    progress: Progress = silent,
) -> Audit:
    """Attack the real protocol with two neighbouring sets of teachers, and compare the leak with the price.

    Args:
        mechanism: A mechanism's name, or "all".
        sigma: The noise on each count, in votes.
        decisions: How many to draw from each of the two sets.
        false_alarm: The most probability with which a correct installation fails the whole audit.
        progress: Called with a phase's name, the steps done and their total.
    """
    _check(sigma, decisions, false_alarm)
    chosen = _choose(mechanism, sigma)
    # Shared evenly among the attacks and the two checks of independence.
    each = false_alarm / (len(chosen) + 2)
    answers = _run(chosen, int(decisions), progress)
    noise = [
        answer.scores - _true_counts(case, side)
        for case in chosen
        for side in _SIDES
        for answer in answers[case.name, side]
        if answer.scores is not None
    ]
    checks = {
        "cells": evidence.dependence_within([drawn.T for drawn in noise], each),
        "rounds": evidence.dependence_between([drawn.T for drawn in noise], each),
    }
    return Audit(
        sigma=float(sigma),
        decisions=int(decisions),
        false_alarm=float(false_alarm),
        attacks=[_attack(c, [Answer.join(answers[c.name, side]) for side in _SIDES], each) for c in chosen],
        independence=[
            Independence(across=across, likeness=found, limit=limit, holds=found <= limit)
            for across, (found, limit) in checks.items()
        ],
    )


def _check(sigma: float, decisions: int, false_alarm: float) -> None:
    if not (isinstance(sigma, Real) and 2 <= sigma <= 1000):
        raise InputError(
            f"sigma must be from 2 to 1,000: less is too coarse for the Gaussian statistic, and more hides "
            f"any fault; got {sigma!r}"
        )
    if not (isinstance(decisions, Integral) and 100 <= decisions <= 10**6):
        raise InputError(f"decisions must be a whole number from 100 to 1,000,000; got {decisions!r}")
    if not (isinstance(false_alarm, Real) and 1e-12 <= false_alarm <= 0.5):
        raise InputError(f"the false-alarm rate must be from 1e-12 to 0.5; got {false_alarm!r}")


def _choose(mechanism: str, sigma: float) -> list[Case]:
    known = cases(sigma)
    if chosen := [case for case in known if mechanism in ("all", case.mechanism.name)]:
        return chosen
    names = ", ".join(dict.fromkeys(case.mechanism.name for case in known))
    raise InputError(
        f"the audit covers capc's secure mechanisms, and {str(mechanism)[:40]!r} is not one; "
        f"choose from all, {names}"
    )


def _teachers(group: Sequence[Case], side: int) -> Ensemble:
    """Linear teachers that give case i's logits on the i-th unit vector."""
    weights = np.stack([case.logits(side) for case in group], axis=2)
    return Ensemble.dense([(weights, np.zeros(weights.shape[:2]))])


def _run(chosen: Sequence[Case], decisions: int, progress: Progress) -> dict[tuple[str, int], list[Answer]]:
    """Two rounds for each case and side. Cases with as many labels share a consortium."""
    answers: dict[tuple[str, int], list[Answer]] = {}
    progress("audit", 0, 2 * len(chosen))
    for labels in sorted({case.labels for case in chosen}):
        group = [case for case in chosen if case.labels == labels]
        for side in _SIDES:
            with LocalConsortium(
                [_teachers(group, side)],
                input_shape=(len(group),),
                input_bound=1,
                labels=[str(label) for label in range(labels)],
                epsilon=math.inf,
                engine="secure",
                trusting=(),
            ) as consortium:
                for case, query in zip(group, np.eye(len(group)), strict=True):
                    halves = np.array_split(np.tile(query, (decisions, 1)), 2)
                    answers[case.name, side] = [consortium.ask(x, case.mechanism) for x in halves]
                    progress("audit", len(answers), 2 * len(chosen))
    return answers


def _true_counts(case: Case, side: int) -> np.ndarray:
    """In votes, one for each count."""
    *_, (counts, _) = clear_counts(case.mechanism, [_teachers([case], side)], np.ones((1, 1)), case.labels)
    return counts[:, 0] / case.mechanism.vote_size


def _attack(case: Case, answers: Sequence[Answer], false_alarm: float) -> Attack:
    mechanism, trials = case.mechanism, len(answers[0].labels)
    laplace = isinstance(mechanism, LNMax)
    first, second = (_true_counts(case, side) for side in _SIDES)
    hits, false_hits = (
        int(
            case.says_first(answer.labels).sum()
            if answer.scores is None
            else scores_say_first(answer.scores, first, second, laplace=laplace).sum()
        )
        for answer in answers
    )
    # Both claims come from the price, so a price that is too low fails like noise that is too weak.
    rho = float(mechanism.rho(case.labels))
    if laplace:
        measure, claim, allowance = evidence.log_ratio, 2 * math.sqrt(rho), 1.0
    else:
        measure, claim = evidence.separation, math.sqrt(2 * rho)
        allowance = evidence.discrete_allowance(mechanism.noise.deviation**2)
    lower_bound = measure(*evidence.rate_bounds(hits, false_hits, trials, false_alarm))
    return Attack(
        case=case.name,
        mechanism=mechanism.name,
        statistic="epsilon" if laplace else "mu",
        true_positive_rate=hits / trials,
        false_positive_rate=false_hits / trials,
        estimate=measure(hits / trials, false_hits / trials),
        lower_bound=lower_bound,
        claim=claim,
        holds=lower_bound <= claim * allowance,
    )
