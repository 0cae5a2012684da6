"""A deployed site's own trees vote beside linear teachers, on empty values too, and outlive a growth."""

import numpy as np
import pandas as pd
import pytest
from party.sites import Sites

import capc
from capc.data.encode import encode
from capc.models.ensemble import Ensemble


def test_trees_vote_on_empty_values_and_after_the_schema_grows(tmp_path):
    sites = Sites(tmp_path, "--scores --noise guardian", keeping="")
    sites.agree("--epsilon 1e9")
    sites.ok("train a.csv --config a --model trees")
    assert sites.ok("train a.csv --config a")["model"] == "trees"
    trees, linear = (Ensemble.load(tmp_path / name / "teachers/trained.safetensors") for name in "ab")
    cases, exact = pd.read_csv(tmp_path / "q.csv"), capc.Binary(0.02, release="scores")

    def check(answer, x):
        logits = np.concatenate([trees.logits(x), linear.logits(np.nan_to_num(x))])
        assert ((logits > 0.01).sum(0) <= answer.scores[:, :2]).all()
        assert (answer.scores[:, :2] <= (logits > -0.01).sum(0)).all()

    with sites.up():
        with capc.connect(tmp_path / "q") as connection:
            x = encode(connection.schema, cases)
            holed = np.where(np.random.default_rng(0).random(x.shape) < 0.3, np.nan, x)
            with pytest.raises(capc.InputError, match="`allow_empty`"):
                connection.ask(holed, exact)
            check(connection.ask(holed, exact, allow_empty=True), holed)
        sites.ok("consortium grow --feature z --centre 0 --scale 1 --label c")
        sites.hand_out()
        with capc.connect(tmp_path / "q") as connection:
            check(connection.ask(encode(connection.schema, cases.assign(z=cases.x)), exact), x)
