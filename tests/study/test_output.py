import base64
import csv
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from study import clinic

import capc
from capc.simulation.report import output
from capc.simulation.report.page import render

AWKWARD = ("=1+1", "<script>alert(1)</script>", r"$\frac{a$ & b", "糖尿病 " + "x" * 80)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "new" / "out"


@pytest.fixture(scope="module")
def result(folder):
    frame = clinic.table(labels=AWKWARD).assign(never=0).rename(columns={"age": "@age"})
    return clinic.simulate(frame, seed=np.int64(1), ask="cases", out=folder)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    return header, np.array(rows, np.float32)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_files_hold_the_result(result, folder):
    assert set(contents(folder)) == set(output.FILES)
    assert json.loads((folder / "result.json").read_text()) == result.as_dict()
    assert capc.Schema.from_json((folder / "schema.json").read_bytes()) == result.split.schema
    labels, queries = (read_csv(folder / name)[1] for name in ("labels.csv", "queries.csv"))
    assert np.array_equal(labels[:, 1:], result.answer.labels)
    assert np.array_equal(queries[:, 1:], result.cases.x) and np.array_equal(queries[:, 0], labels[:, 0])
    assert np.corrcoef(clinic.table().age[labels[:, 0].astype(int)], queries[:, 1])[0, 1] > 0.999
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    for name in ("before", "after"):
        saved = capc.evaluate(capc.Ensemble.load(folder / f"{name}.safetensors"), result.split.test)
        assert saved.auc == pytest.approx(result.metrics[name].auc, abs=1e-4)


def test_classes_scores_and_several_queriers_are_saved_and_replaced(result, tmp_path):
    settings = {"engine": "plaintext", "queriers": 2, "release": "scores", "threshold": 10}
    answer = capc.simulate(clinic.classes(), **settings, out=tmp_path).answer
    with (tmp_path / "labels.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["querier", "source_row", "diagnosis"]
    assert [row[2] for row in rows] == [("'=cold", "flu", "well", "")[label] for label in answer.labels]
    assert np.array_equal(read_csv(tmp_path / "scores.csv")[1][:, 2:], answer.scores)
    assert "after-2.safetensors" in contents(tmp_path)
    output.save(result, tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == set(output.FILES)


def test_a_label_without_figures_is_null(result):
    assert result.as_dict()["per_label"]["never"]["gain"] == {"mean": None, "low": None, "high": None}


def test_names_are_not_formulas(result, folder):
    assert read_csv(folder / "labels.csv")[0] == ["source_row", "'=1+1", *AWKWARD[1:], "never"]
    assert read_csv(folder / "queries.csv")[0][1] == "'@age"


def test_the_report_stands_alone_and_names_stay_text(result, folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and ">nan<" not in page
    links = re.findall(r'(?:src|srcset|href)="([^"]*)"', page)
    assert links and all(link.startswith("data:") for link in links)
    chart = ElementTree.fromstring(base64.b64decode(links[-1].partition(",")[2]))
    assert set(AWKWARD[:3]) <= set(chart.itertext())


def test_each_engine_has_its_own_account(result):
    assert not result.as_dict()["confidential"] and "nothing confidential" in result.as_dict()["notes"][0]
    plaintext, secure = (
        render(result),
        render(replace(result, settings=replace(result.settings, engine="secure"))),
    )
    assert "nothing confidential" in plaintext and "TLS" not in plaintext
    assert "plaintext" not in secure and "No coalition learns" in secure and "dealing" not in secure
    policy = result.design.policy.model_copy(update={"protocol": "dealer", "noise": "guardian"})
    on_secure = replace(result, settings=replace(result.settings, engine="secure"))
    dealer = render(replace(on_secure, design=replace(result.design, policy=policy)))
    assert "collude with nobody" in dealer and "knows the noise" in dealer and "No coalition" not in dealer


def test_overwriting_is_asked_for_and_spares_other_files(result, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "result.json").write_text("old")
    with pytest.raises(capc.InputError, match="`overwrite`"):
        output.save(result, tmp_path)
    assert contents(tmp_path) == {"notes.txt": b"mine", "result.json": b"old"}
    output.save(result, tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == {*output.FILES, "notes.txt"}
    assert contents(tmp_path)["notes.txt"] == b"mine" and contents(tmp_path)["result.json"] != b"old"


def test_a_users_file_under_one_of_our_names_is_not_replaced(tmp_path):
    (tmp_path / "labels.csv").write_text("mine")
    with pytest.raises(capc.InputError, match="not from an earlier run"):
        clinic.simulate(out=tmp_path, overwrite=True)


def test_a_failed_write_loses_nothing(result, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "result.json").write_text("old")
    monkeypatch.setattr(output, "save_student", full)
    with pytest.raises(capc.InputError, match="No space left"):
        output.save(result, tmp_path, overwrite=True)
    assert contents(tmp_path) == {"result.json": b"old"}


@pytest.mark.parametrize("name", ["file", "file/below", "dangling", "new/" + "x" * 300, "nul\0"])
def test_an_unusable_folder_is_refused_before_any_work(name, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    phases = []
    with pytest.raises(capc.InputError, match="`out`"):
        clinic.simulate(out=tmp_path / name, overwrite=True, progress=lambda *step: phases.append(step))
    assert not phases and len(list(tmp_path.iterdir())) == 2


def test_a_refused_run_makes_no_folder(tmp_path):
    with pytest.raises(capc.InputError):
        clinic.simulate(out=tmp_path / "out", teachers=10**6)
    assert not contents(tmp_path)
