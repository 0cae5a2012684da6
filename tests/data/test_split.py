from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, chisquare

from capc import InputError, load, split
from capc.data.parsing.hashing import hash_texts, rehash
from capc.data.records import Records, shard_of

FALSE_ALARM_RATE = 1e-6


def table(rows, seed=0):
    """About two rows to a person."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": rng.integers(0, rows // 2, rows),
            "age": rng.normal(50, 10, rows).round(4),
            "blood": rng.choice(["a", "b", "o", None], rows),
            "dx": rng.integers(0, 2, rows),
        }
    )


def loaded(frame, with_id=True):
    return load(frame, labels="dx", **{"person" if with_id else "ignore": "id"})


def content(records):
    return records.x.tobytes(), records.y.tobytes(), records.person.tobytes()


def public(parts):
    sizes = parts.site_size, parts.site_people
    return parts.schema, content(parts.test), content(parts.querier), parts.pool.tobytes(), sizes, parts.notes


def sites(parts, without=()):
    return [content(site[~np.isin(site.person, without)]) for site in parts.sites]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [{}, {"test": 90, "querier_records": 40, "pool": 0}])
@pytest.mark.parametrize("with_id", [True, False])
def test_an_answerers_person_changes_only_their_own_rows(seed, sizes, with_id):
    frame = table(600, seed)
    person = rehash(loaded(frame, with_id).person, f"seed {seed}")
    whole = split(loaded(frame, with_id), seed=seed, **sizes)
    private = np.unique(Records.concatenate(whole.sites).person)

    # The first stands right behind the pool, where a rule that looked ahead would show.
    for who in private[[0, 1, len(private) // 2, -1]]:
        theirs = person == who
        neighbours = [frame[~theirs], pd.concat([frame, frame[theirs]]), frame.assign(dx=frame.dx ^ theirs)]
        if with_id:
            neighbours.append(
                frame.assign(age=frame.age.mask(theirs, 1e9), blood=frame.blood.mask(theirs, "unique"))
            )
        for neighbour in neighbours:
            other = split(loaded(neighbour, with_id), seed=seed, **sizes)
            assert public(other) == public(whole)
            assert sites(other, without=[who]) == sites(whole, without=[who])
            assert sum(a != b for a, b in zip(sites(other), sites(whole), strict=True)) == 1


def test_nothing_public_changes_when_the_answerers_hold_nobody():
    frame = table(600)
    whole = split(loaded(frame))
    private = np.isin(rehash(loaded(frame).person, "seed 0"), Records.concatenate(whole.sites).person)
    emptied = split(loaded(frame[~private]))
    assert public(emptied) == public(whole)
    assert [len(site) for site in emptied.sites] == [0] * 4


def test_test_rows_do_not_shape_the_schema():
    frame = table(600)
    whole = split(loaded(frame))
    tested = np.isin(rehash(loaded(frame).person, "seed 0"), whole.test.person)
    assert split(loaded(frame.assign(age=frame.age + 100 * tested))).schema == whole.schema


def test_the_seed_matters_and_the_order_of_rows_does_not():
    frame = table(600)
    first, shuffled = split(loaded(frame)), split(loaded(frame.sample(frac=1, random_state=0)))
    assert (public(first), sites(first)) == (public(shuffled), sites(shuffled))
    assert split(loaded(frame), seed=-1).schema != first.schema


def test_people_stay_whole_and_rows_keep_their_labels():
    frame = table(2000).assign(blood=lambda rows: np.where(rows.dx, "a", "b"))
    parts = split(loaded(frame), answerers=3, querier_records=100, pool=0)
    groups = [parts.test, parts.querier, *parts.sites]
    everyone = Records.concatenate(groups)
    assert (len(everyone), parts.pool.shape) == (2000, (0, 3))
    assert sum(len(set(group.person)) for group in groups) == frame.id.nunique()
    assert 100 <= len(parts.querier) < 100 + frame.id.value_counts().max()
    np.testing.assert_array_equal(everyone.x[:, parts.schema.columns.index("blood=a")] > 0, everyone.y[:, 0])


@pytest.mark.parametrize(("rows", "error"), [(200, 0.5), (5_000, 0.15), (100_000, 0.08)])
def test_default_and_declared_sizes_are_about_right(rows, error):
    parts = split(loaded(table(rows)))
    assert len(parts.test) == pytest.approx(min(0.2 * rows, 8000), rel=error)
    assert len(parts.querier) == pytest.approx(min(0.15 * rows, 300), rel=error)
    assert len(parts.pool) == pytest.approx(min(0.15 * rows, 6000), rel=error)
    assert parts.site_size == pytest.approx(np.mean([len(site) for site in parts.sites]), rel=error)
    assert parts.site_people == pytest.approx(np.mean([len(set(s.person)) for s in parts.sites]), rel=error)


def test_shards_are_even_and_independent_of_sites():
    parts = split(loaded(table(20_000)), answerers=4)
    counts = [np.bincount(shard_of(np.unique(site.person), 8), minlength=8) for site in parts.sites]
    assert chisquare(np.concatenate(counts)).pvalue > FALSE_ALARM_RATE


def test_a_person_keeps_their_shard_across_versions():
    assert shard_of(hash_texts(["1", "2", "ann"]), 1000).tolist() == [656, 142, 454]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"querier_records": 500}, "the querier needs 500 rows"),
        ({"pool": 10**30}, "the pool needs"),
        ({"answerers": 1000}, "left for 1,000 answerers"),
        ({"answerers": 0, "pool": -1}, "(?s)`answerers` must.*`pool` must"),
        ({"querier_records": 0.5}, "whole number"),
    ],
)
def test_sizes_that_do_not_fit(options, message):
    with pytest.raises(InputError, match=message):
        split(loaded(table(400)), **options)


def test_labels_are_needed():
    with pytest.raises(InputError, match="`labels`"):
        split(load(table(400)))


def test_records_show_no_values():
    assert repr(split(loaded(table(400))).sites[0]) == "Records(inputs=4, labels=1)"


def ids(frame, records, seed):
    """The table's own ids of these records' people."""
    return set(frame.id[np.isin(rehash(loaded(frame).person, f"seed {seed}"), records.person)])


def dealt(parts):
    own = [records for holding in parts.queriers for records in (holding.records, holding.pool_truth)]
    return [parts.test, *own, *parts.sites]


def test_validation_people_are_the_same_at_every_seed_and_nowhere_else():
    frame, aside = table(2000), set()
    for seed in range(4):
        parts = split(loaded(frame), validation=0.2, queriers=2, seed=seed)
        groups = [ids(frame, records, seed) for records in (parts.validation, *dealt(parts))]
        assert sum(map(len, groups)) == len(set().union(*groups)) == frame.id.nunique()
        aside.add(frozenset(groups[0]))
    (people,) = aside
    assert binomtest(len(people), frame.id.nunique(), 0.2).pvalue > FALSE_ALARM_RATE
    assert split(loaded(frame)).validation is None


def test_validation_rows_do_not_shape_the_schema():
    frame = table(600)
    whole = split(loaded(frame), validation=0.3)
    moved = frame.assign(age=frame.age + 100 * frame.id.isin(ids(frame, whole.validation, 0)))
    assert public(split(loaded(moved), validation=0.3)) == public(whole)


def test_the_pools_truth_is_that_of_its_cases():
    frame = table(600)
    for holding in split(loaded(frame), queriers=2).queriers:
        np.testing.assert_array_equal(holding.pool_truth.x, holding.pool)
        np.testing.assert_array_equal(holding.pool_truth.y[:, 0], frame.dx[holding.pool_positions])


def test_a_public_part_serves_the_queriers_and_none_of_its_people_teach():
    frame = table(2000)
    part = np.where(frame.index < 400, "test", "train")
    shown = set(frame.id[part == "test"])
    data = replace(loaded(frame), part=part)
    parts = split(data, public="test", querier_records=50, pool=100, validation=0.1)
    front, behind = dealt(parts)[:3], [*parts.sites, parts.validation]
    assert sum(map(len, front)) == 400
    assert {*parts.test_rows, *parts.queriers[0].pool_positions} <= set(range(400))
    assert ids(frame, Records.concatenate(behind), 0) == set(frame.id) - shown
    assert sum(map(len, behind)) == (~frame.id.isin(shown)).sum()

    with pytest.raises(InputError, match="has the parts test, train"):
        split(data, public="val")
    with pytest.raises(InputError, match="does not come in parts"):
        split(loaded(frame), public="test")
    with pytest.raises(InputError, match=r"The test part of .* is too small"):
        split(data, public="test", pool=400)
