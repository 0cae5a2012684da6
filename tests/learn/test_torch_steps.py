"""The public steps, given a plain torch module or a network's student."""

import copy

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import capc
from capc.learn.learner import NetworkLearner
from capc.learn.networks.architectures import logistic
from capc.learn.networks.supervised import fit, seeded
from capc.mechanisms import Answer, Binary, GNMax


@pytest.fixture
def module():
    with seeded(0):
        return nn.Sequential(nn.Dropout(0.1), nn.Linear(12, 3))


def logits(module, x):
    return copy.deepcopy(module).cpu().eval()(torch.tensor(x)).detach().numpy()


def true_answer(world, x):
    labels = x @ world.weights > 0
    return Answer(labels, np.ones(labels.shape, bool), None, 100, Binary(sigma=1))


def test_a_plain_module_goes_through_every_step_and_stays_as_it_was(world, module):
    pool, test = world.records(400, seed=1).x, world.records(1000, seed=2)
    first = logits(module, test.x)
    queries = capc.choose_queries(pool, 300, strategy="margin", student=module)
    assert set(queries.rows) == set(np.abs(logits(module, pool)).min(axis=1).argsort()[:300])

    answer = true_answer(world, queries.x)
    after, guessed = capc.retrain(module, queries, answer), capc.control(module, queries, [answer])
    aucs = [roc_auc_score(test.y, logits(each, test.x)) for each in (module, after, guessed)]
    assert capc.evaluate(module, test).auc == pytest.approx(aucs[0], abs=1e-4)
    gain = capc.gain_interval(module, after, test)
    assert gain.mean == pytest.approx(aucs[1] - aucs[0], abs=1e-4)
    assert gain.low > 0.1 > abs(aucs[2] - aucs[0])
    assert module.training and np.array_equal(logits(module, test.x), first)


def test_a_plain_module_learns_classes(world, module):
    x = world.records(300, seed=1).x
    classes = x[:, :3].argmax(axis=1)
    after = capc.retrain(module, x, Answer(classes, np.ones(300, bool), None, 100, GNMax(sigma=1)))
    assert (logits(after, x).argmax(axis=1) == classes).mean() > 0.9
    top = np.sort(logits(after, x), axis=1)
    asked = capc.choose_queries(x, 1, strategy="margin", student=after, single_label=True)
    assert asked.rows[0] == (top[:, -1] - top[:, -2]).argmin()


def test_a_networks_student_retrains_on_its_own_records_too(world):
    own, pool, test = world.records(20, seed=0), world.records(300, seed=1).x, world.records(1000, seed=2)
    learner = NetworkLearner(logistic, fit, (12,), 3)
    alone = learner.alone(own, pool)
    probes = capc.choose_queries(pool, 300, ask="probes", student=alone)
    answer = true_answer(world, probes.x)
    after = capc.retrain(alone, probes, answer)
    assert np.array_equal(after.scores(test.x), learner.taught(own, pool, probes.x, [answer]).scores(test.x))
    assert capc.gain_interval(capc.control(alone, probes, answer), after, test).low > 0


@pytest.mark.parametrize(
    ("model", "rows", "cause"),
    [
        (nn.Linear(11, 3), 9, "flat rows of 12"),
        (nn.Linear(12, 2), 9, "one for each label"),
        (nn.Linear(12, 3), 8, "these 8 queries"),
        ("model", 9, "cannot retrain a str"),
    ],
)
def test_what_does_not_fit_is_refused(world, model, rows, cause):
    x = world.records(9, seed=1).x
    with pytest.raises(capc.InputError, match=cause):
        capc.retrain(model, x[:rows], true_answer(world, x))
