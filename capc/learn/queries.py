"""Which cases to ask the teachers about, and how many."""

import math
from dataclasses import dataclass, field

import numpy as np

from capc.errors import InputError
from capc.learn.axes import Axes
from capc.learn.settings import as_cases, check_count, check_positive
from capc.privacy.accounting import rho_for

BATCHES = 12
FEWEST_DEFAULT_QUERIES, MOST_DEFAULT_QUERIES = 500, 2000
NOISE_PER_TEACHER = 1 / 12
"""The default plan's noise on a yes count, as a share of the teachers: about a typical count's margin."""


@dataclass(frozen=True, eq=False)
class Queries:
    """What the querier asks, and the row of the pool that each query came from."""

    x: np.ndarray = field(repr=False)
    rows: np.ndarray = field(repr=False)

    def __len__(self) -> int:
        return len(self.x)


def default_queries(*, pool: int, teachers: int, labels: int, epsilon: float, delta: float = 1e-5) -> int:
    """How many queries to spread a budget over, from declared sizes alone.

    A label that is nearly always right wastes budget, since a clear margin and a narrow one release the
    same bit. So ask until the noise is about as large as the margins; more than that only costs time.
    """
    check_count("pool", pool, least=0)
    check_count("teachers", teachers, least=1)
    check_count("labels", labels, least=1)
    if epsilon == math.inf:
        return min(pool, MOST_DEFAULT_QUERIES)
    check_positive("epsilon", epsilon)
    if not 0 < delta < 1:
        raise InputError(f"delta must lie between 0 and 1, got {delta!r}")
    cells = 2 * rho_for(epsilon, delta) * (NOISE_PER_TEACHER * teachers) ** 2
    return min(pool, int(np.clip(cells / labels, FEWEST_DEFAULT_QUERIES, MOST_DEFAULT_QUERIES)))


def choose_queries(pool: np.ndarray, count: int, *, seed: int = 0) -> Queries:
    """Pick `count` different rows of the unlabelled pool, whose directions spread as evenly as they can.

    Random cases crowd along a few axes and leave the others unmeasured. This is a greedy D-optimal
    design: after a random start, each batch takes the cases that the earlier ones say least about.
    """
    pool = as_cases("the pool", pool)
    check_count("the number of queries", count, least=0)
    check_count("seed", seed, least=0)
    if count > len(pool):
        raise InputError(
            f"cannot ask {count} queries from a pool of {len(pool)} cases; ask fewer, or enlarge the pool"
        )
    order = np.random.default_rng(seed).permutation(len(pool))
    if not count:
        return Queries(pool[:0], order[:0])
    directions = Axes.of(pool).directions(pool)
    rows, rest = np.split(order, [count // BATCHES])
    for size in np.diff(np.linspace(len(rows), count, BATCHES).round().astype(int)):
        information = directions[rows].T @ directions[rows] + 0.1 * np.eye(directions.shape[1])
        leverage = (directions[rest] @ np.linalg.inv(information) * directions[rest]).sum(axis=1)
        rest = rest[np.argsort(-leverage, kind="stable")]
        rows, rest = np.concatenate([rows, rest[:size]]), rest[size:]
    return Queries(pool[rows], rows)
