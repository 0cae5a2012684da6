"""Torch modules through the model file and the fixed-point compiler, to shared logits."""

import numpy as np
import pytest
import torch
from harness import one_chunk, random_teachers
from safetensors.numpy import save_file
from torch import nn

import capc
from capc.models import inference
from capc.models.fixed_point import compile_ensemble
from capc.models.importers.from_torch import from_torch
from capc.mpc.ring import ONE, signed


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(12, 7), nn.Linear(7, 3, bias=False)

    def forward(self, x):
        return self.second(torch.relu(self.first(x.flatten(1))))


MODULES = {
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 3)),
    "handwritten": Handwritten,
    "two linears": lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 5), nn.Dropout(), nn.Linear(5, 3)),
    "relu first and twice": lambda: nn.Sequential(
        nn.Flatten(), nn.ReLU(), nn.Linear(12, 9), nn.ReLU(), nn.ReLU(), nn.Linear(9, 3)
    ),
}


def secure_logits(monkeypatch, ensemble, x, bound=4.0):
    """Add up the shares that the roles compute. No message ever opens them."""
    shares, logits = [], inference.logits

    async def keep(*arguments):
        shares.append(await logits(*arguments))
        return shares[-1]

    monkeypatch.setattr(inference, "logits", keep)
    scale = one_chunk(ensemble, x.reshape(len(x), -1), capc.Binary(1.0), input_bound=bound).scale
    return signed(sum(share.words for share in shares)).transpose(1, 2, 0) / ONE / scale[:, None, None]


@pytest.mark.parametrize("name", MODULES)
def test_shared_logits_are_torchs(name, rng, monkeypatch):
    torch.manual_seed(0)
    modules = [MODULES[name]().eval() for _ in range(3)]
    (ensemble,) = capc.Ensemble.stack([from_torch(module, (3, 4)) for module in modules])
    x = rng.uniform(-4, 4, (37, 3, 4)).astype(np.float32)
    expected = np.stack([module(torch.from_numpy(x)).detach() for module in modules])
    assert np.abs(ensemble.logits(x) - expected).max() < 1e-5
    assert np.abs(secure_logits(monkeypatch, ensemble, x) - expected).max() < 1e-3


def test_a_wide_teacher_is_scaled_into_range(monkeypatch):
    ensemble = capc.Ensemble.dense(
        [(np.full((1, 4, 10), 10), np.ones((1, 4))), (np.full((1, 1, 4), 5), [[3]])]
    )
    x = np.array([[4.0] * 10, [-4.0] * 10, [0.5] * 10])
    assert secure_logits(monkeypatch, ensemble, x).ravel() == pytest.approx([8023, 3, 1023], abs=1e-2)


def test_a_teacher_that_could_overflow_is_refused():
    with pytest.raises(capc.InputError, match=r"1 of 2 teachers could reach 4e\+06"):
        compile_ensemble(capc.Ensemble.dense([(np.array([[[1.0]], [[1e6]]]), np.zeros((2, 1)))]), 4)


def test_the_file_round_trips(rng, tmp_path):
    ensemble, x = random_teachers(rng, 4, (5, 6, 2)), rng.normal(size=(3, 5))
    ensemble.save(tmp_path / "m")
    assert np.array_equal(capc.Ensemble.load(tmp_path / "m").logits(x), ensemble.logits(x))
    assert "array" not in repr(ensemble)


def test_other_files_are_refused(rng, tmp_path):
    random_teachers(rng, 1, (5, 2)).save(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-9])
    save_file({"w": np.zeros(1)}, tmp_path / "foreign")
    save_file({"w": np.zeros(1)}, tmp_path / "newer", {"format": "capc-model", "version": "99"})
    for name, cause in {
        "cut": "damaged",
        "foreign": "not a capc",
        "newer": "upgrade",
        "absent": "cannot read",
    }.items():
        with pytest.raises(capc.InputError, match=cause):
            capc.Ensemble.load(tmp_path / name)


def test_tiny_weights_on_large_inputs_keep_their_precision(rng, monkeypatch):
    ensemble = capc.Ensemble.dense([(rng.normal(size=(2, 3, 784)) * 7e-6, np.zeros((2, 3)))])
    x = rng.uniform(0, 900, (20, 784))
    assert np.abs(secure_logits(monkeypatch, ensemble, x, 900) - ensemble.logits(x)).max() < 2e-3


def test_a_linear_layer_is_within_one_last_place(rng, monkeypatch):
    weights, x = rng.integers(-ONE, ONE, (4, 8, 5)), rng.integers(-ONE, ONE, (100, 5))
    ensemble = capc.Ensemble.dense([(weights / ONE, np.zeros((4, 8)))])
    exact = x @ weights.transpose(0, 2, 1) + ONE // 2 >> 16
    assert set(np.unique(secure_logits(monkeypatch, ensemble, x / ONE) * ONE - exact)) == {-1, 0, 1}
