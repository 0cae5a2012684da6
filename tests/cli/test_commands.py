import json
import subprocess
import sys

import pytest
from study import clinic

TABLE = ("clinic.csv", "--labels", "dx_*", "--person", "who")
PLAN = ("plan", "--mechanism", "binary", "--num-labels", "20", "--teachers", "50", "--delta", "1e-5")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clinic.table().to_csv("clinic.csv", index=False)


def test_a_secure_run_keeps_the_contract_without_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "capc", "simulate", *TABLE, "--answerers", "2"]
    command += ["--teachers", "30", "--queries", "40", "--ask", "cases", "--release", "labels"]
    run = subprocess.run([*command, "--out", "out", "--json"], capture_output=True, text=True, check=True)
    shown = json.loads(run.stdout)
    assert shown == json.loads((tmp_path / "out/result.json").read_text())
    expected = {"engine": "secure", "mechanism": "binary", "delta": 1e-5, "queries": 40, "teachers": 30}
    assert shown.items() >= (expected | {"labels": ["dx_a", "dx_b"], "cells": 80}).items()
    assert 7.99 < shown["epsilon"] <= 8 and shown["sigma"] > 0 and shown["bytes"] > 0
    for model in ("before", "after", "control", "pooled"):
        assert list(shown[model]) == ["acc", "bac", "auc", "map"]
    assert list(shown["seconds"]) == ["train", "vote", "tally", "retrain"]
    assert "torch" not in {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


def test_the_terminal_shows_the_figures_the_notes_and_the_engine(capc):
    clinic.table().assign(**{"[/bold]": 1}).to_csv("clinic.csv", index=False)
    status, shown, progress = capc("simulate", *TABLE, "--engine", "plaintext", "--epsilon", "2.00001")
    assert status == 0 and "training" in progress and "training" not in shown
    for words in ("mAP", "control", "pooled", "95% interval", "ε = 2.001", "probes", "PLAINTEXT", "[/bold]"):
        assert words in shown


def test_a_class_column_in_a_secure_run(capc):
    clinic.class_table().to_csv("clinic.csv", index=False)
    flags = "--labels diagnosis --person who --answerers 2 --queriers 2 --report-by age --queries-are public"
    status, shown, _ = capc("simulate", "clinic.csv", *flags.split(), "--model", "trees,linear")
    assert status == 0 and "data-dependent" not in shown
    for words in ("3 classes", "gnmax", "Mean gain", "up to", "answerers saw them"):
        assert words in shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("simulate", "absent.csv", "--labels", "a"), "absent.csv"),
        (("simulate", "clinic.csv"), "--labels"),
        (("simulate", "clinic.csv", "--labels", "gout"), "gout"),
        (("simulate", "clinic.csv", "--labels", "age"), "age"),
        (("simulate", "clinic.csv", "--labels", "town", "--mechanism", "binary"), "not binary"),
        (("simulate", *TABLE, "--teachers", "9999"), "more teachers"),
        (("simulate", *TABLE, "--epsilon", "nan"), "epsilon"),
        (("simulate", *TABLE, "--out", "."), "--overwrite"),
        (("simulate", "--epsilon", "much"), "--epsilon"),
        (("simulate", "--colour"), "--colour"),
        ((*PLAN, "--sigma", "7"), "exactly two"),
        (("plan", "--sigma", "7", "--queries", "1"), "--num-labels"),
    ],
)
def test_bad_input_is_one_json_object(capc, arguments, words, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    status, shown, said = capc(*arguments, "--json")
    assert status == 2 and list(json.loads(shown)) == ["error"]
    assert words in json.loads(shown)["error"] and words in said


@pytest.mark.parametrize(
    ("known", "third", "value"),
    [
        (("--sigma", "7", "--queries", "13"), "epsilon", 19.7929491733),
        (("--epsilon", "19.7929491733", "--queries", "13"), "sigma", 7),
        (("--epsilon", "20", "--sigma", "7"), "queries", 13),
    ],
)
def test_plan(capc, known, third, value):
    shown = json.loads(capc(*PLAN, *known, "--json")[1])
    assert shown[third] == pytest.approx(value) and {"epsilon", "delta", "sigma", "queries"} <= set(shown)


def test_plan_in_words(capc):
    assert "19.793 " in capc(*PLAN, "--sigma", "7", "--queries", "13")[1]
    assert "not pay for one query" in capc(*PLAN, "--sigma", "1", "--epsilon", "1")[1]


def test_ctrl_c_in_any_command(capc, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("capc.privacy.planner.plan", interrupt)
    status, shown, _ = capc(*PLAN, "--json")
    assert (status, json.loads(shown)) == (130, {"error": "interrupted"})
