"""The shipped studies of label DP, made small."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

import capc

STUDIES = Path(__file__).parents[2] / "studies"


def untuned(value):
    if isinstance(value, dict):
        return value["tune"][-1] if "tune" in value else {k: untuned(v) for k, v in value.items()}
    return [untuned(each) for each in value] if isinstance(value, list) else value


def impressions(path, rows=1500):
    """In the columns of Criteo's Attribution Modeling for Bidding set. Two campaigns of six convert."""
    rng = np.random.default_rng(0)
    campaign = rng.integers(6, size=rows)
    converted = (rng.random(rows) < np.where(campaign % 3, 0.03, 0.9)).astype(int)
    columns = {
        "timestamp": np.arange(rows),
        "uid": rng.integers(rows, size=rows) + 20_000_000,
        "campaign": rng.integers(3e7, size=6)[campaign],
        "conversion": converted,
        "conversion_timestamp": np.where(converted, np.arange(rows) + 900, -1),
        "conversion_id": np.where(converted, rng.integers(3e7, size=rows), -1),
        "attribution": converted,
        "click": converted,
        "click_pos": converted - 1,
        "click_nb": 2 * converted - 1,
        "cost": rng.random(rows) / 1e4,
        "cpo": rng.random(rows),
        "time_since_last_click": -1,
    }
    columns |= {f"cat{number}": rng.choice(rng.integers(3e7, size=4), rows) for number in range(1, 10)}
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False)


def test_the_criteo_study_runs_on_a_file_of_its_format(tmp_path, monkeypatch):
    impressions(tmp_path / "criteo_attribution_dataset.tsv.gz")
    monkeypatch.chdir(STUDIES)
    study = untuned(tomllib.loads(Path("label-dp-criteo.toml").read_text(encoding="utf-8")))
    study |= {"test": 300, "delta": 1e-5, "model": study["model"] | {"buckets": 64, "width": 2, "hidden": 8}}
    study["grid"] |= {"seed": [0], "epsilon": [8], "rows": [study["grid"]["rows"][0], {"name": "all"}]}
    study |= {"skip": [{"method": "Non-private", "rows": "2"}, study["skip"][0]], "table": []}
    for arm in study["grid"]["method"]:
        if arm["name"] in ("RR", "Non-private"):
            arm["student" if "student" in arm else "method"] |= {"steps": 30, "learning_rate": 0.03}
        else:
            arm["method"] |= {"steps": 10, "batch_size": 150, "learning_rate": 0.3, "drift": 1}
    study["grid"]["method"][2]["method"] |= {"iterations": 5, "projection_rows": 100}

    table = capc.run_study(study, data_dir=tmp_path, workers=1).table
    aucs = table.query("metric == 'auc' and label == ''").set_index("method")
    assert aucs["privacy"].to_dict() == {
        "RR": "labels only",
        "DP-SGD": "labels only, add-remove",
        "ALTCONV": "labels only, add-remove",
        "Non-private": "none",
    }
    assert aucs["value"].min() > 0.8
    assert table.query("metric == 'epsilon' and method != 'Non-private'")["value"].between(7.8, 8).all()
