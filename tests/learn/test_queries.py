import math

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import bernoulli

from capc.errors import InputError
from capc.learn.bayes.student import train_alone
from capc.learn.queries.choosing import STRATEGIES, Queries, choose_queries, default_ask, default_queries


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


@pytest.fixture(scope="module")
def student(world):
    return train_alone(world.records(100, seed=0))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rounds_never_ask_a_row_twice(world, student, strategy):
    pool, options = world.records(100, seed=1).x, {"strategy": strategy, "student": student}
    first = choose_queries(pool, 60, **options)
    both = Queries.join([first, choose_queries(pool, 40, exclude=first.rows, **options)])
    assert (both.kind, sorted(both.rows)) == ("cases", list(range(100)))
    assert np.array_equal(both.x, pool[both.rows])
    with pytest.raises(InputError, match="pool of 40"):
        choose_queries(pool, 41, exclude=first.rows, **options)


def test_entropy_and_margin_pick_the_least_certain(world, student):
    pool = world.records(300, seed=1).x
    scores = student.scores(pool)
    doubts = {"entropy": bernoulli.entropy(expit(scores)).sum(axis=1), "margin": -np.abs(scores).min(axis=1)}
    for strategy, doubt in doubts.items():
        rows = choose_queries(pool, 20, strategy=strategy, student=student).rows
        assert set(rows) == set(np.argsort(-doubt)[:20])


@pytest.mark.parametrize(("count", "bound"), [(0, 4), (5, 4), (300, 4), (300, 0.1)])
def test_probes_need_no_pool_and_stay_in_bounds(world, student, count, bound):
    probes = choose_queries(np.zeros((0, 12)), count, ask="probes", student=student, input_bound=bound)
    assert (probes.kind, probes.rows, probes.x.shape) == ("probes", None, (count, 12))
    assert (np.abs(probes.x) <= np.float32(bound)).all()
    assert not count or np.linalg.matrix_rank(probes.x) == min(count, 12)


def test_bad_ways_to_ask_are_explained(student):
    pool = np.ones((3, 12))
    for options, message in [
        ({"ask": "probes"}, "pass student"),
        ({"strategy": "margin"}, "pass student"),
        ({"ask": "nicely"}, "cases, probes"),
        ({"exclude": [3]}, "row numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            choose_queries(pool, 1, **options)
    with pytest.raises(InputError, match="one kind"):
        Queries.join([choose_queries(pool, 1), choose_queries(pool, 1, ask="probes", student=student)])


def test_the_default_way_to_ask_serves_the_model():
    assert default_ask(model="linear", mechanism="binary", pool=500) == "probes"
    assert default_ask(model="linear", mechanism="gnmax", pool=500) == "cases"
    assert [default_ask(model="mlp", mechanism="binary", pool=pool) for pool in (500, 0)] == [
        "cases",
        "probes",
    ]
    assert default_queries(pool=0, teachers=800, labels=11, epsilon=8, ask="probes") >= 500
