"""`capc shard` and `capc import`, as a hospital uses them."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_model

import capc as library
from capc.data.records import shard_of
from capc.schema import CategoryFeature, NumericFeature

CODE = "from torch import nn\nprint('hello')\nmake = lambda: nn.Sequential(nn.Linear(3, 2), nn.Sigmoid())\n"
IMPORT = ("import", "net.py:make", "--out", "m", "--shard", "2/5")
SHAPE = ("--input-shape", "3", "--input-bound", "4")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(CODE)
    Path("site.csv").write_text("who,age,ward,dx\n007,-3.5,=1+1,1\n8,40,-,0\n7,50,a;b,0\n9,61,@x,1\n")
    features = [
        NumericFeature(name="age", centre=50, scale=20),
        CategoryFeature(name="ward", categories=["@x", "a;b"], shares=[0.5, 0.5]),
    ]
    Path("schema.json").write_text(library.Schema(features=features, labels=["a", "b"]).to_json())


def test_code_and_weights_become_a_model_file(capc):
    net = torch.nn.Sequential(torch.nn.Linear(3, 2))
    save_model(net, "w.safetensors")
    status, out, _ = capc(
        *IMPORT, "--weights", "w.safetensors", "--schema", "schema.json", "--calibrate", "site.csv", "--json"
    )
    expected = {
        "range": "proven",
        "layers": {"linear": 1},
        "dropped": "sigmoid",
        "samples": 4,
        "shard": "2/5",
    }
    assert (
        status == 0 and json.loads(out).items() >= expected.items() and json.loads(out)["logit_error"] < 1e-3
    )
    model = library.Ensemble.load("m")
    assert np.array_equal(model.weights[0][0], net[0].weight.detach()) and str(model.shards[0]) == "2/5"
    assert Path("m").stat().st_mode & 0o777 == 0o600
    assert "--overwrite" in capc(*IMPORT, *SHAPE)[2]
    assert "range      proven" in capc(*IMPORT, *SHAPE, "--overwrite")[1]


def test_a_terminal_is_asked_for_the_shard(capc, monkeypatch):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("typer.prompt", lambda *_, **__: "all")
    assert "only teacher" in capc(*IMPORT[:4], *SHAPE)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*IMPORT[:4], *SHAPE), "--shard all"),
        ((*IMPORT[:5], "6/5", *SHAPE), "written as 3/50"),
        (IMPORT, "--input-bound"),
        ((*IMPORT, *SHAPE[2:]), "--input-shape"),
        ((*IMPORT, *SHAPE, "--input-shape", "3,a"), "--input-shape"),
        ((*IMPORT, *SHAPE, "--input-bound", "nan"), "positive number"),
        ((*IMPORT, *SHAPE, "--labels", "a,b,c"), "gives 2 logits"),
        ((*IMPORT, *SHAPE, "--weights", "old.pt"), "pickle"),
        ((*IMPORT, *SHAPE, "--weights", "other.safetensors"), "it lacks 0.bias"),
        ((*IMPORT, *SHAPE, "--calibrate", "objects.npy"), "pickled"),
        ((*IMPORT, *SHAPE, "--calibrate", "wide.npz"), "needs (rows, 3)"),
        ((*IMPORT, *SHAPE, "--calibrate", "site.csv"), "needs --schema"),
        ((*IMPORT, "--schema", "site.csv"), "schema site.csv is not valid TOML"),
        (("import", "old.pt", *IMPORT[2:], *SHAPE), "safetensors.torch.save_model"),
        (("import", "net.py", *IMPORT[2:], *SHAPE), "net.py:model"),
        (("import", "net.py:other", *IMPORT[2:], *SHAPE), "defines no"),
        (("import", "absent.onnx", *IMPORT[2:], *SHAPE), "cannot read"),
        (("shard", "site.csv", "--teachers", "2", "--out", "m"), "--person"),
        (("shard", "site.csv", "--teachers", "0", "--out", "m", "--person", "who"), "--teachers"),
        (("shard", "site.csv", "--teachers", "2", "--out", ".", "--person", "who"), "not an empty folder"),
    ],
)
def test_bad_input_names_its_fix(capc, arguments, cause):
    torch.save({}, "old.pt")
    save_model(torch.nn.Linear(3, 2), "other.safetensors")
    np.save("objects.npy", np.array([{}]))
    np.savez("wide.npz", np.zeros((2, 4)))
    status, out, _ = capc(*arguments, "--json")
    assert status == 2 and cause in json.loads(out)["error"] and not Path("m").exists()


@pytest.mark.parametrize("person", ["who", None])
def test_shards_are_those_of_our_own_training(capc, person):
    chosen = ("--person", person) if person else ("--labels", "dx")
    status, out, _ = capc("shard", "site.csv", "--teachers", "12", "--out", "shards", *chosen)
    assert status == 0 and "one shard alone" in out
    site = library.load("site.csv", labels="dx", person=person)
    manifest = json.loads(Path("shards/manifest.json").read_text())
    assert manifest["version"] == 1 and manifest["shards"][2] == {
        "shard": "3/12",
        "file": "shard-03-of-12.csv",
    }
    tables = [pd.read_csv(Path("shards", each["file"]), dtype=str) for each in manifest["shards"]]
    for index, table in enumerate(tables):
        assert list(table) == ["who", "age", "ward", "dx"]
        assert (
            table.age.astype(float).tolist() == site.features.age[shard_of(site.person, 12) == index].tolist()
        )
    everyone = pd.concat(tables)
    assert set(everyone.ward) == {'="=1+1"', "-", "a;b", '="@x"'} and "007" in set(everyone.who)
    assert set(library.load(everyone).features.ward.dropna()) == set(site.features.ward.dropna())
    assert {path.stat().st_mode & 0o777 for path in Path("shards").iterdir()} == {0o600}
