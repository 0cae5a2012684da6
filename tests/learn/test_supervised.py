import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from capc import InputError
from capc.learn.networks import architectures as networks
from capc.learn.networks import supervised
from capc.learn.networks.supervised import batches, fit, label_loss, logits_of, seeded


def trained(x, y, outputs, **options):
    with seeded(0):
        model = networks.logistic(x.shape[1:], outputs)
        fit(model, torch.tensor(x), torch.tensor(y), steps=250, learning_rate=0.1, **options)
    return logits_of(model, x, outputs, "cpu")


@pytest.fixture
def x(rng):
    return rng.normal(size=(100, 3)).astype(np.float32)


def test_labels_reach_scikit_learns_optimum_and_unknown_cells_teach_nothing(x, rng):
    y = (x[:, :2] + rng.normal(size=(100, 2)) > 0.7).astype(np.float32)
    y[::3, 1] = np.nan
    logits = trained(x, y, 2, l2=4.0)
    for label in range(2):
        known = ~np.isnan(y[:, label])
        oracle = LogisticRegression(C=1 / 4).fit(x[known], y[known, label])
        assert logits[:, label] == pytest.approx(oracle.decision_function(x), abs=0.01)


@pytest.mark.parametrize("balance", [False, True])
def test_classes_reach_scikit_learns_optimum(x, rng, balance):
    y = (x + rng.normal(size=x.shape) + [1, 0, 0]).argmax(axis=1)
    oracle = LogisticRegression(class_weight="balanced" if balance else None).fit(x, y)
    found = torch.tensor(trained(x, y, 3, balance=balance)).softmax(1).numpy()
    assert found == pytest.approx(oracle.predict_proba(x), abs=0.01)


def test_balanced_labels_weigh_the_rare_side_up(x, rng):
    y = (x[:, :1] + rng.normal(size=(100, 1)) > 1.5).astype(np.float32)
    weight = (100 - y.sum() + 1) / (y.sum() + 1)
    oracle = LogisticRegression(class_weight={0: 1, 1: weight}).fit(x, y[:, 0])
    assert trained(x, y, 1, balance=True)[:, 0] == pytest.approx(oracle.decision_function(x), abs=0.01)


def test_a_shard_may_lack_the_last_class():
    loss = label_loss(torch.zeros(2, 3), torch.tensor([0, 1]), torch.ones(2))
    assert loss.item() == pytest.approx(np.log(3))


def test_batches_use_every_row_before_any_twice():
    with seeded(0):
        drawn = batches(10, 4, 6, torch.device("cpu"))
        assert batches(3, 128, 2, torch.device("cpu")).shape == (2, 3)
    assert drawn.shape == (6, 4)
    assert drawn.flatten()[:20].reshape(2, 10).sort().values.tolist() == [list(range(10))] * 2


def test_seeding_repeats_and_leaves_the_callers_stream():
    before, drawn = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        with seeded(seed):
            drawn.append(torch.rand(1).item())
    assert drawn[0] == drawn[1] != drawn[2]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("make", [networks.logistic, networks.dense, networks.cnn])
def test_logits_come_in_batches_without_dropout(make, rng, monkeypatch):
    monkeypatch.setattr(supervised, "_BATCH_VALUES", 400)
    images = rng.normal(size=(5, 3, 6, 9)).astype(np.float32)
    model = make((3, 6, 9), 2)
    found = logits_of(torch.nn.Sequential(model, torch.nn.Dropout()), images, 2, "cpu")
    assert found == pytest.approx(model(torch.tensor(images)).detach().numpy(), abs=1e-5)
    assert logits_of(model, images[:0], 2, "cpu").shape == (0, 2)


@pytest.mark.parametrize("option", [{"steps": 0}, {"batch_size": 1.5}, {"learning_rate": -1}])
def test_wrong_options_are_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        fit(networks.logistic((1,), 1), torch.zeros(2, 1), torch.zeros(2, 1), **option)
