"""What is left of the consortium's budget, as a querier sees it, and which rounds fit into that."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from capc.errors import InputError
from capc.party.querier.connection import Connection
from capc.privacy.accounting import Budget
from capc.privacy.cohorts import site_of, sites_of
from capc.privacy.planner import Price, plan
from capc.rounding import at_least, at_most
from capc.wording import counted

_LEAST_EPSILON = 1e-3
_MORE = (
    "New patients bring new budget, by `capc train DATA --cohort NAME --person COLUMN --teachers N` at each "
    "site; or the members can raise the cap, by `capc consortium policy --epsilon E`"
)


@dataclass(frozen=True)
class Left:
    budget: Budget
    spent: dict[str, float]
    """In ε, by cohort."""
    by_cohort: dict[str, float]
    """In ρ, for the cohorts in use: under the cap, and under this querier's allowance."""
    rho: float
    """The highest price that enough voters can bear."""
    more_budget: str
    """What would make more room."""
    notes: list[str]

    @classmethod
    def of(cls, connection: Connection, voters: Sequence[str] | None = None) -> Self:
        consortium, status = connection.consortium, connection.status()
        budget, asked = consortium.policy.budget, voters or consortium.answerers_for(connection.name)
        spent, left = (
            {account: figure for account, figure in sorted(each.items()) if site_of(account) in asked}
            for each in (connection.spent_by_cohort(), connection.rho_left_by_cohort())
        )
        notes = [f"{name} cannot vote: {status.unfit[name]}" for name in asked if name in status.unfit]
        notes += [
            f"a round of {each.querier}'s, under way for {each.seconds:,.0f} s, holds "
            f"ε = {at_least(budget.spent(each.price))} until it is charged or given up"
            for each in status.under_way
            if each.price
        ]
        able = [name for name in asked if name not in status.unfit]
        left = {account: rho for account, rho in left.items() if site_of(account) in able}
        rho, me = connection.rho_left_among(able) if able else 0.0, connection.name
        if len(able) < min(len(asked), consortium.voters_needed(me)):
            more = f"Too few sites can vote: {'; '.join(notes[: len(asked) - len(able)])}"
        elif voters and connection.rho_left > 1.01 * rho:
            more = "Other sites have more room; leave out `voters`"
        elif consortium.allowance_of(me) and any(
            own < (budget.rho - status.accounts[account]) * (1 - 1e-6) for account, own in left.items()
        ):
            more = f"The members can raise {me}'s allowance, by `capc consortium member {me} --allowance E`"
        else:
            more = _MORE
        return cls(budget, spent, left, rho, more, notes)

    @property
    def epsilon(self) -> float:
        """Of the largest round that fits. It can be asked for as it is printed."""
        return self._as_epsilon(self.rho)

    def _as_epsilon(self, rho: float) -> float:
        if math.isinf(rho):
            return math.inf
        # A whole cap of 8 is a hair under 8 on the way back from ρ, and should not read 7.999.
        for slack in (1 + 1e-6, 1 - 1e-6):
            epsilon = float(at_most(self.budget.spent(max(0.0, rho * slack))))
            if epsilon >= _LEAST_EPSILON and Budget(epsilon, self.budget.delta).rho <= rho:
                return epsilon
        return 0.0

    def fits(self, price: float) -> bool:
        return price <= self.rho or self.budget.spent(price) <= self.epsilon

    def bearing(self, price: float) -> list[str]:
        """The cohorts that a round of this price would take."""
        return [account for account, left in self.by_cohort.items() if left >= min(price, self.rho)]

    def voters_at(self, epsilon: float | None) -> int:
        """How many sites a round of this ε would take. 0 if that is not known, or the round does not fit."""
        if epsilon is None or not _LEAST_EPSILON <= epsilon <= self.epsilon:
            return 0
        return len(sites_of(self.bearing(Budget(epsilon, self.budget.delta).rho)))

    def facts(self) -> dict[str, Any]:
        cohorts = {
            account: {
                "spent": self.spent.get(account, 0.0),
                "in_use": account in self.by_cohort,
                "largest_round": self._as_epsilon(self.by_cohort.get(account, 0.0)),
            }
            for account in sorted({*self.spent, *self.by_cohort})
        }
        return {
            "cap": self.budget.epsilon,
            "delta": self.budget.delta,
            "cohorts": cohorts,
            "largest_round": self.epsilon,
            "largest_round_of_all": min(
                self.epsilon, self._as_epsilon(min(self.by_cohort.values(), default=0))
            ),
            "rho_left": self.rho,
            "notes": self.notes,
        }

    def advice(self, price: Price, queries: int, sigma: float | None) -> str:
        """How to make a round fit. `sigma` is None where the user gave ε, which then alone sets the price."""
        if not self.epsilon:
            return self.no_round
        if sigma is None:
            return (
                f"Use `epsilon={self.epsilon:g}` or less. At a given ε, fewer queries or labels get less "
                f"noise, and cost the same. {self.more_budget}"
            )
        fixes, within = [], partial(plan, price, epsilon=self.epsilon, delta=self.budget.delta)
        with suppress(InputError):
            fixes.append(f"use `sigma={at_least(within(queries=queries).sigma)}` or more")
        if most := within(sigma=sigma).queries:
            fixes.append(f"ask at most {counted(most, 'query', 'queries')}")
        fix = f"To fit, {', or '.join(fixes)}" if fixes else "No such round fits"
        return f"{fix}. {self.more_budget}"

    @property
    def no_round(self) -> str:
        return f"No round fits. {self.more_budget}"
