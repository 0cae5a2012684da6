"""Teachers that are any Python callable. They can vote only on queries that are public."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from capc.errors import InputError
from capc.models.fixed_point import probes

log = logging.getLogger("capc")


@dataclass(frozen=True, repr=False)
class CallableTeacher:
    """Wraps a function from rows to logits, to yes and no, or to class indices."""

    function: Callable[[np.ndarray], Any]
    input_shape: tuple[int, ...]
    labels: int

    def __len__(self) -> int:
        return 1

    def check(self, input_bound: float) -> None:
        """On the owner's host, with made-up inputs, before any query."""
        try:
            logits = self._logits(probes(self.input_shape, input_bound))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"a teacher fails on inputs of the shape {self.input_shape}: {error}") from None
        if ((logits >= 0) & (logits <= 1)).all() and (logits % 1).any():
            raise InputError(
                "a teacher seems to give probabilities, and would vote yes on everything; "
                "subtract 0.5, or pass its predict or decision_function"
            )

    def logits(self, x: np.ndarray) -> np.ndarray:
        """(1, rows, labels). A failure depends on private records, so only the owner may learn of it."""
        try:
            if len(x):
                return self._logits(np.array(x, np.float32).reshape(len(x), *self.input_shape))[None]
        except Exception as error:
            log.warning("a teacher failed with %s, and votes at random", type(error).__name__)
        return np.random.default_rng().normal(size=(1, len(x), self.labels))

    def _logits(self, x: np.ndarray) -> np.ndarray:
        output = np.asarray(self.function(x), np.float64)
        if output.shape == (len(x),):
            if self.labels == 1:
                output = output[:, None]
            elif np.isin(output, np.arange(self.labels)).all():
                output = np.eye(self.labels)[output.astype(int)]
        if output.shape != (len(x), self.labels) or np.isnan(output).any():
            raise InputError(
                f"a teacher gives an array of the shape {output.shape} for {len(x)} rows; it must give "
                f"{self.labels} numbers for each row (positive for yes, and no NaN), or one class index"
            )
        return output
