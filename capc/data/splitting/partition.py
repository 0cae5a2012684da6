"""Which answerer holds each person.

A row's site depends on its own person's rows and on the public rows, and on nobody else's.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from capc.data.parsing.hashing import Hashes, rehash
from capc.data.splitting.groups import NO_GROUP, Groups
from capc.errors import InputError

PARTITIONS = ("even", "size", "labels")
NOWHERE = -1
DEFAULT_ANSWERERS, MAX_DEFAULT_ANSWERERS = 4, 16
SELDOM = 0.1  # the share that a site keeps, of the people with a label that it seldom sees


@dataclass(frozen=True, eq=False)
class Partition:
    site: NDArray[np.intp] = field(repr=False)  # of each row, or NOWHERE
    shares: NDArray[np.float64]  # of all rows, that each site can expect: from public rows alone


def by_name(name: str, person: Hashes, y: NDArray[np.bool_], public: int, answerers: int) -> Partition:
    """Rows are sorted by person, and the first `public` are held by no answerer."""
    if name == "size":
        shares = 1 / np.arange(1, answerers + 1)
        shares /= shares.sum()
        return Partition(np.searchsorted(shares.cumsum()[:-1], _uniform(person, "site")), shares)
    site, shares = _evenly(person, answerers), np.full(answerers, 1 / answerers)
    if name == "even":
        return Partition(site, shares)
    # If labels chose the site, changing a person's would move them and sway two teachers.
    # So the id chooses it, and the labels only decide whether the person is there at all.
    kinds = max(2, min(answerers, y.shape[1]))
    seldom_seen = np.column_stack([y[:, kind::kinds].any(axis=1) for kind in range(kinds)])
    probability = np.where(seldom_seen[_first_rows(person)], SELDOM, 1.0)
    kept = _uniform(person, "kept") < probability[np.arange(len(site)), site % kinds]
    expected = probability[:public].mean(axis=0)[np.arange(answerers) % kinds]
    return Partition(np.where(kept, site, NOWHERE), shares * expected)


def by_groups(
    groups: Groups, order: NDArray[np.intp], person: Hashes, public: int, answerers: int | None
) -> Partition:
    """One site for each group, or for each run of neighbouring groups. Here a changed person can move."""
    count = len(groups.names)
    answerers = answerers or min(count, MAX_DEFAULT_ANSWERERS)
    if count < max(answerers, 2):
        raise InputError(
            f"`split_by`: {groups.column!r} has {count:,} group(s), too few for {max(answerers, 2):,} "
            "answerers. Leave `answerers` out, or choose another column."
        )
    group = groups.of_row[order][_first_rows(person)]
    site = np.where(group == NO_GROUP, _evenly(person, answerers), group * answerers // count)
    return Partition(site, np.bincount(site[:public], minlength=answerers) / public)


def _evenly(person: Hashes, answerers: int) -> NDArray[np.intp]:
    return (rehash(person, "site") % np.uint64(answerers)).astype(np.intp)


def _uniform(person: Hashes, purpose: str) -> NDArray[np.float64]:
    return rehash(person, purpose) / 2.0**64


def _first_rows(person: Hashes) -> NDArray[np.intp]:
    """One row speaks for a person, so that their rows stay together."""
    return np.searchsorted(person, person)
