"""How often the noise overturns what a share of the teachers agree on, worked out and not sampled.

On a label by itself, that share says yes and the others no. Among classes, or Powerset's sets of labels, that
share picks one, all the others pick one rival, and every further class is empty. A tie counts as a flip.
"""

import math
from dataclasses import dataclass

import numpy as np

from capc.mechanisms import ClippedBinary, Mechanism, PerLabel
from capc.mechanisms.confident import Confident
from capc.privacy.noise import Noise
from capc.privacy.spread import Spread, spread

POSITIVES = 3
"""How many labels a ballot says yes to, unless the user knows better. It matters under clipping alone."""


@dataclass(frozen=True, kw_only=True)
class Flips:
    agreement: float
    flipped: float
    """The chance of an answer other than the one agreed on."""
    abstained: float


def flips(
    mechanism: Mechanism, labels: int, teachers: int, agreement: float, positives: int = POSITIVES
) -> Flips:
    counts = agreed_counts(mechanism, labels, teachers, agreement, positives)
    noise, answered = _spread(mechanism, mechanism.noise), 1.0
    threshold = mechanism.threshold
    if isinstance(mechanism, Confident):
        short = math.ceil(threshold) - mechanism.largest(counts, teachers).item()
        answered, threshold = float(_spread(mechanism, mechanism.test_noise).at_least(short)), 0
    lead = math.ceil(threshold * mechanism.vote_size)
    if isinstance(mechanism, PerLabel):
        right, wrong = _label(noise, int(counts[0]), teachers * mechanism.vote_size, lead)
    else:
        right, wrong = _plurality(noise, counts, lead)
    abstained = max(0.0, 1 - right - wrong) if lead else 1 - answered
    return Flips(agreement=agreement, flipped=answered * wrong, abstained=abstained)


def agreed_counts(
    mechanism: Mechanism, labels: int, teachers: int, agreement: float, positives: int = POSITIVES
) -> np.ndarray:
    """The true counts: one label's yes count, or every class's with the agreed one last."""
    agreeing = round(agreement * teachers)
    if isinstance(mechanism, PerLabel):
        return np.array([math.floor(agreeing * yes_weight(mechanism, min(positives, labels)))])
    counts = np.zeros(mechanism.cells(labels), np.int64)
    counts[-2:] = teachers - agreeing, agreeing
    return counts


def yes_weight(mechanism: Mechanism, positives: int) -> float:
    """What a yes adds to its count, on a ballot with so many."""
    if not isinstance(mechanism, ClippedBinary):
        return mechanism.vote_size
    # Teachers rank their positives differently, so each is kept on an equal share of the ballots.
    return min(1.0, mechanism.tau / positives) if mechanism.clip == "top" else mechanism.yes_size(positives)


def _spread(mechanism: Mechanism, noise: Noise) -> Spread:
    return spread(*mechanism.draws(noise))


def _label(noise: Spread, yes: int, total: int, lead: int) -> tuple[float, float]:
    """The chances of a yes and of a no."""
    least_yes = -(-(total + max(lead, 1)) // 2)
    return float(noise.at_least(least_yes - yes)), float(noise.at_most((total - lead) // 2 - yes))


def _plurality(noise: Spread, counts: np.ndarray, lead: int) -> tuple[float, float]:
    """The chances that the last class is the answer, and that another is."""
    rival, agreed, empty = int(counts[-2]), int(counts[-1]), len(counts) - 2

    def wins(own: int, others: list[int], empty: int) -> float:
        most = own + noise.values - max(lead, 1)
        behind = math.prod(
            (noise.at_most(most - other) for other in others), start=noise.at_most(most) ** empty
        )
        return min(1.0, float(noise.masses @ behind))

    right = wins(agreed, [rival], empty)
    if not lead:
        return right, 1 - right
    by_empty = empty * wins(0, [agreed, rival], empty - 1) if empty else 0.0
    return right, wins(rival, [agreed], empty) + by_empty
