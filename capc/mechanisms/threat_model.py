"""Whom a round's ε holds against, and what that does to its noise and its price.

See docs/protocol.md, "Shared noise" and "The price".
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from capc.errors import InputError
from capc.mechanisms.base import Mechanism
from capc.privacy.accounting import round_up
from capc.privacy.noise import MIN_SMOOTH_VARIANCE, Gaussian, NoiseShares

PROTOCOLS = ("pairwise", "dealer")
NOISES = ("shared", "guardian")
_SUM_SLACK = Fraction(1, 2**40)
"""A sum of discrete Gaussians is not quite one (Kairouz, Liu and Steinke 2021, Proposition 14)."""

M = TypeVar("M", bound=Mechanism)


@dataclass(frozen=True)
class ThreatModel:
    """The defaults are release 0.1's."""

    protocol: str = "dealer"
    noise: str = "guardian"
    colluders: int = 1
    """Under shared noise, how many answerers may pool their noise with the guardian and the queriers."""

    def __post_init__(self) -> None:
        for name, value, choices in (("protocol", self.protocol, PROTOCOLS), ("noise", self.noise, NOISES)):
            if value not in choices:
                raise InputError(f"`{name}` must be {' or '.join(choices)}; got {value!r}")
        if type(self.colluders) is not int or self.colluders < 0:
            raise InputError(f"`colluders` must be 0, 1, 2, ...; got {self.colluders!r}")

    def among(self, mechanism: M, voters: int) -> M:
        """The mechanism as it runs with so many answerers. It then knows all the noise on a count."""
        return mechanism.with_shares(NoiseShares(voters, self.colluders) if self.noise == "shared" else None)

    def price(
        self,
        mechanism: Mechanism,
        labels: int,
        queries: int,
        sites_per_person: int = 1,
        *,
        public: bool = False,
    ) -> float:
        """The ρ of a round of `mechanism`: so many `queries` with so many `labels`.

        A person is at up to `sites_per_person` answerers. `public` says whether those see the queries.
        """
        factor = self._factor(mechanism, labels) if self.protocol == "pairwise" and not public else 1
        if factor == 1 and self.noise == "guardian":
            return mechanism.price(labels, queries, sites_per_person)
        rho = factor * Fraction(mechanism.price(labels, queries))
        if rho and self.noise == "shared":
            root = math.nextafter(math.sqrt(round_up(2 * rho)), math.inf)
            rho += Fraction(root) * _SUM_SLACK + _SUM_SLACK**2 / 2
        return round_up(sites_per_person**2 * rho)

    def _factor(self, mechanism: Mechanism, labels: int) -> Fraction:
        """The proof moves a ballot to the ballots' centre and back, which is twice their radius in all."""
        noise = mechanism.noise
        if self.noise == "shared":
            noise = NoiseShares(1, 0).each(noise)
        smooth = isinstance(noise, Gaussian) and noise.variance >= MIN_SMOOTH_VARIANCE
        radius = mechanism.squared_radius(labels, integral=not smooth)
        return max(Fraction(1), 4 * radius / (mechanism.squared_sensitivity(labels) or 1))

    def holds_against(self, *, public: bool = False, voters: int | None = None) -> str:
        """One sentence for every result, on `public` or secret queries, with so many `voters` if known."""
        if self.noise == "guardian":
            return (
                "ε holds against queriers and answerers together, unless the guardian cheats or joins them."
            )
        others = self.colluders if voters is None else min(self.colluders, voters - 1)
        # A site that both asks and answers knows its part of the noise, so it counts as an answerer.
        few = {0: "none of them is an answerer", 1: "at most 1 of them is an answerer"}.get(
            others, f"at most {others:,} of them are answerers"
        )
        if self.protocol == "dealer" and not public:
            return (
                f"ε holds against members together if {few}, unless the guardian cheats or joins a querier."
            )
        return f"ε holds against the guardian and other members together, if {few}."
