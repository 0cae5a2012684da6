from dataclasses import replace

import numpy as np
import pytest

from capc.data.records import Records, shard_of
from capc.learn.teachers.training import train_teachers
from capc.learn.teachers.trees import tree_teachers

TEACHERS = 6


@pytest.fixture
def records(rng):
    x = rng.normal(size=(300, 4)).astype(np.float32)
    return Records(x, x[:, :2] > 0, np.arange(300, dtype=np.uint64))


@pytest.fixture(params=["linear", "mlp", "trees"])
def logits(request, records):
    def trained(own):
        if request.param == "trees":
            return np.stack([t(records.x) for t in tree_teachers(own, teachers=TEACHERS, shard_size=50)])
        return train_teachers(own, teachers=TEACHERS, shard_size=50, model=request.param).logits(records.x)

    return trained


def test_what_stands_in_an_unknown_cell_makes_no_difference(records, logits, rng):
    known = rng.random(records.y.shape) < 0.6
    as_no, as_yes = (
        logits(replace(records, y=y, known=known)) for y in (records.y & known, records.y | ~known)
    )
    assert np.array_equal(as_no, as_yes)
    assert ((as_no > 0) == records.y).mean() > 0.75


def test_one_persons_gap_changes_one_teacher(records, logits):
    known = np.ones(records.y.shape, bool)
    known[7, 0] = False
    changed = (logits(records) != logits(replace(records, known=known))).any(axis=(1, 2))
    assert np.flatnonzero(changed).tolist() == [shard_of(records.person, TEACHERS)[7]]


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_votes_on_a_lacked_label_cancel_out(records, model):
    lacking = replace(records, known=np.tile([True, False], (len(records), 1)))
    votes = train_teachers(lacking, teachers=TEACHERS, shard_size=50, model=model).logits(records.x) > 0
    assert (votes[:, :, 1].sum(axis=0) == TEACHERS / 2).all()
