import numpy as np
import pytest
import torch

from capc.label_dp.secure_random import SecureRandom
from capc.label_dp.task import LabelledRows, TrainingTask, group_rows
from capc.privacy.accounting import Budget
from capc.progress import silent


@pytest.fixture(autouse=True)
def _small_and_repeatable(monkeypatch):
    monkeypatch.setenv("CAPC_DEVICE", "cpu")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def task_of():
    """A seeded task, as `train` would hand it to a method."""

    def make(model, x, y, *, epsilon=1.0, person=None, rows_per_person=None, adjacency="replace", seed=0):
        rng = SecureRandom(seed)
        own = LabelledRows.checked(model, np.asarray(x), y, "cpu")
        people = group_rows(person, len(x), rows_per_person, rng)
        return TrainingTask(model, own, people, None, Budget(epsilon, 1e-5), adjacency, rng, silent)

    return make
