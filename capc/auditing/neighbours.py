"""The audit's neighbouring sets of teachers, and the test that tells each pair apart.

All teachers but the last are the same on both sides, and bring the counts to the edge of a decision. The last
one changes its ballot by the whole sensitivity. Every test is fixed before any answer is seen.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from capc.mechanisms import Binary, ClippedBinary, GNMax, LNMax, Mechanism, Powerset

TEACHERS = 21
Logits = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    name: str
    mechanism: Mechanism
    others: Sequence[tuple[int, Logits]]
    """How many of the common teachers give which logits."""
    last: tuple[Logits, Logits]
    """The last teacher's logits on each side."""
    says_first: Callable[[np.ndarray], np.ndarray]
    """Which queries' labels point to the first side. Released scores have a test of their own."""

    @property
    def labels(self) -> int:
        return len(self.last[0])

    def logits(self, side: int) -> np.ndarray:
        """(teachers, labels)"""
        return np.array([logits for count, logits in self.others for _ in range(count)] + [self.last[side]])

    def having(self, what: str, **options: Any) -> "Case":
        return replace(self, name=f"{self.name}, {what}", mechanism=replace(self.mechanism, **options))


def cases(sigma: float) -> list[Case]:
    half = TEACHERS // 2

    def duel(name: str, mechanism: Mechanism, one: Logits, other: Logits, first: Logits | int) -> Case:
        """The last teacher breaks a tie between two ballots."""
        return Case(name, mechanism, [(half, one), (half, other)], (one, other), _starts_with(first))

    binary = duel("binary", Binary(sigma), (1,), (-1,), (1,))
    gnmax = duel("gnmax", GNMax(sigma), (1, -1), (-1, 1), 0)
    # Wherever there is a clip or a cap, the ballots have more positives than it allows.
    l2 = Case(
        "clipped l2",
        ClippedBinary(sigma, 1),
        # A ballot of three positives gives each 1/√3 of a vote, so these leave each label just short.
        [(17, (1, 1, 1)), (TEACHERS - 18, (-1, -1, -1))],
        ((1, -1, -1), (-1, 1, 1)),
        _starts_with((1, 0, 0)),
    )
    top = duel("clipped top", ClippedBinary(sigma, 1, "top"), (3, 2, 1), (2, 3, 1), (1, 0))
    lnmax = Case(
        "lnmax",
        LNMax(sigma),
        # The ratio nears its bound only in the tail, so class 0 is behind on both sides.
        [(half - 2, (1, -1)), (half + 2, (-1, 1))],
        ((1, -1), (-1, 1)),
        _starts_with(0),
    )
    powerset = duel("powerset", Powerset(sigma), (1, -1), (-1, 1), (1, 0))
    return [
        binary,
        binary.having("threshold", threshold=sigma),
        duel("binary", Binary(sigma), (1, 1), (-1, -1), (1, 1)).having("scores", release="scores"),
        l2,
        top,
        l2.having("scores", release="scores"),
        powerset,
        duel("powerset capped", Powerset(sigma, 1), (2, 1), (1, 2), (1, 0)),
        powerset.having("scores", release="scores"),
        gnmax,
        gnmax.having("threshold", threshold=sigma),
        gnmax.having("scores", release="scores"),
        lnmax,
        lnmax.having("scores", release="scores"),
    ]


def _starts_with(first: Logits | int) -> Callable[[np.ndarray], np.ndarray]:
    wanted = np.atleast_1d(first)
    return lambda labels: (labels.reshape(len(labels), -1)[:, : len(wanted)] == wanted).all(1)


def scores_say_first(
    scores: np.ndarray, first: np.ndarray, second: np.ndarray, *, laplace: bool
) -> np.ndarray:
    """The likelihood-ratio test between two sets of true counts, on scores (queries, counts)."""
    step = first - second
    if laplace:
        # The ratio is at its largest once every count lies at or beyond the first side's.
        return ((scores - first) * step >= 0).all(1)
    return (scores - (first + second) / 2) @ step > 0
