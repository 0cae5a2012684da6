import math

import numpy as np
import pytest

from capc.errors import InputError
from capc.learn.queries import choose_queries, default_queries


@pytest.mark.parametrize("count", [0, 1, 5, 13, 199, 200])
def test_queries_are_different_rows_of_the_pool(world, count):
    pool = world.records(200, seed=0).x
    queries = choose_queries(pool, count)
    assert len(queries) == len(set(queries.rows.tolist())) == count
    assert queries.x.dtype == np.float32
    assert np.array_equal(queries.x, pool[queries.rows])


def test_the_seed_fixes_the_choice(world):
    pool = world.records(500, seed=0).x
    first, again, other = (choose_queries(pool, 50, seed=seed).rows.tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_queries_seek_out_a_direction_that_few_cases_show():
    pool = np.random.default_rng(0).normal(size=(2000, 5))
    pool[:, 0] = 0
    pool[:40, 0] = 4
    # A random 200 would hold about 4 of the 40.
    assert (choose_queries(pool - pool.mean(axis=0), 200).rows < 40).sum() > 15


@pytest.mark.parametrize("rows", [0, 1, 30])
def test_a_pool_with_no_variety_is_no_error(rows):
    assert choose_queries(np.ones((rows, 3)), rows).x.shape == (rows, 3)


@pytest.mark.parametrize(
    ("pool", "count", "message"),
    [
        (np.zeros((3, 2)), 4, "pool of 3"),
        (np.zeros((3, 2)), -1, "at least 0"),
        (np.zeros(3), 1, "shape"),
        (np.full((3, 2), np.nan), 1, "NaN"),
    ],
)
def test_bad_arguments_are_explained(pool, count, message):
    with pytest.raises(InputError, match=message):
        choose_queries(pool, count)


def test_default_queries_grow_with_the_budget_and_stop_at_the_pool():
    counts = [default_queries(pool=6000, teachers=800, labels=11, epsilon=e) for e in (0.1, 8, 20, math.inf)]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (500, 2000)
    assert [default_queries(pool=pool, teachers=800, labels=11, epsilon=8) for pool in (0, 70)] == [0, 70]


@pytest.mark.parametrize("epsilon", [0, -1, math.nan])
def test_default_queries_need_a_budget(epsilon):
    with pytest.raises(InputError, match="epsilon"):
        default_queries(pool=100, teachers=10, labels=2, epsilon=epsilon)
