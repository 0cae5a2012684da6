import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from capc.data.records import Records, shard_of
from capc.errors import InputError
from capc.learn.teachers.training import default_teachers, train_teachers
from capc.learn.teachers.trees import tree_teachers

both_models = pytest.mark.parametrize("model", ["linear", "mlp"])
TEACHERS = 140  # more than one block of networks


def train(records, model, **options):
    return train_teachers(records, **{"teachers": TEACHERS, "shard_size": 6, "model": model} | options)


def bits(ensemble):
    arrays = [*ensemble.weights.values(), *ensemble.biases.values()]
    return np.hstack([array.reshape(len(ensemble), -1) for array in arrays]).view(np.uint32)


def changed(one, other):
    assert one.architecture == other.architecture
    return set(np.flatnonzero((bits(one) != bits(other)).any(axis=1)).tolist())


def with_cells(records, rows, *, x=None, y=None):
    new = Records(records.x.copy(), records.y.copy(), records.person)
    if x is not None:
        new.x[rows] = x
    if y is not None:
        new.y[rows] = y
    return new


@pytest.fixture(scope="module")
def site(world):
    """Three rows a person, in no order. Person 7 is the only positive case of the last label."""
    records = world.records(900, seed=0, rows_per_person=3)[np.random.default_rng(0).permutation(900)]
    records.y[:, -1] = False
    records.y[np.flatnonzero(records.person == 7)[0], -1] = True
    return records


@both_models
@pytest.mark.parametrize(("person", "mechanism"), [(7, "binary"), (8, "binary"), (123, "powerset")])
def test_one_person_moves_only_their_own_teacher(site, world, model, person, mechanism):
    train_on = partial(train, model=model, mechanism=mechanism)
    theirs = site.person == person
    many = world.records(700, seed=1)
    neighbours = {
        "removed": site[~theirs],
        "other features": with_cells(site, theirs, x=4.0),
        "other labels": with_cells(site, theirs, y=~site.y[theirs]),
        "not a number": with_cells(site, theirs, x=np.nan),
        "huge": with_cells(site, theirs, x=3e38),
        "now the largest shard": Records.concatenate(
            [Records(many.x, many.y, np.full(700, person, np.uint64)), site]
        ),
    }
    original = train_on(site)
    moved = {name: changed(original, train_on(records)) for name, records in neighbours.items()}
    own_teacher = set(shard_of([person], TEACHERS).tolist())
    assert moved == dict.fromkeys(neighbours, own_teacher)


@both_models
def test_a_teacher_is_the_same_with_no_other_shard_present(site, model):
    shard = shard_of(site.person, TEACHERS)
    together = bits(train(site, model))
    for index in (shard.min(), shard[0], shard.max()):
        assert np.array_equal(bits(train(site[shard == index], model))[index], together[index])


@both_models
def test_the_seed_and_the_site_fix_the_random_streams(site, model):
    assert not changed(train(site, model), train(site, model))
    idle = partial(train, site[:0], model, mechanism="gnmax")
    for other in ({"seed": 1}, {"site": 1}):
        assert len(changed(idle(), idle(**other))) == TEACHERS


@both_models
def test_idle_binary_teachers_split_evenly_on_every_query(site, model):
    yes = (train(site[:0], model).logits(site.x) > 0).sum(axis=0)
    assert (yes == TEACHERS / 2).all()


def test_one_person_moves_only_their_own_forest(site):
    def logits(records):
        return np.stack(
            [teacher(site.x[:50]) for teacher in tree_teachers(records, teachers=12, shard_size=75)]
        )

    original, theirs = logits(site), site.person == 7
    for records in (site[~theirs], with_cells(site, theirs, x=np.nan)):
        moved = (logits(records) != original).any(axis=(1, 2))
        assert np.flatnonzero(moved).tolist() == shard_of([7], 12).tolist()


@pytest.mark.parametrize("labels", [1, 3])
def test_forests_vote_with_the_true_risk(world, labels):
    records, x = world.records(3000, seed=0), world.records(1000, seed=1).x
    forests = tree_teachers(
        Records(records.x, records.y[:, :labels], records.person), teachers=40, shard_size=75
    )
    yes = np.mean([forest(x) > 0 for forest in forests], axis=0)
    for share, risk in zip(yes.T, (x @ world.weights).T, strict=False):
        assert np.corrcoef(share, risk)[0, 1] > 0.4


def test_a_linear_teacher_points_from_its_negatives_to_its_positives(world):
    records = world.records(600, seed=0)
    teachers = train(records, "linear", teachers=3)
    for index in range(3):
        own = records[shard_of(records.person, 3) == index]
        for weight, y in zip(teachers.weights[0][index], own.y.T, strict=True):
            expected = own.x[y].mean(axis=0) - own.x[~y].mean(axis=0)
            assert weight / np.linalg.norm(weight) == pytest.approx(
                expected / np.linalg.norm(expected), abs=1e-5
            )


@both_models
@pytest.mark.parametrize("mechanism", ["binary", "powerset"])
@pytest.mark.parametrize("flaw", ["empty", "no positives", "no negatives", "not a number"])
def test_teachers_that_cannot_learn_toss_a_coin(world, model, mechanism, flaw):
    records = world.records(4000, seed=0)
    everything = slice(None)
    records = {
        "empty": records[:0],
        "no positives": with_cells(records, (everything, 0), y=False),
        "no negatives": with_cells(records, (everything, 0), y=True),
        "not a number": with_cells(records, everything, x=np.nan),
    }[flaw]
    teachers = train(records, model, teachers=600, mechanism=mechanism)
    yes = (teachers.logits(world.records(20, seed=1).x)[..., 0] > 0).mean(axis=0)
    # Hoeffding: 20 * 2 * exp(-2 * 600 * 0.125²) < 1e-6 false alarms.
    assert np.abs(yes - 0.5).max() < 0.125


@both_models
def test_the_majority_finds_even_a_rare_label(world, model):
    x = world.records(1000, seed=1).x
    majority = (world.teachers(300, rows_each=40, model=model).logits(x) > 0).mean(axis=0) > 0.5
    assert (np.abs(majority.mean(axis=0) - 0.5) < 0.15).all()
    assert ((majority == (x @ world.weights > 0)).mean(axis=0) > 0.7).all()


@both_models
@pytest.mark.parametrize(("features", "input_bound"), [(1, 4), (60, 4), (600, 4), (60, 300)])
def test_teachers_fit_the_fixed_point_range(make_world, model, features, input_bound):
    records = make_world(features).records(400, seed=0)
    teachers = train(records, model, teachers=30, input_bound=input_bound)
    bound = np.full((30, features, 1), input_bound)
    for at, weight in teachers.weights.items():
        bound = np.abs(weight) @ bound + np.abs(teachers.biases[at])[..., None]
        assert bound.max() < 1000
    if input_bound == 4:
        assert np.median(np.abs(teachers.logits(records.x))) > 0.3


@both_models
def test_progress_runs_from_none_to_all(site, model):
    calls = []
    train(site, model, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert (calls[0], calls[-1]) == (("train", 0, TEACHERS), ("train", TEACHERS, TEACHERS))


def test_default_teachers_follow_the_declared_size():
    assert [default_teachers(rows, "linear") for rows in (0, 32_000, 10**9)] == [1, 2000, 4000]
    assert default_teachers(32_000, "mlp") < 2000


@pytest.mark.parametrize(
    "bad",
    [
        {"teachers": 0},
        {"teachers": 2.5},
        {"shard_size": 0},
        {"shard_size": np.nan},
        {"seed": -1},
        {"hidden": 0},
    ],
)
def test_bad_arguments_are_named(site, bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        train(site, "linear", **bad)


def test_an_unknown_model_lists_the_known_ones(site):
    with pytest.raises(InputError, match="linear, mlp"):
        train(site, "forest")


def test_learning_does_not_import_torch():
    modules = ", ".join(f"capc.learn.{name}" for name in ("teachers.training", "steps", "saved", "registry"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )
