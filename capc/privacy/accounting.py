"""From zero-concentrated differential privacy (ρ), in which costs add, to (ε, δ), and back."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from numbers import Real

from opendp.combinators import make_zCDP_to_approxDP
from opendp.domains import atom_domain
from opendp.measurements import make_gaussian
from opendp.metrics import absolute_distance
from opendp.mod import enable_features

from capc.errors import BudgetExceeded, InputError
from capc.rounding import at_least

enable_features("contrib")

# Beyond this OpenDP's exact arithmetic can overflow, and the classic bound is within 0.1% anyway.
_HUGE_RHO = 1e4
# Leaves room for rounding, so that a plan for exactly ε is never refused.
_SLACK = 1 - 1e-9
COSTS_LESS = "; more noise costs less, and so do fewer queries at the same noise"
"""All that a ledger can advise, as it does not know how the round was chosen. `capc ask` knows more."""


def round_up(value: Fraction) -> float:
    """The least float that is not below the value."""
    nearest = float(value)
    return nearest if nearest >= value else math.nextafter(nearest, math.inf)


def epsilon_for(rho: Fraction | float, delta: float) -> float:
    """An upper bound on the ε of a ρ-zCDP release (Canonne, Kamath and Steinke 2020, Corollary 13)."""
    if rho == 0:
        return 0.0
    if rho > _HUGE_RHO:
        return (float(rho) + 2 * math.sqrt(rho * math.log(1 / delta))) / _SLACK
    # OpenDP converts measurements, not numbers: unit noise on a shift of √(2ρ) costs ρ.
    unit = make_gaussian(atom_domain(T=float, nan=False), absolute_distance(T=float), scale=1.0)
    shift = math.nextafter(math.sqrt(round_up(2 * Fraction(rho))), math.inf)
    return float(make_zCDP_to_approxDP(unit).map(shift).epsilon(delta))


@cache
def rho_for(epsilon: float, delta: float) -> float:
    """The largest ρ, to nine digits, whose ε is within the given one."""
    if math.isinf(epsilon):
        return math.inf
    low = high = epsilon
    while epsilon_for(low, delta) > epsilon:
        low, high = low / 4, low
    while epsilon_for(high, delta) <= epsilon:
        low, high = high, high * 4
    while low < high * _SLACK:
        middle = (low + high) / 2
        low, high = (middle, high) if epsilon_for(middle, delta) <= epsilon else (low, middle)
    return low * _SLACK


@dataclass(frozen=True)
class Budget:
    """The most that any one person may lose, over all rounds and all queriers."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        if not (
            isinstance(self.epsilon, Real) and (1e-6 <= self.epsilon <= 1e15 or self.epsilon == math.inf)
        ):
            raise InputError(f"epsilon must be a number from 1e-6 to 1e15, such as 8; got {self.epsilon!r}")
        if not (isinstance(self.delta, Real) and 1e-100 <= self.delta < 1):
            raise InputError(f"delta must lie between 0 and 1, such as 1e-5; got {self.delta!r}")

    @property
    def rho(self) -> float:
        return rho_for(float(self.epsilon), float(self.delta))

    def spent(self, rho: Fraction | float) -> float:
        return epsilon_for(rho, float(self.delta))

    def check(self, answerer: str, spent: Fraction, price: float) -> None:
        """Refuse a round that would take an answerer's people past the cap."""
        total = spent + Fraction(price)
        if price and not self.bears(total):
            raise BudgetExceeded(self.refusal(answerer, spent, total))

    def bears(self, total: Fraction) -> bool:
        # The conversion is slow, and is needed only at the very edge.
        return total <= self.rho or self.spent(total) <= self.epsilon

    def refusal(self, who: str, before: Fraction, after: Fraction) -> str:
        return (
            f"this round would take {who} from ε = {at_least(self.spent(before))} "
            f"to {at_least(self.spent(after))}, past the cap of {self.epsilon:g}{COSTS_LESS}"
        )

    def check_allowance(self, querier: str, spent: Fraction, price: float) -> None:
        """The same, where this is one querier's own cap."""
        self.check(f"{querier}'s own allowance", spent, price)
