import numpy as np
import pandas as pd
import pytest

import capc
from capc.data.parsing.hashing import rehash
from capc.data.splitting.groups import NO_GROUP, group_by

WAYS = [{"partition": "size"}, {"partition": "labels"}, {"split_by": "town"}, {"split_by": "age"}]


@pytest.fixture(scope="module")
def frame():
    random, rows = np.random.default_rng(0), 6000
    return pd.DataFrame(
        {
            "who": np.arange(rows) // 2,
            "age": random.normal(50, 10, rows),
            "pulse": random.normal(size=rows),
            "town": random.choice(["Bath", "Hull", "York"], rows // 2, p=[0.6, 0.3, 0.1]).repeat(2),
            **{f"dx_{name}": (random.random(rows // 2) < 0.3).repeat(2) for name in "ab"},
        }
    )


def load(frame):
    return capc.load(frame, labels="dx_*", person="who", ignore="town")


@pytest.mark.parametrize("way", WAYS)
def test_people_stay_whole_and_declared_sizes_are_near(frame, way):
    parts = capc.split(load(frame), **way)
    people = [set(site.person.tolist()) for site in parts.sites]
    assert sum(map(len, people)) == len(set().union(*people))
    assert [len(site) for site in parts.sites] == pytest.approx(parts.site_sizes, rel=0.3)
    shuffled = capc.split(load(frame.sample(frac=1, random_state=1)), **way)
    assert all(np.array_equal(a.x, b.x) for a, b in zip(parts.sites, shuffled.sites, strict=True))


def test_the_skews_are_real(frame):
    sizes = [len(site) for site in capc.split(load(frame), partition="size").sites]
    assert sizes[0] > 3 * sizes[-1]
    first, second = (site.y.mean(axis=0) for site in capc.split(load(frame), partition="labels").sites[:2])
    assert first[0] < 0.1 < 0.2 < second[0] and second[1] < 0.1 < 0.2 < first[1]
    bath, hull, york = map(len, capc.split(load(frame), split_by="town").sites)
    assert bath > hull > york


@pytest.mark.parametrize("way", WAYS)
def test_a_changed_person_shows_at_no_more_sites_than_are_priced(frame, way):
    data = load(frame)
    base, most = capc.split(data, **way), 0
    for site in base.sites:
        theirs, changed = rehash(data.person, "seed 0") == site.person[0], frame.copy()
        changed.loc[theirs, ["dx_a", "dx_b"]] = ~frame.loc[theirs, ["dx_a", "dx_b"]]
        changed.loc[theirs, ["age", "town"]] = 1e6, "York"
        other = capc.split(load(changed), **way)
        assert (other.schema, other.site_sizes) == (base.schema, base.site_sizes)
        touched = 0
        for old, new in zip(base.sites, other.sites, strict=True):
            touched += not np.array_equal(old.x, new.x)
            assert np.array_equal(old.x[old.person != site.person[0]], new.x[new.person != site.person[0]])
        most = max(most, touched)
    assert most == base.sites_per_person


def test_queriers_share_nobody(frame):
    data = load(frame)
    parts = capc.split(data, queriers=3, querier_records=100, pool=50)
    held = [own.records.person for own in parts.queriers]
    held += [rehash(data.person[own.pool_positions], "seed 0") for own in parts.queriers]
    assert list(map(len, held)) == [100] * 3 + [50] * 3
    held += [part.person for part in (parts.test, *parts.sites)]
    assert sum(len(set(people.tolist())) for people in held) == len(frame) // 2


def test_groups_come_from_the_public_rows(frame):
    odd = frame.copy()
    odd.loc[5000, ["town", "age"]] = "Atlantis", np.nan
    for name, count in (("TOWN", 3), ("age", 4)):
        groups = group_by(load(odd), name, np.arange(1000), option="`report_by`")
        assert len(groups.names) == count and groups.of_row[5000] == NO_GROUP


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"split_by": "twon"}, "Did you mean 'town'"),
        ({"split_by": "town", "answerers": 5}, "too few"),
        ({"split_by": "town", "partition": "size"}, "Give one"),
        ({"partition": "odd"}, "`partition`"),
        ({"queriers": 0}, "`queriers`"),
    ],
)
def test_bad_partitions(frame, options, words):
    with pytest.raises(capc.InputError, match=words):
        capc.split(load(frame), **options)
