"""`simulate` and a study run one loop, so equal settings give equal queries, labels and scores."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from study import clinic

import capc
from capc.simulation.loop import SimulatedQuerier

# With an odd number of teachers no vote is tied, and this ε leaves far less noise than one vote.
QUIET = {"epsilon": 1e12, "answerers": 2, "teachers": 15, "querier_records": 60, "queries": 40, "seed": 3}
QUIET |= {"protocol": "pairwise", "noise": "shared"}


def measured(results, stage, metric):
    rows = results.table.query("stage == @stage and metric == @metric and label == ''")
    return rows[rows["round"] == rows["round"].max()]["value"].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ask": "cases"},
        {"choose": "margin", "rounds": 2, "queriers": 2},
        {"model": "trees"},
    ],
    ids=str,
)
def test_a_simulation_and_a_study_agree(settings, monkeypatch):
    told, receive = [], SimulatedQuerier.receive

    def watched(querier, queries, answer):
        told.append(np.hstack([queries.x, answer.labels]))
        receive(querier, queries, answer)

    monkeypatch.setattr(SimulatedQuerier, "receive", watched)
    result = clinic.simulate(**QUIET | settings)
    study = capc.run_study({"data": clinic.dataset(), **QUIET, **settings})
    simulated, studied = np.split(np.vstack(told), 2)
    assert len(simulated) == 40 and np.array_equal(simulated, studied)
    for stage in ("before", "after", "control"):
        expected = [getattr(outcome, stage).auc for outcome in result.outcomes]
        assert measured(study, stage, "auc") == pytest.approx(expected)
    assert max(measured(study, "asking", "epsilon")) == result.epsilon


def test_trees_vote_on_secret_queries():
    study = {"data": clinic.dataset(), **QUIET, "model": "trees", "method": "labels"}
    assert measured(capc.run_study(study), "labels", "agreement") == [1]
    secure = capc.run_study(study | {"engine": "secure"})
    assert measured(secure, "labels", "agreement") == [1] and measured(secure, "asking", "bytes")[0] > 0


def test_a_users_own_mechanism_runs_in_a_secure_study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    study = {"data": clinic.dataset(), **QUIET, "method": "labels", "engine": "secure"}
    results = capc.run_study(study | {"mechanism": import_module("ternary").Ternary})
    assert measured(results, "labels", "agreement")[0] > 0.9 and measured(results, "asking", "bytes")[0] > 0
