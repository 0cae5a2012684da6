"""The plaintext twins of the secure operations: one party that holds every value in the clear."""

from collections.abc import Coroutine
from typing import Any, TypeVar

import numpy as np

from capc.mpc.shared import Shared, slots

T = TypeVar("T")


class ClearOperations:
    async def positive(self, x: Shared) -> Shared:
        return x.holding((x.words > 0).astype(np.int64))

    async def one_hot(self, index: Shared, size: int) -> Shared:
        return index.holding(np.equal.outer(np.arange(size), index.words % slots(size)).astype(np.int64))

    async def multiply(self, x: Shared, y: Shared) -> Shared:
        return x.holding(x.words * y.words)


def run_now(steps: Coroutine[Any, Any, T]) -> T:
    """Run steps that never wait for anyone, so they need no event loop."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value
    raise RuntimeError("a plaintext step waited for a message")
