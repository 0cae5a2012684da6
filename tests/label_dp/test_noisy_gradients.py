"""Clipping, noise, sampling and their price. Each statistical check has a false-alarm rate of FALSE_ALARM."""

import math
from types import SimpleNamespace

import dp_accounting as dp
import numpy as np
import pytest
import torch
from scipy.stats import binomtest, chi2, fisher_exact
from torch import nn
from torch.nn import functional

from capc.label_dp.noisy_gradients import DPSGD, AltConv, Flat, SelfConv, SelfSpan
from capc.label_dp.secure_random import SecureRandom

FALSE_ALARM = 1e-6
PEOPLE, BATCH, STEPS = 40, 10, 10


@pytest.mark.parametrize("single_label", [True, False])
def test_the_clipped_sum_is_that_of_a_loop_over_people(task_of, rng, single_label):
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
    person = np.arange(8).repeat([1, 2, 3, 1, 2, 3, 1, 2])
    x = rng.normal(size=(15, 4)) * rng.choice([0.2, 5], (15, 1))
    y = rng.integers(-1, 3, 15) if single_label else rng.integers(-1, 2, (15, 3))
    task = task_of(model, x, y, person=person, rows_per_person=3)
    gradients = []
    for who in range(8):
        logits, own = model.eval()(task.own.x[person == who]), torch.tensor(y[person == who])
        if single_label:
            loss = functional.cross_entropy(logits, own, ignore_index=-1, reduction="sum")
        else:
            known = (own >= 0).float()
            loss = functional.binary_cross_entropy_with_logits(logits, own * known, known, reduction="sum")
        parts = torch.autograd.grad(loss / len(own), list(model.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    clip = float(np.median([each.norm() for each in gradients]))
    expected = sum(each * clip / max(clip, each.norm()) for each in gradients)
    flat = Flat(task)
    assert np.allclose(flat.clipped_sum(flat.vector(), task.people, clip), expected, atol=1e-5)
    assert not flat.clipped_sum(flat.vector(), task.people[:0], clip).any()


@pytest.fixture
def watched(task_of, monkeypatch, rng):
    """Train with every true sum taken as 0, and keep each step's batch and what the optimiser was given."""

    def watch(kind, *, steps=STEPS, inputs=2, adjacency="replace"):
        seen = SimpleNamespace(batches=[], noisy=[], deviations=set())
        noised = SecureRandom.noised

        def denoised(self, task, flat, vector, noisy, batch):
            seen.batches.append(batch.ravel())
            seen.noisy.append(noisy.numpy().copy())
            return noisy

        def noting(self, values, deviation):
            seen.deviations.add(deviation)
            return noised(self, values, deviation)

        monkeypatch.setattr(kind, "_check", lambda *given: None)
        monkeypatch.setattr(kind, "_denoised", denoised)
        monkeypatch.setattr(Flat, "clipped_sum", lambda self, vector, *rest: torch.zeros_like(vector))
        monkeypatch.setattr(SecureRandom, "noised", noting)
        x = rng.normal(size=(PEOPLE, inputs))
        task = task_of(nn.Linear(inputs, 3), x, np.zeros(PEOPLE), adjacency=adjacency)
        seen.trained = kind(steps=steps, batch_size=BATCH, clip_norm=3.0).train(task)
        (deviation,) = seen.deviations
        seen.multiplier = deviation / 3
        assert len(seen.batches) == steps
        return seen

    return watch


@pytest.mark.parametrize(
    ("kind", "adjacency", "relation"),
    [
        (DPSGD, "replace", "REPLACE_ONE"),
        (AltConv, "replace", "REPLACE_ONE"),
        (DPSGD, "add-remove", "ADD_OR_REMOVE_ONE"),
    ],
)
def test_secret_batches_are_priced_as_poisson_samples(watched, kind, adjacency, relation):
    seen = watched(kind, adjacency=adjacency)
    accountant = dp.pld.PLDAccountant(dp.NeighboringRelation[relation], value_discretization_interval=2e-3)
    accountant.compose(dp.PoissonSampledDpEvent(BATCH / PEOPLE, dp.GaussianDpEvent(seen.multiplier)), STEPS)
    assert 0.98 < accountant.get_epsilon(1e-5) <= seen.trained.epsilon <= 1
    assert (seen.trained.delta, seen.trained.adjacency) == (1e-5, adjacency)


@pytest.mark.parametrize("kind", [SelfSpan, SelfConv])
def test_the_self_variants_get_no_amplification(watched, kind):
    seen = watched(kind)
    epochs = int(np.bincount(np.concatenate(seen.batches)).max())
    assert epochs == 3
    # A Gaussian mechanism with ρ = 2/z² for each epoch has the deviation 1/√(2ρ).
    rho = epochs * 2 / seen.multiplier**2
    assert 0.98 < dp.get_epsilon_gaussian(1 / math.sqrt(2 * rho), 1e-5) <= seen.trained.epsilon <= 1
    assert sorted(np.concatenate(seen.batches[:4])) == list(range(PEOPLE))


def test_the_priced_noise_is_added_afresh_and_divided_by_the_expected_batch(watched):
    seen = watched(DPSGD, inputs=700)
    standard = np.array(seen.noisy, np.float64) * BATCH / (3 * seen.multiplier)
    for values in (*standard, standard.ravel(), standard.sum(0) / math.sqrt(STEPS)):
        assert FALSE_ALARM / 24 < chi2.cdf((values**2).sum(), values.size) < 1 - FALSE_ALARM / 24


def test_batches_are_poisson_samples(watched):
    batches = watched(DPSGD, steps=400).batches
    present = np.array([np.isin(np.arange(PEOPLE), batch) for batch in batches])
    assert present.sum() == sum(map(len, batches))
    assert binomtest(int(present.sum()), present.size, 1 / 4).pvalue > FALSE_ALARM
    # A fixed size, or epochs, would make one of these far too even.
    for axis in (0, 1):
        counts, trials = present.sum(axis), present.shape[axis]
        spread = ((counts - trials / 4) ** 2).sum() / (trials * 3 / 16)
        assert FALSE_ALARM < chi2.cdf(spread, len(counts)) < 1 - FALSE_ALARM


def test_altconvs_rows_do_not_depend_on_the_batch(task_of):
    def rows_for(batch):
        task = task_of(nn.Linear(1, 2), np.zeros((2000, 1)), np.zeros(2000))
        return AltConv(projection_rows=500)._rows(task, task.people[batch]), task.people[batch]

    (rows, batch), (other, _) = rows_for(slice(500)), rows_for(slice(700, 703))
    assert np.array_equal(rows, other) and len(set(rows)) == 500
    both = len(np.intersect1d(rows, batch))
    assert fisher_exact([[both, 500 - both], [500 - both, 1000 + both]]).pvalue > FALSE_ALARM
