"""The plaintext twins of the secure operations: one party that holds every value in the clear."""

from collections.abc import Coroutine
from typing import Any, TypeVar

import numpy as np

from capc.mpc.shared import Shared

T = TypeVar("T")


class ClearOperations:
    async def positive(self, x: Shared) -> Shared:
        return x.holding((x.words > 0).astype(np.int64))


def run_now(steps: Coroutine[Any, Any, T]) -> T:
    """Run steps that never wait for anyone, so they need no event loop."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value
    raise RuntimeError("a plaintext step waited for a message")
