"""The bound on the worst-off person, against every person that the members' statements allow."""

import random
from fractions import Fraction
from itertools import chain, combinations, product

import pytest

from capc.privacy.overlap import History, Release


def story(rng, *, steady):
    """Rounds as (price for one teacher, voters, members, sites per person), and the state at the end."""
    members, sites, rounds = {"a", "b"}, rng.choice([1, 2, 3]), []
    for _ in range(rng.randint(1, 10)):
        name = rng.choice("abcde")
        members = members | {name} if steady else (members ^ {name} or members)
        sites = sites if steady or rng.random() < 0.7 else rng.choice([1, 2, 3])
        voters = frozenset(rng.sample(sorted(members), rng.randint(1, len(members))))
        rounds.append((Fraction(rng.randint(0, 8), 8), voters, frozenset(members), sites))
    return rounds, members, sites if steady else rng.choice([sites, 1, 2, 3])


def bounds(rounds, members, sites, recovered=()):
    history = History()
    for at, (unit, voters, then, g) in sorted(enumerate(rounds), key=lambda each: each[0] in recovered):
        if at in recovered:
            history.add(str(at), Release(float(unit * g * g), frozenset([min(voters)]), then, g, False))
        history.add(str(at), Release(float(unit * g * g), voters, then, g, at not in recovered))
    return history.losses(members, sites)


@pytest.mark.parametrize("seed", range(3))
def test_nobody_loses_more_than_the_bound(seed):
    rng = random.Random(seed)
    for _ in range(200):
        rounds, members, sites = story(rng, steady=False)
        found = bounds(rounds, members, sites, [at for at in range(len(rounds)) if rng.random() < 0.2])
        rosters, stated = [*(r[2] for r in rounds), members], [*(r[3] for r in rounds), sites]
        for person in map(set, chain.from_iterable(combinations(found, n) for n in range(1, 6))):
            company = [set().union(*(r for r in rosters if name in r)) for name in person]
            if any(len(person & each) > max(stated) for each in company):
                continue
            loss = sum(
                u * min(len(person & v), max(stated[at:])) ** 2 for at, (u, v, *_) in enumerate(rounds)
            )
            assert loss <= max(found[name] for name in person)
            assert all(loss <= found[name] for name in person & members)


@pytest.mark.parametrize("seed", range(3))
def test_nor_does_anyone_who_is_in_one_cohort_of_each_site(seed):
    rng = random.Random(seed)
    for _ in range(100):
        rounds, members, sites = story(rng, steady=False)
        cohorts = [[""], ["/x"], ["", "/x"]]
        rounds = [
            (unit, frozenset(name + c for name in sorted(voters) for c in rng.choice(cohorts)), *more)
            for unit, voters, *more in rounds
        ]
        found = bounds(rounds, members, sites)
        rosters, stated = [*(r[2] for r in rounds), members], [*(r[3] for r in rounds), sites]
        for person in product(*([None, *(a for a in found if a[0] == name)] for name in "abcde")):
            person = set(person) - {None}
            known_at = {account[0] for account in person}
            company = [set().union(*(r for r in rosters if name in r)) for name in known_at]
            if not person or any(len(known_at & each) > max(stated) for each in company):
                continue
            loss = sum(
                u * min(len(person & v), max(stated[at:])) ** 2 for at, (u, v, *_) in enumerate(rounds)
            )
            assert loss <= max(map(found.get, person))
            assert all(loss <= found[account] for account in person if account[0] in members)


def test_a_newcomer_inherits_one_cohort_of_a_site_that_has_left_and_not_all():
    both = frozenset("ab")
    years = [(1, frozenset({f"a/{year}", f"b/{year}"}), both, 1) for year in range(5)]
    assert bounds([*years, (0, frozenset("a"), frozenset("a"), 1)], frozenset("ac"), 1)["c"] == 1


def test_while_members_only_join_and_the_policy_stays_the_charges_say_all():
    rng = random.Random(0)
    for _ in range(300):
        rounds, members, sites = story(rng, steady=True)
        charged = {name: sum(u * g * g for u, voters, _, g in rounds if name in voters) for name in members}
        found = bounds(rounds, members, sites)
        assert max(found.values()) <= max(charged.values())
        assert sites > 1 or found == charged


def test_the_bound_is_exact_for_a_newcomer_and_for_a_lowered_number():
    a, both = frozenset("a"), frozenset("ab")
    assert bounds([(5, a, a, 1), (1, both, both, 2)], both, 2) == {"a": 9, "b": 9}
    assert bounds([(1, both, both, 2), (3, both, both, 1)], both, 1) == {"a": 7, "b": 7}
