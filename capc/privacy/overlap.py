"""What a person who is known at several answerers may have lost, while members and policy change.

docs/protocol.md has the proof, under "The worst-off person".
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from heapq import nlargest
from typing import NamedTuple

from capc.privacy.cohorts import site_of, sites_of


@dataclass(frozen=True)
class Release:
    """A round, as far as it matters to what people lose."""

    price: float
    accounts: frozenset[str]
    """Of the cohorts that took part."""
    members: frozenset[str]
    """The consortium's answerers at the time, as far as they are known."""
    sites_per_person: int
    """The price is for a person who sways this many teachers."""
    in_order: bool = True
    """False for a recovered round, which may have come before any of those that were added before it."""


class _Kind(NamedTuple):
    """Rounds of one kind are added up, so that a long history takes no longer to judge."""

    accounts: frozenset[str]
    members: frozenset[str]
    era: int


class History:
    def __init__(self) -> None:
        self._eras = [1]
        """Each value that `sites_per_person` has had, in order. A recovered round counts in the first."""
        self._units: dict[_Kind, Fraction] = defaultdict(Fraction)
        """The ρ of a person who sways one teacher."""
        self._rounds: dict[str, tuple[_Kind, Fraction]] = {}

    def add(self, round_id: str, release: Release) -> None:
        """A round that is added again, as recovery finds more of its voters, counts once."""
        if round_id in self._rounds:
            kind, unit = self._rounds[round_id]
            self._units[kind] -= unit
        kind, unit = self._rounds[round_id] = _place(release, self._eras)
        self._units[kind] += unit

    def losses(
        self, members: Iterable[str], sites_per_person: int, planned: Iterable[Release] = ()
    ) -> dict[str, Fraction]:
        """For each account, present or former, a bound in ρ on any of its people, with `planned` too."""
        eras = list(self._eras)
        kinds = [*self._units.items(), *(_place(release, eras) for release in planned)]
        # A higher number may correct an earlier one, so it also holds for the rounds before it.
        reaches = [max(*eras[at:], sites_per_person) for at in range(len(eras))]
        rounds = [
            _Rounds(
                kind, sites := frozenset(sites_of(kind.accounts)), min(reaches[kind.era], len(sites)), unit
            )
            for kind, unit in kinds
        ]
        rosters = [*(kind.members for kind, _ in kinds), frozenset(members)]

        # Answerers that joined and left together have the same company, and share the work.
        company: dict[tuple[frozenset[str], frozenset[str]], list[str]] = defaultdict(list)
        last = {roster: at for at, roster in enumerate(rosters)}
        for name in frozenset().union(*last):
            own = [roster for roster in last if name in roster]
            peers, left = frozenset().union(*own), max(map(last.__getitem__, own))
            company[peers, frozenset().union(*set(rosters[:left])) - peers].append(name)

        found: dict[str, Fraction] = {}
        for (peers, gone), names in company.items():
            # Nobody has said that these people are others: the site may be back under a new name.
            earlier: dict[frozenset[str], list[_Rounds]] = defaultdict(list)
            for each in rounds:
                if each.sites & gone:
                    earlier[each.kind.members].append(each)
            inherited = sum(_Loads(some, then, reaches[0]).of_anyone() for then, some in earlier.items())
            shared = [each for each in rounds if each.sites & peers and not each.sites & gone]
            loads = _Loads(shared, peers, reaches[0])
            accounts = {voter for each in rounds for voter in each.kind.accounts if site_of(voter) in names}
            found |= {account: inherited + loads.of(account) for account in accounts.union(names)}
        return found


class _Rounds(NamedTuple):
    kind: _Kind
    sites: frozenset[str]
    reach: int
    """How many teachers one person may sway."""
    unit: Fraction


class _Loads:
    """What some rounds cost a person who is known at no more than `most` of these sites."""

    def __init__(self, rounds: list[_Rounds], sites: frozenset[str], most: int) -> None:
        self._whole = sum((each.unit * each.reach**2 for each in rounds), Fraction(0))
        self._loads: dict[str, Fraction] = defaultdict(Fraction)
        for each in rounds:
            for voter in each.kind.accounts:
                self._loads[voter] += each.unit * each.reach
        # A person is in one cohort of a site, so only its heaviest counts.
        by_site = dict.fromkeys(sites, Fraction(0))
        for voter, load in self._loads.items():
            if (site := site_of(voter)) in sites:
                by_site[site] = max(by_site[site], load)
        self._heaviest, self._most = nlargest(most, by_site.items(), key=lambda each: each[1]), most

    def of(self, account: str) -> Fraction:
        others = [load for site, load in self._heaviest if site != site_of(account)][: self._most - 1]
        return min(self._whole, self._loads[account] + sum(others))

    def of_anyone(self) -> Fraction:
        return min(self._whole, sum((load for _, load in self._heaviest), Fraction(0)))


def _place(release: Release, eras: list[int]) -> tuple[_Kind, Fraction]:
    """Its kind and its price for one teacher. This extends `eras` where the policy has changed."""
    sites = release.sites_per_person
    if eras[-1] != sites:
        eras.append(sites)
    members = release.members.union(sites_of(release.accounts))
    kind = _Kind(release.accounts, members, len(eras) - 1 if release.in_order else 0)
    return kind, Fraction(release.price) / sites**2
