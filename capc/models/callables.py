"""Teachers that are any Python callable. They can vote only on queries that are public."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from capc.errors import InputError
from capc.models.fixed_point import probes

log = logging.getLogger("capc")
_MAX_CODES = 30


@dataclass(frozen=True, repr=False)
class CallableTeacher:
    """Wraps a function from rows to logits, to yes and no, or to classes."""

    function: Callable[[np.ndarray], Any]
    input_shape: tuple[int, ...]
    labels: tuple[str, ...]

    def __len__(self) -> int:
        return 1

    def check(self, input_bound: float) -> bool:
        """On the owner's host, with made-up inputs of every size, before any query.

        The result says whether its logits are a log-softmax, which has an order but no yes or no.
        """
        try:
            logits = self._logits(
                np.concatenate([probes(self.input_shape, input_bound / 4**i) for i in range(6)])
            )
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"a teacher fails on inputs of the shape {self.input_shape}: {error}") from None
        if _like_probabilities(logits):
            raise InputError(
                "a teacher seems to give probabilities, and would vote yes on everything; "
                "subtract 0.5, or pass its predict or decision_function"
            )
        if any(map(_like_codes, logits.T)):
            raise InputError(
                "a teacher seems to give class codes, such as 1 and 2, and each one above 0 would be a yes; "
                "make it give 1 for yes and 0 for no"
            )
        return len(self.labels) > 1 and bool(np.allclose(np.logaddexp.reduce(logits, axis=1), 0, atol=1e-4))

    def logits(self, x: np.ndarray) -> np.ndarray:
        """(1, rows, labels). A failure depends on private records, so only the owner may learn of it."""
        try:
            if len(x):
                return self._logits(np.array(x, np.float32).reshape(len(x), *self.input_shape))[None]
        except Exception as error:
            log.warning("a teacher failed with %s, and votes at random", type(error).__name__)
        return np.random.default_rng().normal(size=(1, len(x), len(self.labels)))

    def _logits(self, x: np.ndarray) -> np.ndarray:
        output, count = np.asarray(self.function(x)), len(self.labels)
        if output.shape == (len(x),):
            output = output[:, None] if count == 1 else np.eye(count)[self._classes(output)]
        if output.shape != (len(x), count) or np.isnan(output.astype(np.float64)).any():
            raise InputError(
                f"a teacher gives an array of the shape {output.shape} for {len(x)} rows; it must give "
                f"{count} numbers for each row (positive for yes, and no NaN), or one class"
            )
        return output.astype(np.float64)

    def _classes(self, output: np.ndarray) -> list[int]:
        """A class is a label's name. It is an index only where no name could be mistaken for one."""
        known = {name: index for index, name in enumerate(self.labels)}
        if not any(name.isdecimal() for name in known):
            known |= {str(index): index for index in range(len(self.labels))}
        names = [value if isinstance(value, str) else f"{value:.15g}" for value in output.tolist()]
        if not known.keys() >= set(names):
            raise InputError("a teacher gives a class that is not among the labels, by name or by index")
        return [known[name] for name in names]


def _like_probabilities(logits: np.ndarray) -> bool:
    return bool(((logits >= 0) & (logits <= 1)).all() and (logits % 1).any())


def _like_codes(logits: np.ndarray) -> bool:
    """A few whole numbers, of which two or more would mean yes and none is negative."""
    values = np.unique(logits)
    return bool(values[0] >= 0 and 2 <= (values > 0).sum() <= _MAX_CODES and (values == values.round()).all())
