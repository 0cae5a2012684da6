"""The cost of Gaussian steps on Poisson samples of people, as in DP-SGD, by dp-accounting's PLD accountant.

A step adds noise of deviation z to a sum in which each person, sampled at rate q, has a vector of norm at
most 1. For "replace", dp-accounting prices (1 − q)·N(0) + q·N(1) against (1 − q)·N(0) + q·N(−1). That is
the worst case for any two such vectors: if an event has probability Φ(t) without the person, it has
between Φ(t − 1/z) and Φ(t + 1/z) with them (Neyman–Pearson), and a half-line attains both at once. An
absent person is the vector 0, so the figure also covers adding or removing one, provided that the rate,
the number of steps and the sum's divisor are public. "add-remove" covers only that, as most papers do.

The schedule must be fixed beforehand: composing PLDs is not valid for a budget stop.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from numbers import Integral, Real
from typing import Literal

import dp_accounting as dp
from scipy.optimize import brentq

from capc.errors import InputError

Adjacency = Literal["replace", "add-remove"]

# How far a neighbour can move the sum.
_SHIFTS = {"replace": 2, "add-remove": 1}
# Each distinct multiplier needs a distribution of its own.
LEVELS = 8
# Below this, a step's privacy loss overflows when exponentiated.
_MIN_MULTIPLIER = 0.05
_TOLERANCE = 1e-3


def schedule(first: float, steps: int, decay: float = 1.0) -> list[float]:
    """The multiplier of each of so many `steps`: a geometric staircase from `first` to `decay` times it."""
    if not (isinstance(steps, Integral) and steps >= 1):
        raise InputError(f"steps must be a whole number of at least 1; got {steps!r}")
    _check_range("the noise decay", decay, 0.1, 1)
    levels = min(LEVELS, steps)
    return [first * decay ** (step * levels // steps / max(levels - 1, 1)) for step in range(steps)]


def epsilon_of(
    multipliers: Sequence[float], rate: float, delta: float, adjacency: Adjacency = "replace"
) -> float:
    """An upper bound on the ε of a run of Poisson-sampled Gaussian steps.

    Args:
        multipliers: The noise of each step, over the clipping norm; `[z] * steps` for constant noise.
        rate: The probability that a person is in a step's sample.
        delta: The δ at which ε holds.
        adjacency: Whether neighbours "replace" one person's contribution, or "add-remove" it.
    """
    _check(rate, delta, adjacency)
    levels = Counter(multipliers)
    for multiplier in levels:
        _check_range("a noise multiplier", multiplier, _MIN_MULTIPLIER, 1e9)
    return _epsilon(tuple(sorted(levels.items())), rate, delta, adjacency) if levels else 0.0


@cache
def least_multiplier(
    epsilon: float,
    delta: float,
    rate: float,
    steps: int,
    adjacency: Adjacency = "replace",
    decay: float = 1.0,
) -> float:
    """The least first multiplier, to about 0.2%, whose `schedule` costs at most `epsilon`.

    `steps` and `decay` are as in `schedule`, and `delta`, `rate` and `adjacency` as in `epsilon_of`.
    """
    _check_range("epsilon", epsilon, 0.001, 100)
    _check(rate, delta, adjacency)
    shape = schedule(1.0, steps, decay)

    def excess(log_first: float) -> float:
        return epsilon_of(schedule(math.exp(log_first), steps, decay), rate, delta, adjacency) - epsilon

    # Many steps act like one Gaussian, which gives a close first guess.
    shift = _SHIFTS[adjacency] * rate * math.sqrt(sum(z**-2 for z in shape))
    guess = shift * dp.get_sigma_gaussian(epsilon, delta)
    floor = math.log(_MIN_MULTIPLIER / shape[-1]) + _TOLERANCE
    low = high = math.log(max(guess, 0.5 / shape[-1]))
    while excess(high) > 0:
        low, high = high, high + 0.25
    while excess(low) <= 0:
        if low == floor:
            return math.exp(floor)
        low, high = max(low - 0.25, floor), low
    found = brentq(excess, low, high, xtol=_TOLERANCE)
    while excess(found) > 0:
        found += _TOLERANCE
    return math.exp(found)


@cache
def _epsilon(levels: tuple[tuple[float, int], ...], rate: float, delta: float, adjacency: str) -> float:
    relations = dp.NeighboringRelation
    accountant = dp.pld.PLDAccountant(
        relations.REPLACE_ONE if adjacency == "replace" else relations.ADD_OR_REMOVE_ONE,
        value_discretization_interval=_interval(levels, _SHIFTS[adjacency] * rate),
    )
    for multiplier, steps in levels:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier)), steps)
    return float(accountant.get_epsilon(delta))


def _interval(levels: tuple[tuple[float, int], ...], mean_shift: float) -> float:
    """The grid for privacy losses. The accountant rounds pessimistically, so any grid gives a bound.

    A tight one must be fine beside a step's typical loss: the default is 60% over at ε = 0.008 and
    needlessly slow at ε = 20.
    """
    variance = sum(steps * math.expm1(z**-2) for z, steps in levels) / sum(steps for _, steps in levels)
    fine = min(mean_shift * math.sqrt(variance) / 15, 0.02)
    # The largest losses grow as 1/z², and the grid must reach them.
    return max(fine, 2e-4 / min(z for z, _ in levels) ** 2)


def _check(rate: float, delta: float, adjacency: str) -> None:
    _check_range("the sampling rate", rate, 1e-6, 1)
    # The accountant's Fourier transforms are good to about 1e-15 a grid point.
    _check_range("delta", delta, 1e-10, 0.5)
    if adjacency not in _SHIFTS:
        raise InputError(f"adjacency must be {' or '.join(_SHIFTS)}; got {adjacency!r}")


def _check_range(name: str, value: float, least: float, most: float) -> None:
    if not (isinstance(value, Real) and least <= value <= most):
        raise InputError(f"{name} must be a number from {least:g} to {most:g}; got {value!r}")
