import json

import numpy as np
import pandas as pd
import pytest
import typer

from capc.cli.inspect import inspect
from capc.cli.party.train import train
from capc.cli.schema import schema
from capc.cli.shard import shard
from capc.errors import InputError
from capc.models.ensemble import Ensemble
from capc.models.shards import Shard
from capc.net.consortium import Consortium, Member, Policy, Task
from capc.net.identity import Identity
from capc.schema import Schema

CONFIG = 'name = "anne"\nroles = ["answerer"]\n[data]\n'


@pytest.fixture
def data(tmp_path, monkeypatch, rng, capsys):
    monkeypatch.chdir(tmp_path)
    weight = rng.normal(80, 15, 200).round(1)
    frame = pd.DataFrame(
        {"mrn": np.arange(200) // 2, "weight_kg": weight, "a": weight > 80, "b": weight < 70}
    )
    frame.to_csv(path := tmp_path / "site.csv", index=False)
    frame.assign(weight_kg=weight * 2.2046).to_csv("pounds.csv", index=False)
    schema(path, labels="a,b", person="mrn")
    assert "must be public" in capsys.readouterr().out
    agreed = Schema.load("schema.toml")
    guardian = Member(name="g", roles=("guardian",), certificate=Identity.create().certificate)
    consortium = Consortium(
        policy=Policy(epsilon=8, delta=1e-5), members=(guardian,), task=Task.of(agreed), agreed_schema=agreed
    )
    (tmp_path / "consortium.json").write_text(consortium.to_json())
    (tmp_path / "party.toml").write_text(CONFIG + 'person = "mrn"\n')
    return path


def test_training_again_keeps_the_shape_and_touches_nothing_else(data, capsys):
    before = set(data.parent.iterdir())
    train(data, rough_rows=160, model="mlp")
    capsys.readouterr()
    train(data, json=True)
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("teachers", "model", "replaced", "people")] == [5, "mlp", True, 100]
    assert {each.name for each in set(data.parent.iterdir()) - before} == {"teachers", "state"}
    listing, file = sorted((data.parent / "teachers").iterdir())
    assert {
        each.stat().st_mode & 0o777 for each in (file, listing, data.parent / "state/cohorts.sqlite")
    } == {0o600}
    assert Ensemble.load(file).shards == tuple(Shard(i, 5) for i in range(1, 6))


def test_trees_stay_trees_when_trained_again(data, capsys):
    train(data, rough_rows=200, model="trees")
    capsys.readouterr()
    train(data, json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["teachers"], report["model"]) == (3, "trees")
    heavy, light = Ensemble.load(report["out"]).logits(np.array([[2.0], [-2.0]])).swapaxes(0, 1)
    assert (heavy[:, 0] > 0).all() and (light[:, 0] < 0).all()


def test_what_must_be_declared(data):
    with pytest.raises(InputError, match="`rough_rows`"):
        train(data)
    with pytest.raises(InputError, match="from 1 to"):
        train(data, teachers=0)
    data.with_name("party.toml").write_text(CONFIG + 'id = "mrn"\n')
    with pytest.raises(InputError, match="`one_row_per_person`"):
        train(data, teachers=4)
    with pytest.raises(InputError, match="not one row for each person"):
        train(data, teachers=4, one_row_per_person=True)
    train(data, teachers=4, person="mrn")


def test_other_teachers_would_overlap(data):
    train(data, teachers=4)
    [file] = data.with_name("teachers").glob("*.safetensors")
    file.rename(file.with_name("imported.safetensors"))
    with pytest.raises(InputError, match="two teachers"):
        train(data, teachers=4)


def test_inspect_names_the_line_that_lets_train_go_on(data, capsys):
    pounds, config = data.with_name("pounds.csv"), data.with_name("party.toml")
    with pytest.raises(InputError, match="look like lb"):
        train(pounds, teachers=4)
    capsys.readouterr()
    with pytest.raises(typer.Exit):
        inspect(pounds, config=config, json=True)
    [finding] = json.loads(capsys.readouterr().out)["findings"]
    assert '`unit = "lb"` under [data.columns.weight_kg]' in finding["message"]
    config.write_text(config.read_text() + '[data.columns.weight_kg]\nunit = "lb"\n')
    inspect(pounds, schema=data.with_name("schema.toml"))
    assert "It fits" in capsys.readouterr().out
    train(pounds, teachers=4)


def test_a_draft_does_not_replace_an_edited_one(data):
    with pytest.raises(InputError, match="`overwrite`"):
        schema(data, labels="a,b")


def test_shard_takes_the_person_from_the_config(data):
    shard(data, 2, data.with_name("shards"))
    assert json.loads((data.with_name("shards") / "manifest.json").read_text())["person"] == "mrn"
