from dataclasses import dataclass

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from capc.data.records import Records
from capc.learn.teachers.training import train_teachers
from capc.mechanisms import Answer, Binary


@dataclass(frozen=True)
class World:
    """Correlated features and logistic labels, one of them rare, whose true weights are known."""

    features: int = 12
    biases: tuple[float, ...] = (0.0, -1.0, -3.0)

    @property
    def weights(self):
        return np.random.default_rng(1).normal(0, 0.35, (self.features, len(self.biases)))

    def logits(self, x):
        return x @ self.weights + self.biases

    def records(self, rows, *, seed, rows_per_person=1):
        rng = np.random.default_rng([2, seed])
        x = (0.85 * rng.normal(size=(rows, self.features)) + 0.5 * rng.normal(size=(rows, 1))).clip(-4, 4)
        y = rng.logistic(size=(rows, len(self.biases))) < self.logits(x)
        return Records(x.astype(np.float32), y, np.arange(rows, dtype=np.uint64) // rows_per_person)

    def teachers(self, count=500, *, rows_each=16, model="linear"):
        records = self.records(count * rows_each, seed=99)
        return train_teachers(records, teachers=count, shard_size=rows_each, model=model)

    @staticmethod
    def vote(teachers, x, *, sigma, seed=0):
        """The Binary mechanism in the clear."""
        yes = (teachers.logits(x) > 0).sum(axis=0)
        labels = (
            yes + np.random.default_rng(seed).normal(0, sigma / np.sqrt(2), yes.shape) > len(teachers) / 2
        )
        return Answer(labels, np.ones(labels.shape, bool), None, len(teachers), Binary(sigma=sigma))


@pytest.fixture(scope="session")
def world():
    return World()


@pytest.fixture(scope="session")
def make_world():
    return World


@pytest.fixture(autouse=True)
def one_thread():
    # On matrices this small, BLAS threads only wait for each other.
    with threadpool_limits(1):
        yield
