"""What a person who is known at several answerers may have lost, while members and policy change.

docs/protocol.md has the proof, under "The worst-off person".
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from heapq import nlargest
from typing import NamedTuple


@dataclass(frozen=True)
class Release:
    """A round, as far as it matters to what people lose."""

    price: float
    voters: frozenset[str]
    members: frozenset[str]
    """The consortium's answerers at the time, as far as they are known."""
    sites_per_person: int
    """The price is for a person who sways this many teachers."""
    in_order: bool = True
    """False for a recovered round, which may have come before any of those that were added before it."""


class _Kind(NamedTuple):
    """Rounds of one kind are added up, so that a long history takes no longer to judge."""

    voters: frozenset[str]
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
        """For each answerer, present or former, a bound in ρ on any of its people, with `planned` too."""
        eras = list(self._eras)
        kinds = [*self._units.items(), *(_place(release, eras) for release in planned)]
        # A higher number may correct an earlier one, so it also holds for the rounds before it.
        reaches = [max(*eras[at:], sites_per_person) for at in range(len(eras))]
        rounds = [(kind.voters, min(reaches[kind.era], len(kind.voters)), unit) for kind, unit in kinds]
        rosters = [*(kind.members for kind, _ in kinds), frozenset(members)]

        # Answerers that joined and left together have the same company, and share the work.
        company: dict[tuple[frozenset[str], frozenset[str]], list[str]] = defaultdict(list)
        last = {roster: at for at, roster in enumerate(rosters)}
        for name in frozenset().union(*last):
            own = [roster for roster in last if name in roster]
            peers, left = frozenset().union(*own), max(map(last.__getitem__, own))
            company[peers, frozenset().union(*set(rosters[:left])) - peers].append(name)

        found = {}
        for (peers, gone), names in company.items():
            inherited = whole = Fraction(0)
            loads = dict.fromkeys(peers, Fraction(0))
            for voters, reach, unit in rounds:
                # Nobody has said that these people are others: the site may be back under a new name.
                if voters & gone:
                    inherited += unit * reach**2
                elif voters & peers:
                    whole += unit * reach**2
                    for voter in voters & peers:
                        loads[voter] += unit * reach
            heaviest = nlargest(reaches[0], loads, key=loads.__getitem__)
            for name in names:
                others = [other for other in heaviest if other != name][: reaches[0] - 1]
                found[name] = inherited + min(whole, loads[name] + sum(loads[other] for other in others))
        return found


def _place(release: Release, eras: list[int]) -> tuple[_Kind, Fraction]:
    """Its kind and its price for one teacher. This extends `eras` where the policy has changed."""
    sites = release.sites_per_person
    if eras[-1] != sites:
        eras.append(sites)
    kind = _Kind(release.voters, release.members | release.voters, len(eras) - 1 if release.in_order else 0)
    return kind, Fraction(release.price) / sites**2
