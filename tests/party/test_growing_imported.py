"""Teachers from `capc import` outlive a growth, in real rounds under the pairwise protocol."""

from itertools import pairwise

import numpy as np
import torch
from party.sites import Sites
from party.test_growing import FIRST, GROW, people

import capc
from capc.data.encode import encode
from capc.learn.teachers.importing import import_model
from capc.schema import Schema


def network(schema, seed, *, steep):
    """A steep one's range cannot be proven, so it rests on its calibration."""
    torch.manual_seed(seed)
    sizes = [schema.input_shape[0], *([48, 48, 48] if steep else [8]), len(schema.labels)]
    # With a ReLU on the inputs, there is no first layer to fold the growth into.
    layers = [torch.nn.ReLU()] * (seed % 2)
    for inputs, outputs in pairwise(sizes):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU()]
        torch.nn.init.normal_(layers[-2].weight, std=(4 if steep else 1) / inputs**0.5)
    return torch.nn.Sequential(*layers[:-1]).eval()


def test_imported_teachers_vote_as_they_did_and_cancel_on_a_new_label(tmp_path):
    sites, cases = Sites(tmp_path, "--scores --noise guardian", keeping=""), people(40, 7)
    (tmp_path / "first.json").write_text(FIRST.to_json())
    sites.ok("consortium schema first.json --replace")
    sites.agree("--epsilon 1e9 --protocol pairwise")
    logits = []

    def teach(site, number, schema, steep):
        model, public = network(schema, len(logits), steep=steep), encode(schema, people(300, 0))
        imported = import_model(model, shard=f"{number}/5", schema=schema, calibration=public)
        assert (imported.margin is not None) == steep
        imported.save(tmp_path / site / f"teachers/{number}.safetensors")
        logits.append(model(torch.from_numpy(encode(schema, cases))).detach().numpy())

    for site in "ab":
        (tmp_path / site / "teachers/trained.safetensors").unlink()
    for number in range(1, 5):
        teach("a", number, FIRST, steep=number > 2)
    teach("b", 1, FIRST, steep=False)
    sites.ok(GROW)
    sites.hand_out()
    sites.ok("consortium show --schema-out grown.json")
    teach("a", 5, grown := Schema.load(tmp_path / "grown.json"), steep=False)
    with sites.up(), capc.connect(tmp_path / "q") as connection:
        scores = connection.ask(encode(grown, cases), capc.Binary(0.02, release="scores")).scores
    old, new = np.array([each[:, :2] for each in logits]), logits[-1][:, 2]
    # Fixed point may take a logit within 0.01 of zero for either sign.
    assert ((old > 0.01).sum(0) <= scores[:, :2]).all() and (scores[:, :2] <= (old > -0.01).sum(0)).all()
    assert np.ptp(scores[:, :2]) > 1
    # Two of a's four old teachers say yes. b's does not vote, and the guardian adds 6 // 2 - 5 // 2.
    assert (scores[:, 2] == 2 + (new > 0) + 1)[np.abs(new) > 0.01].all()
