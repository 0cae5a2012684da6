import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, chi2, norm
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from capc.data.records import Records
from capc.errors import InputError
from capc.learn.dp_sgd import train_dp_sgd

pytest.importorskip("dp_accounting")

FALSE_ALARM_RATE = 1e-6  # of each statistical check
# One step on everyone. The declared number of people is, on purpose, never the true one.
ONE_STEP = {
    "people": 50,
    "batch_size": 50,
    "epochs": 1,
    "epsilon": 8,
    "delta": 1e-5,
    "single_label": False,
    "learning_rate": 1.0,
    "clip_norm": 2.0,
    "seed": 0,
}


@pytest.fixture(autouse=True)
def seeded_models_on_the_cpu(monkeypatch):
    monkeypatch.setenv("CAPC_DEVICE", "cpu")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def made_up(rows, inputs=16, *, single_label=False):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(rows, inputs)) * rng.uniform(0, 2, (rows, 1))).astype(np.float32)
    y = np.eye(3, dtype=bool)[x[:, :3].argmax(1)] if single_label else x[:, :3] > 0
    return Records(x, y, np.arange(rows, dtype=np.uint64))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()


def observe(model, records, **changes):
    """Train a copy, and return the result and the gradient that the optimiser got at each step."""
    seen = []

    def note(optimizer, *_):
        seen.append(flat(p.grad for p in optimizer.param_groups[0]["params"]))

    with register_optimizer_step_pre_hook(note):
        trained = train_dp_sgd(copy.deepcopy(model), records, **ONE_STEP | changes)
    return trained, np.array(seen)


def first_sum(model, records, **changes):
    """The first step's clipped sum: a run on nobody, with the same seed, has the same noise."""
    noisy, noise = (observe(model, part, **changes)[1][0] for part in (records, records[:0]))
    return (noisy - noise) * (ONE_STEP | changes)["batch_size"]


def mlp():
    return nn.Sequential(nn.Linear(16, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 3))


def cnn():
    frozen = nn.BatchNorm2d(2).requires_grad_(False)
    convolution = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 2, 3), frozen, nn.GroupNorm(1, 2)
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(8, 3))


class Tangled(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layer, self.tangle = nn.Linear(16, 3), forward

    def forward(self, x):
        return self.tangle(self.layer, x)


def mixing():
    """Its rows mix, and it uses its layer twice and its weights on the side."""
    return Tangled(lambda layer, x: layer(x - x.mean(0)) + layer(x * x) / 9 + x @ layer.weight.T)


@pytest.mark.parametrize(
    ("build", "rows", "single_label"),
    [(mlp, 40, False), (mlp, 40, True), (cnn, 140, False), (mixing, 40, False)],
)
def test_one_step_is_the_clipped_sum(build, rows, single_label):
    model, weights = build(), np.array([1.0, 3.0, 0.5])
    known = np.random.default_rng(1).random((rows, 3)) < 0.8
    records = replace(made_up(rows, single_label=single_label), known=known)
    found = first_sum(model, records, single_label=single_label, label_weights=weights)

    gradients = []
    for x, y, cells in zip(torch.tensor(records.x), records.y, known, strict=True):
        logits = model.eval()(x[None])[0]
        chances = logits.softmax(0) if single_label else logits.sigmoid()
        loss = 0 * logits.sum()
        for label in np.flatnonzero(cells):
            if y[label]:
                loss = loss - weights[label] * chances[label].log()
            elif not single_label:
                loss = loss - (1 - chances[label]).log()
        gradients.append(flat(torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])))
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    assert 0 < (norms > 2).mean() < 1
    np.testing.assert_allclose(found, (gradients / np.maximum(norms / 2, 1)).sum(0), atol=1e-3)


@pytest.mark.parametrize("decay", [1, 0.5])
def test_the_noise_that_is_added_pays_for_replacing_a_person(decay):
    trained, gradients = observe(nn.Linear(2000, 3), made_up(0, 2000), epochs=8, noise_decay=decay)
    multipliers = trained.multiplier * np.geomspace(1, decay, 8)
    standard = gradients * 50 / (2.0 * multipliers[:, None])
    low, high = chi2.interval(1 - FALSE_ALARM_RATE / 8, standard.shape[1])  # ±5% in the deviation
    assert all(low < squares < high for squares in (standard**2).sum(1))
    assert abs(standard[0] @ standard[1]) < norm.isf(FALSE_ALARM_RATE / 2) * math.sqrt(standard.shape[1])

    # Full batches are one Gaussian, and a replacement shifts it by two clip norms.
    mu, epsilon = 2 * np.linalg.norm(1 / multipliers), trained.epsilon
    delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert 0.95e-5 < delta <= 1e-5
    assert 7.95 < epsilon <= 8


def test_a_person_with_many_rows_moves_the_sum_by_two_clip_norms_at_most():
    model, others = nn.Linear(16, 3), made_up(20)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)

    def with_person(rows, label):
        x, y = np.full((rows, 16), 4, np.float32), np.full((rows, 3), label)
        return first_sum(model, Records.concatenate([Records(x, y, np.full(rows, 99, np.uint64)), others]))

    moved = np.linalg.norm(with_person(100, True) - with_person(37, False))
    assert moved == pytest.approx(2 * ONE_STEP["clip_norm"], rel=1e-4)


def test_people_are_sampled_independently_at_the_declared_rate_with_one_row_each():
    # Each row has an input of its own, so the gradient shows which were drawn.
    person = np.tile(np.arange(100, dtype=np.uint64), 2)
    records = Records(np.eye(200, dtype=np.float32), np.ones((200, 1), bool), person)
    model = nn.Linear(200, 1, bias=False)
    settings = {"people": 80, "batch_size": 20, "epochs": 25, "learning_rate": 1e-9, "clip_norm": 0.1}
    (trained, noisy), (_, noise) = (observe(model, part, **settings) for part in (records, records[:0]))
    drawn = np.rint((noise - noisy) * 20 / 0.1).astype(int).reshape(100, 2, 100)
    assert set(np.unique(drawn.sum(1))) == {0, 1}
    assert binomtest(drawn.sum(), 100 * 100, 0.25).pvalue > FALSE_ALARM_RATE
    assert binomtest(drawn[:, 0].sum(), drawn.sum(), 0.5).pvalue > FALSE_ALARM_RATE
    low, high = chi2.interval(1 - FALSE_ALARM_RATE, 100)
    assert low < ((drawn.sum((1, 2)) - 25) ** 2).sum() / (100 * 0.25 * 0.75) < high

    dp = pytest.importorskip("dp_accounting")
    accountant = dp.pld.PLDAccountant(dp.NeighboringRelation.REPLACE_ONE, 1e-3)
    accountant.compose(dp.PoissonSampledDpEvent(0.25, dp.GaussianDpEvent(trained.multiplier)), 100)
    assert trained.steps == 100
    assert trained.epsilon == pytest.approx(accountant.get_epsilon(1e-5), rel=2e-3)


def test_it_learns_reproducibly_and_changes_nothing_but_the_weights():
    records, start = made_up(2000), mlp()
    models = [copy.deepcopy(start) for _ in range(3)]
    state = torch.get_rng_state()
    for model, seed in zip(models, (1, 1, 2), strict=True):
        train_dp_sgd(
            model, records, **ONE_STEP | {"people": 2000, "batch_size": 500, "epochs": 8, "seed": seed}
        )
    assert torch.equal(state, torch.get_rng_state())
    first, same, other = (flat(model.parameters()) for model in models)
    assert np.array_equal(first, same) and not np.allclose(first, other)
    model = models[0]
    assert model[2].training and model[1].inplace and not model[0]._forward_hooks
    assert ((model.eval()(torch.tensor(records.x)) > 0).numpy() == records.y).mean() > 0.9


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 3)), "BatchNorm1d"),
        (lambda: Tangled(lambda layer, x: layer(x) if x.sum() > 0 else -layer(x)), "branches on values"),
        (lambda: nn.Linear(16, 4), "3 logits"),
        (lambda: nn.Linear(15, 3), "16 inputs"),
        (lambda: nn.Linear(16, 3).requires_grad_(False), "no trainable"),
    ],
)
def test_a_model_that_cannot_be_clipped_is_refused(build, cause):
    with pytest.raises(InputError, match=cause):
        train_dp_sgd(build(), made_up(10), **ONE_STEP)


@pytest.mark.parametrize(
    "change",
    [{"people": 0}, {"clip_norm": 0}, {"seed": -1}, {"single_label": True}, {"label_weights": np.ones(2)}],
)
def test_bad_settings_are_named(change):
    with pytest.raises(InputError, match=next(iter(change))):
        train_dp_sgd(nn.Linear(16, 3), made_up(10), **ONE_STEP | change)
