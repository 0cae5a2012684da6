import functools
import inspect

import numpy as np
import pytest
from hypothesis import settings

from capc.net import loop

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_collection_modifyitems(items):
    """Async tests run on capc's own event loop, since gRPC wants one for the process."""

    def blocking(test):
        return functools.wraps(test)(lambda **fixtures: loop.run(test(**fixtures)))

    for item in items:
        if inspect.iscoroutinefunction(item.obj):
            item.obj = blocking(item.obj)
