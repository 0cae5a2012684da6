"""What `LocalConsortium` takes as teachers, and what it checks of them."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import capc
from capc.schema import NumericFeature

TASK = {"input_shape": (4,), "input_bound": 4.0, "labels": ["a", "b"]}
CLEAR = {"engine": "plaintext", "epsilon": math.inf}
X = np.random.default_rng(0).uniform(-4, 4, (50, 4)).astype(np.float32)


def schema(*labels):
    return capc.Schema(features=[NumericFeature(name=n, centre=0, scale=1) for n in "pqrs"], labels=labels)


def unprovable():
    """Rotations keep every value small, while intervals grow with each one."""
    torch.manual_seed(0)
    layers = [nn.Linear(4, 32), *(nn.Linear(32, 32) for _ in range(10)), nn.Linear(32, 2)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    return nn.Sequential(*layers)


def test_estimators_and_files_vote_on_secret_queries(tmp_path):
    estimator = LogisticRegression().fit(X, X[:, 0] > 0)
    model = capc.import_model(estimator, shard="all", schema=schema("a"))
    model.save(tmp_path / "m")
    teachers = [[estimator], [tmp_path / "m"], str(tmp_path / "m"), [model]]
    with capc.LocalConsortium(teachers, schema=schema("a"), **CLEAR) as consortium:
        assert np.array_equal(consortium.ask(X, capc.Binary(1e-3)).labels[:, 0], estimator.predict(X))


def test_named_columns_must_be_the_schemas():
    right, wrong = (
        LogisticRegression().fit(pd.DataFrame(X, columns=[*c]), X[:, 0] > 0) for c in ("pqrs", "qprs")
    )
    capc.import_model(right, shard="all", schema=schema("a"))
    with pytest.raises(capc.InputError, match="another order"):
        capc.import_model(wrong, shard="all", schema=schema("a"))


def test_an_unproven_range_is_calibrated(recwarn):
    net = unprovable()
    capc.LocalConsortium([[net]], **TASK, **CLEAR, calibration=X).close()
    assert not recwarn
    with capc.LocalConsortium([[net], [net]], **TASK, epsilon=math.inf) as consortium:
        labels = consortium.ask(X, capc.Binary(1e-3)).labels
    assert ["made-up inputs" in str(each.message) for each in recwarn] == [True]
    logits = net(torch.from_numpy(X)).detach().numpy()
    assert ((labels == (logits > 0)) | (abs(logits) < 1e-2)).all()


def test_import_never_makes_calibration_up():
    with pytest.raises(capc.InputError, match="--calibrate"):
        capc.import_model(unprovable(), shard="all", **TASK)
    report = capc.import_model(unprovable(), shard="all", **TASK, calibration=X).as_dict()
    assert (report["range"], report["margin"], report["samples"]) == ("calibrated", 16, 50)


def test_a_saved_softmax_never_votes_yes_or_no(tmp_path):
    capc.import_model(nn.Sequential(nn.Linear(4, 2), nn.Softmax(1)), shard="all", **TASK).save(tmp_path / "m")
    with (
        capc.LocalConsortium([[tmp_path / "m"]], **TASK, **CLEAR) as consortium,
        pytest.raises(capc.InputError),
    ):
        consortium.ask(X, capc.Binary(1.0))


def test_a_softmax_never_votes_yes_or_no():
    net = nn.Sequential(nn.Linear(4, 2), nn.Softmax(1))
    expected = net(torch.from_numpy(X)).argmax(1).numpy()
    with pytest.raises(capc.InputError, match="each yes or no"):
        capc.LocalConsortium([[net]], schema=schema("a", "b"), **CLEAR)
    with capc.LocalConsortium([[net]], **TASK, **CLEAR) as consortium:
        with pytest.raises(capc.InputError, match="use GNMax"):
            consortium.ask(X, capc.Binary(1.0))
        assert np.array_equal(consortium.ask(X, capc.GNMax(1e-3)).labels, expected)
    with capc.LocalConsortium([[net]], schema=schema("a"), **CLEAR) as consortium:
        assert np.array_equal(consortium.ask(X, capc.Binary(1e-3)).labels[:, 0], expected)


@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        (["all", None], "only teacher"),
        (["1/2", "1/2"], "two teachers"),
        (["1/2", "2/3"], "overlap"),
        (["1/2", None], "others do not"),
    ],
)
def test_shards_that_may_overlap_are_refused(shards, cause):
    own = [capc.import_model(nn.Linear(4, 2), shard=s, **TASK) if s else nn.Linear(4, 2) for s in shards]
    with pytest.raises(capc.InputError, match=f"answerer-1: .*{cause}"):
        capc.LocalConsortium([own], **TASK, **CLEAR)
    capc.LocalConsortium([[each] for each in own], **TASK, **CLEAR).close()
