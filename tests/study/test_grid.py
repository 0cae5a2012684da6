"""What a study computes: plug-ins, the cache, tuning, budgets and failures. All in this process."""

import math
import os
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from study import clinic
from torch import nn

import capc
from capc.data.records import shard_of
from capc.engines import plaintext
from capc.privacy import data_dependent as pate
from capc.privacy.noise import Gaussian
from capc.simulation import loop
from capc.study.methods import teachers as panel

FRAME = clinic.table(800)
DATA = clinic.dataset(FRAME)
SPLIT = {"answerers": 2, "querier_records": 40, "pool": 100}
NETWORKS = {"model": "logistic", "teachers": 4, "queries": 10, "control": False}


def run(out=None, **settings):
    return capc.run_study({"data": DATA, **SPLIT, "teachers": 8, **settings}, out=out, workers=1)


def values(results, metric, stage="asking"):
    table = results.table
    return table[(table.metric == metric) & (table.stage == stage) & (table.label == "")].value.tolist()


def rows(x):
    return {row.tobytes() for row in np.asarray(x)}


def least_squares(model, x, y):
    with torch.no_grad():
        model[1].weight.copy_(torch.linalg.pinv(x).matmul(2 * y - 1).T)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Drawing is slow, and has tests of its own."""
    monkeypatch.setattr(capc.StudyResults, "save", lambda *_: None)


@pytest.fixture
def calls(monkeypatch):
    counted = Counter()

    def counting(real, *arguments, **options):
        counted[real.__name__] += 1
        return real(*arguments, **options)

    for module, real in ((loop, loop.train_teachers), (panel, panel.clear_counts)):
        monkeypatch.setattr(module, real.__name__, partial(counting, real))
    return counted


PLUGINS = """
import pandas as pd
import torch
from parts.scale import SCALE

def records(path, rows):
    return pd.read_csv(path).head(rows)

class Odd(torch.nn.Module):
    def __init__(self, input_shape, outputs, hidden=2):
        super().__init__()
        self.memory = torch.nn.GRU(1, hidden, batch_first=True)
        self.last = torch.nn.Linear(hidden, outputs)

    def forward(self, x):
        return self.last(self.memory(x.sort().values[..., None])[1][0])

def train(model, x, y, bias):
    model.last.weight.data.zero_()
    model.last.bias.data.fill_(bias * SCALE)

def first(pool, count):
    return range(count)

def level(y, scores):
    return scores.mean()
"""
STUDY = """
data = { use = "own.py:records", path = "clinic.csv", rows = 700 }
labels = "dx_*"
person = "who"
answerers = 2
teachers = 2
queries = 6
epsilon = 1000
model = { use = "own.py:Odd", hidden = 3 }
train = { use = "own.py:train", bias = 1 }
student = { use = "own.py:train", bias = 2 }
choose = "own.py:first"
metrics.level = "own.py:level"
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a/parts").mkdir(parents=True)
    for name, text in {"own.py": PLUGINS, "parts/scale.py": "SCALE = +3", "study.toml": STUDY}.items():
        (tmp_path / "a" / name).write_text(text)
    FRAME.to_csv(tmp_path / "a/clinic.csv", index=False)
    return tmp_path / "a"


def from_file(folder):
    return capc.run_study(folder / "study.toml", out=folder / "out", workers=1)


def test_plugins_from_a_file_and_edits_to_them(folder, calls):
    first = from_file(folder)
    assert values(first, "level", "after") == [6]

    # The same size and time, which is all that Python's own cache looks at.
    helper = folder / "parts/scale.py"
    written = helper.stat().st_mtime_ns
    helper.write_text("SCALE = -3")
    os.utime(helper, ns=(written, written))
    second = from_file(folder)
    assert values(second, "level", "after") == [-6]
    # Teachers that said yes to all now say no to all.
    assert values(first, "acc", "labels") != values(second, "acc", "labels")

    (folder / "own.py").write_text(PLUGINS.replace("scores.mean()", "scores.mean() + 1"))
    assert values(from_file(folder), "level", "after") == [-5]
    assert calls["clear_counts"] == 3

    moved = shutil.copytree(folder, folder.with_name("b"))
    assert from_file(moved).entries == from_file(folder).entries
    assert calls["clear_counts"] == 3
    (moved / "parts/scale.py").write_text("SCALE = 5")
    assert values(from_file(moved), "level", "after") == [11]


def test_a_module_that_cannot_run_under_sharing_is_refused_only_there(folder):
    (folder / "study.toml").write_text(STUDY + 'engine = "secure"')
    with pytest.raises(capc.InputError, match=r"(?i)gru|sort"):
        from_file(folder)


def test_teachers_and_votes_are_made_once_and_an_edited_table_anew(tmp_path, calls):
    FRAME.to_csv(file := tmp_path / "clinic.csv", index=False)
    study = {"data": file, "labels": "dx_*", "person": "who", "method": "labels", "ask": "cases"}
    grid = {"epsilon": [1, 8], "choose": ["random", "diversity"]}
    out = tmp_path / "out"
    first = run(out, **study, grid=grid)
    assert calls == {"train_teachers": 2, "clear_counts": 1}  # one call for each answerer

    FRAME.to_csv(file, index=False, sep=";")
    assert run(out, **study, grid=grid).entries == first.entries
    run(out, **study, mechanism="clipped", grid={"tau": [1.0, 1.2]})
    assert calls == {"train_teachers": 4, "clear_counts": 3}
    assert all(path.stat().st_mode & 0o077 == 0 for path in (out / "cache", *out.glob("cells/*.json")))

    for path in (*out.glob("cells/*.json"), *out.glob("cache/*.safetensors")):
        path.write_bytes(path.read_bytes()[:20])
    assert run(out, **study, grid=grid).table.equals(first.table)
    assert calls == {"train_teachers": 6, "clear_counts": 4}

    FRAME.assign(dx_a=FRAME.dx_a.mask(FRAME.index == 5, 1 - FRAME.dx_a)).to_csv(file, index=False)
    assert not set(run(out, **study, grid=grid).table.cell) & set(first.table.cell)
    assert calls == {"train_teachers": 8, "clear_counts": 5}


def test_each_plugin_sees_what_it_should():
    parts, taught, studied, offered, scored = capc.split(DATA, **SPLIT), [], [], [], []

    def train(model, x, y, pool):
        taught.append((rows(x), len(pool)))
        least_squares(model, x, y)

    def student(model, x, y, pool):
        studied.append((rows(x), rows(pool)))
        least_squares(model, x, y)

    def choose(pool, count, scores, seed):
        offered.append((rows(pool), scores.shape, rows(pool[:count])))
        return np.arange(count)

    def auc(y, scores):
        scored.append(y)
        return roc_auc_score(y, scores)

    plugins = {"train": train, "student": student, "choose": choose, "metrics": {"own": auc}}
    results = run(**NETWORKS, **plugins, rounds=2, grid={"epsilon": [1, 8]})

    shards = [site[shard_of(site.person, 2) == teacher] for site in parts.sites for teacher in range(2)]
    assert taught == [(rows(shard.x), 0) for shard in shards]
    assert sum(len(seen) for seen, _ in taught) == len(set().union(*(seen for seen, _ in taught)))
    own, pool, (first, second) = rows(parts.querier.x), rows(parts.pool), offered[:2]
    assert (first[:2], second[:2]) == ((pool, (100, 2)), (pool - first[2], (95, 2)))
    assert studied[:3] == [(own, pool), (own | first[2], pool), (own | first[2] | second[2], pool)]
    assert all(np.array_equal(y, parts.test.y) for y in scored)
    assert values(results, "own", "after") == pytest.approx(values(results, "auc", "after"))


def test_a_class_column_gives_plugins_class_numbers():
    seen = []

    def accuracy(y, scores):
        seen.append(np.exp(scores).sum(axis=1))
        return (scores.argmax(axis=1) == y).mean()

    results = run(**NETWORKS, data=clinic.classes(), train={"steps": 10}, metrics={"own": accuracy})
    assert values(results, "own", "after") == pytest.approx(values(results, "acc", "after"))
    assert np.concatenate(seen) == pytest.approx(1, abs=1e-5)


def test_tuning_scores_on_the_validation_people_alone():
    parts, met = capc.split(DATA, **SPLIT, validation=0.1, seed=3), []
    people = {"validation": parts.validation, "test": parts.test}

    def student(model, x, y, level):
        assert not rows(x) & (rows(parts.validation.x) | rows(parts.test.x))
        model[1].weight.data.zero_()
        model[1].bias.data.fill_(level)

    def contrary(y, scores):
        """The test people like the other candidate."""
        (who,) = [name for name, records in people.items() if np.array_equal(y, records.y)]
        met.append((who, scores[0, 0]))
        return scores[0, 0] * (1 if who == "validation" else -1)

    results = run(
        **NETWORKS,
        seed=3,
        train=least_squares,
        student={"use": student, "level": {"tune": [1, 3, 2]}},
        metrics={"contrary": contrary},
        tune_on="contrary",
    )
    assert met == [("validation", 1), ("validation", 3), ("validation", 2), ("test", 3), ("test", 3)]
    assert results.entries[0].tuned == {"student.level": 3}
    assert results.trials.chosen.tolist() == [False, False, True]


def renyi_epsilon(rho, delta):
    """Canonne, Kamath and Steinke's conversion, by brute force."""
    order = 1 + np.geomspace(1e-3, 1e3, 20_000)
    return (rho * order + np.log1p(-1 / order) - np.log(order * delta) / (order - 1)).min()


@pytest.mark.parametrize(
    ("vote", "queries", "squared_sensitivity"),
    [
        ({"mechanism": "binary"}, 13, 2 * 20),
        ({"mechanism": "clipped", "tau": 1.8}, 40, 4 * 1.8**2),
        ({"mechanism": "powerset", "tau": 1}, 264, 2),
    ],
)
def test_queriers_and_rounds_share_the_papers_budget(vote, queries, squared_sensitivity):
    data = clinic.dataset(clinic.table(800, [f"dx_{at}" for at in range(20)]))
    how = {"model": "logistic", "train": least_squares, "teachers": 2, "method": "labels"}
    results = run(data=data, **how, **vote, sigma=7, epsilon=20, queriers=3, rounds=2, querier_records=10)
    asked = values(results, "queries")[-3:]
    assert sum(asked) == queries and max(asked) - min(asked) <= 1
    spent = max(values(results, "epsilon"))
    assert spent <= 20 < renyi_epsilon((queries + 1) * squared_sensitivity / (2 * 49), 1e-5)
    assert spent == pytest.approx(renyi_epsilon(queries * squared_sensitivity / (2 * 49), 1e-5), rel=5e-3)


@pytest.mark.parametrize(("split", "moved"), [({}, 1), ({"split_by": "town", "answerers": None}, 2)])
def test_without_sigma_the_noise_fits_all_turns_into_epsilon(split, moved):
    results = run(method="labels", ask="cases", epsilon=2, queries=31, queriers=2, rounds=3, **split)
    (sigma,) = set(values(results, "sigma"))
    assert values(results, "queries")[-2:] == [16, 15]
    assert renyi_epsilon(31 * 2 * moved**2 / sigma**2, 1e-5) == pytest.approx(2, rel=1e-3)
    spent = values(results, "epsilon")
    assert spent == sorted(spent) and spent[0] < spent[-1] <= 2


@pytest.mark.parametrize("queriers", [1, 2])
def test_the_data_dependent_stop_is_that_of_a_loop(monkeypatch, queriers):
    offered, real = [], plaintext.PlaintextEngine.ask
    monkeypatch.setattr(plaintext, "_BLOCK", 7)
    monkeypatch.setattr(
        plaintext.PlaintextEngine,
        "ask",
        lambda *asked, **how: offered.append(how["counts"]) or real(*asked, **how),
    )
    results = run(
        method="labels",
        ask="cases",
        teachers=30,
        sigma=5,
        epsilon=7,
        stop="data-dependent",
        queriers=queriers,
    )
    total, expected = 0, []
    for turn, counts in enumerate(offered, start=1):
        expected.append(0)
        for yes in counts.T:
            cost = pate.gaussian_rdp(pate.binary_log_miss(yes, 30, 5), 5).sum(axis=0)
            if pate.epsilon_from_rdp((total + cost) * queriers / turn, 1e-5) > 7:
                break
            total, expected[-1] = total + cost, expected[-1] + 1
    assert values(results, "queries") == expected and all(7 < asked < 100 for asked in expected)
    assert values(results, "data_dependent_epsilon")[-1] == pytest.approx(pate.epsilon_from_rdp(total, 1e-5))
    assert values(results, "worst_case_price")[-1] > 7 and not values(results, "epsilon")
    assert set(results.table.privacy) == {"data-dependent: no guarantee"}


@pytest.mark.parametrize("stop", ["worst-case", "data-dependent"])
def test_a_budget_that_affords_no_query_leaves_the_model_as_it_was(stop):
    results = run(**NETWORKS, train=least_squares, sigma=2, epsilon=0.01, stop=stop)
    assert values(results, "queries") == values(results, "data_dependent_epsilon") == [0]
    assert values(results, "auc", "after") == values(results, "auc", "before")


def test_the_seed_fixes_the_plaintext_noise():
    def agreement(seeds):
        return values(
            run(method="labels", epsilon=1, queries=500, grid={"seed": seeds}), "agreement", "labels"
        )

    both = agreement([0, 1])
    assert both[0] != both[1] and agreement([1]) == both[1:]


def test_the_secure_engine_gets_no_seed(monkeypatch):
    """Two runs agree by chance if 2 × 100 noisy bits do, each with a chance below 0.6: under 1e-40."""
    answers = []

    class Watched(capc.LocalConsortium):
        # It gets all that the parties would, and spares the test their processes.
        def __init__(self, teachers, *, engine, **options):
            assert engine == "secure" and not any("seed" in name for name in options)
            super().__init__(teachers, engine="plaintext", **options)

        def ask(self, x, mechanism):
            answers.append((x, super().ask(x, mechanism)))
            return answers[-1][1]

    monkeypatch.setattr(loop, "LocalConsortium", Watched)
    monkeypatch.setattr(Gaussian, "simulate", None)
    for _ in range(2):
        results = run(method="labels", engine="secure", ask="cases", epsilon=1, queries=100)
    assert np.array_equal(answers[0][0], answers[1][0])
    assert not np.array_equal(answers[0][1].labels, answers[1][1].labels)
    assert values(results, "epsilon")[0] <= 1 and not values(results, "data_dependent_epsilon")


def test_a_failing_cell_stops_no_other(tmp_path, calls):
    FRAME.to_csv(file := tmp_path / "clinic.csv", index=False)
    study = {"data": file, "labels": "dx_*", "method": "labels", "ask": "cases"}
    study |= {"out": tmp_path / "out", "grid": {"queries": [500, 5]}}
    with pytest.raises(capc.InputError, match=r"1 are done:\n  at queries = 500, seed = 0: .*pool"):
        run(**study)
    (done,) = tmp_path.glob("out/cells/*.json")
    written = done.stat().st_mtime_ns
    assert values(run(**study, skip=[{"queries": 500}]), "queries") == [5]
    assert done.stat().st_mtime_ns == written


class Picky(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)
        self.shift = 0

    def forward(self, x):
        return super().forward(x) + self.shift


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": lambda model, x, y: 1 / 0}, "failed: ZeroDivisionError"),
        ({"train": lambda model, x, y: model[1].bias.data.fill_(math.nan)}, "training diverged"),
        ({"train": lambda model, x, y: nn.Linear(x.shape[1], 2)}, "leave the model's layers"),
        ({"model": Picky, "train": lambda model, x, y: setattr(model, "shift", 9)}, "parameters or buffers"),
        ({"model": Picky, "train": lambda model, x, y: setattr(model, "shift", "")}, "the model fails on"),
        ({"model": lambda input_shape: nn.Linear(*input_shape, 5)}, "must give 2 logit"),
        ({"model": nn.Linear(7, 2)}, "makes a new torch.nn.Module"),
        ({"model": "cnn"}, "needs images"),
        ({"choose": lambda pool, count: [0] * count}, "10 different row numbers"),
        ({"metrics": {"own": lambda y, scores: scores}}, "must return one number"),
    ],
)
def test_a_wrong_plugin_is_named(settings, message):
    with pytest.raises(capc.InputError, match=message):
        run(**NETWORKS | {"train": lambda model, x, y: None} | settings)


def test_objects_of_this_process_need_one_worker():
    with pytest.raises(capc.InputError, match="exists only in this process"):
        capc.run_study({"data": FRAME, "labels": "dx_*"}, workers=2)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(capc.InputError, match="not a study's"):
        run(tmp_path)
