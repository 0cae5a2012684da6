"""What each randomizer releases. A correct one fails each statistical check at a rate below FALSE_ALARM."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, chisquare, kstest
from torch import nn

from capc.label_dp import noisy_labels, randomizers
from capc.label_dp.noisy_labels import RR, Alibi, DebiasedRR, RRWithPrior, TwoStages
from capc.label_dp.secure_random import SecureRandom

FALSE_ALARM = 1e-6
DRAWS = 20_000


def follows(seen, probabilities):
    counts, possible = np.bincount(seen.ravel(), minlength=len(probabilities)), probabilities > 0
    if counts[~possible].any():
        return False
    return (
        possible.sum() == 1
        or chisquare(counts[possible], seen.size * probabilities[possible]).pvalue > FALSE_ALARM
    )


def response_table(allowed, classes, epsilon):
    """(true label, output), from the papers. The last row is for an unknown label."""
    table = np.zeros((classes + 1, classes))
    table[:, allowed] = 1
    table[allowed, allowed] = math.exp(epsilon)
    return table / table.sum(1, keepdims=True)


def worst_ratio(table):
    used = table[:, table.any(0)]
    return (used.max(0) / used.min(0)).max()


@pytest.mark.parametrize(("classes", "epsilon"), [(2, 0.3), (5, 1.0), (3, 4.0)])
def test_randomized_response(classes, epsilon):
    table, rng = response_table(list(range(classes)), classes, epsilon), SecureRandom(0)
    assert worst_ratio(table) == pytest.approx(math.exp(epsilon))
    for label in range(-1, classes):
        seen = randomizers.randomized_response(np.full((DRAWS, 1), label), classes, np.array(epsilon), rng)
        assert follows(seen, table[label])


@pytest.mark.parametrize("epsilon", [0.1, 1.0, 2.0, 5.0])
def test_response_with_prior_takes_the_best_of_all_subsets(epsilon):
    prior, rng = np.array([0.09, 0.42, 0.02, 0.3, 0.17]), SecureRandom(0)
    subsets = (list(each) for size in range(1, 6) for each in itertools.combinations(range(5), size))
    tables = (response_table(allowed, 5, epsilon) for allowed in subsets)
    best = max(tables, key=lambda table: prior @ table.diagonal())
    assert worst_ratio(best) <= math.exp(epsilon) * (1 + 1e-12)
    for label in range(-1, 5):
        y, priors = np.full((DRAWS, 1), label), np.tile(prior, (DRAWS, 1, 1))
        assert follows(
            randomizers.response_with_prior(y, priors, np.full((DRAWS, 1), epsilon), rng), best[label]
        )


@pytest.mark.parametrize("label", [-1, 0])
def test_alibis_evidence_is_that_of_laplace_noise(label):
    epsilon = 1.5
    evidence = randomizers.laplace_evidence(
        np.full((DRAWS, 1), label), 3, np.array(epsilon), SecureRandom(0)
    )[:, 0]
    # It is a log-likelihood, so this is the worst ratio between two labels.
    assert np.ptp(evidence) <= epsilon and np.ptp(evidence) == pytest.approx(epsilon)
    grid = np.arange(-5000, 5000)
    for column, seen in enumerate(evidence.T):
        mass = np.exp(-np.abs(grid - 64 * (column == label)) * epsilon / 128)
        probabilities = np.bincount(grid.clip(0, 64), mass) / mass.sum()
        assert follows(np.rint((seen / epsilon + 0.5) * 64).astype(int), probabilities)


def test_a_groups_prior_is_a_histogram_with_laplace_noise():
    groups, epsilon = 4000, 1.0
    y, group = np.tile([0] * 40 + [1] * 40 + [-1], groups)[:, None], np.arange(groups).repeat(81)
    prior = randomizers.group_priors(y, group, 2, epsilon, SecureRandom(0))[::81, 0]
    # The two counts are equal where their noises are.
    mass = np.exp(-np.abs(np.arange(-200, 201)) * epsilon / 2)
    ties = int((prior[:, 0] == prior[:, 1]).sum())
    assert binomtest(ties, groups, ((mass / mass.sum()) ** 2).sum()).pvalue > FALSE_ALARM


def test_gaussian_noise_lies_on_a_grid_that_the_value_does_not_move():
    noised = SecureRandom(0).noised(np.full(DRAWS, 0.3137), 2.0)
    assert np.array_equal(noised * 8, np.rint(noised * 8)) and not np.signbit(noised[noised == 0]).any()
    smoothed = noised + np.random.default_rng(0).uniform(-1 / 16, 1 / 16, DRAWS)
    assert kstest(smoothed, "norm", (0.3137, 2.0)).pvalue > FALSE_ALARM


@pytest.fixture
def fitted(monkeypatch):
    """What each method hands to its training: the rows, and their released labels."""
    calls = []
    monkeypatch.setattr(RR, "_fit", lambda self, task, rows, released: calls.append((rows, released.numpy())))
    return calls


def test_a_persons_epsilon_is_split_among_their_rows_and_heads(task_of, fitted):
    person = np.concatenate([np.arange(3000), np.arange(3000, 4000).repeat(4)])
    task = task_of(
        nn.Linear(1, 2), np.zeros((7000, 1)), np.ones((7000, 2)), epsilon=3, person=person, rows_per_person=3
    )
    assert RR().train(task).delta == 0
    ((rows, released),) = fitted
    assert len(set(rows)) == len(rows) == 6000 and np.bincount(person[rows]).max() == 3
    for alone, each in ((True, 3 / 2), (False, 3 / 6)):
        seen = released[(person[rows] < 3000) == alone].argmax(2)
        assert follows(seen, response_table([0, 1], 2, each)[1])


@pytest.mark.parametrize(
    "method", [RR(), DebiasedRR(), RRWithPrior(clusters=2), TwoStages(), Alibi()], ids=repr
)
def test_no_person_pays_more_than_epsilon(task_of, fitted, monkeypatch, rng, method):
    """Each label holds its row's number here, so that every use of it can be booked to its person."""
    person = np.arange(20).repeat(rng.integers(1, 5, 20))
    rows, paid = len(person), np.zeros(20)
    task = task_of(
        nn.Linear(2, 3), rng.normal(size=(rows, 2)), np.ones((rows, 3)), person=person, rows_per_person=3
    )
    task.own.y[:] = torch.arange(rows)[:, None]

    def booked(release):
        def wrapper(y, *given):
            np.add.at(paid, person[y], np.broadcast_to(given[-2], y.shape))
            return release(y % 2, *given)

        return wrapper

    for name in ("randomized_response", "response_with_prior", "laplace_evidence", "group_priors"):
        monkeypatch.setattr(noisy_labels.randomizers, name, booked(getattr(randomizers, name)))
    assert method.train(task).epsilon == 1
    assert paid.max() == pytest.approx(1) and paid.min() > 0.5


def test_the_debiased_loss_is_unbiased(task_of, fitted):
    """The loss is linear in the released vector, whose mean over RR's outputs must be the true one-hot."""
    DebiasedRR().train(task_of(nn.Linear(1, 4), np.zeros((400, 1)), np.full(400, 2), epsilon=0.7))
    released = fitted[0][1][:, 0]
    by_output = np.array([released[released.argmax(1) == output][0] for output in range(4)])
    assert np.allclose(response_table([0, 1, 2, 3], 4, 0.7)[:4] @ by_output, np.eye(4), atol=1e-5)
    assert follows(released.argmax(1), response_table([0, 1, 2, 3], 4, 0.7)[2])
