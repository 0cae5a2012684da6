"""Newton's method on noisy gradients, with the weights shrunk by what the noise leaves unknown."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import logit

from capc.learn.gradients.frame import Survey
from capc.learn.gradients.measurement import SAMPLING, Measurement, score_variances
from capc.sums.asking import NoisySum, Sums
from capc.sums.gradient import Gradient

STEPS = 16
_CLIP, _MOST_ROOM = 0.42, 20.0
"""The clipping norm where noise and sampling err alike, against a typical gradient's before any training."""
_RATE, _LAST_RATE = 3.0, 0.6
_FORGETTING = 1.5
"""Early gradients were taken far from the answer, so they count for less than their part of the budget."""
_LONGEST_STEP = 1.0
"""In standard deviations of the logits. Further off, the curvature is another."""
_OVERSHOT = -0.6
"""The cosine between two steps in a row."""


def first_question(survey: Survey, room: float, *, single_label: bool) -> Gradient:
    """At the model that knows only the prevalences. Every label has an equal part of the clipping norm."""
    prevalence, inputs, labels = survey.prevalence, len(survey.frame.scale), len(survey.prevalence)
    # The bias is one more direction, as long as the others.
    constant = float(np.sqrt(survey.counts @ survey.variances**2).clip(0.15, 0.7))
    weights = np.zeros((inputs + 1, labels))
    weights[-1] = (np.log(prevalence) if single_label else logit(prevalence)) / constant
    return Gradient(
        **survey.frame.padded(),
        constant=constant,
        weights=weights,
        hidden_in=np.zeros((inputs + 1, 0)),
        hidden_out=np.zeros((0, labels)),
        emphasis=1 / (_CLIP * room * np.sqrt(labels * prevalence * (1 - prevalence))),
        single_label=single_label,
    )


def descend(
    sums: Sums, survey: Survey, rho: float, *, single_label: bool, steps: int, tick: Callable[[], None]
) -> tuple[Gradient, Measurement]:
    """The linear model, as the question that would come next, and how surely it is known."""
    # Clipping biases the answer and long steps leave noise in it, so less noise allows for more of both.
    room = float(np.clip(survey.noisiness(sums.deviation(rho)) ** -0.125, 0.8, _MOST_ROOM))
    question = first_question(survey, room, single_label=single_label)
    means, newton = _Means(), _Newton(survey, question, sums.deviation(rho) ** 2)
    for step in range(1, steps + 1):
        found = sums.ask(question, rho * 2 * step / (steps * (steps + 1)))
        means.add(question.weights, found, min(1, _FORGETTING * 2 / (step + 1)))
        rate = min(1, _RATE * max(room, 1) / (step + 1), _LAST_RATE * steps / step)
        question = replace(question, weights=newton.step(question.weights, found.parts[1], means, rate))
        tick()
    return question, Measurement(
        survey.frame,
        survey.variances,
        means.at[:-1],
        means.gradient[:-1],
        # Its floor grows with the noise, which must not pass for more people than there are.
        np.minimum(newton.curvature(means), survey.people * question.emphasis / (2 if single_label else 4)),
        question.emphasis,
        np.array([means.noise]),
    )


class _Means:
    """Of the steps so far. Where the gradient is linear in the weights, they hold all that the steps told."""

    def __init__(self) -> None:
        self.at = self.gradient = self.curvature = np.zeros(1)
        self.noise = 0.0

    def add(self, weights: np.ndarray, found: NoisySum, share: float) -> None:
        self.at = self.at + share * (weights - self.at)
        self.gradient = self.gradient + share * (found.parts[1] - self.gradient)
        self.curvature = self.curvature + share * (
            found.parts[0].ravel() / Gradient.CURVATURE - self.curvature
        )
        self.noise = (1 - share) ** 2 * self.noise + (share * found.deviation) ** 2


class _Newton:
    """It takes each label's Hessian to be its curvature times the inputs' moments."""

    def __init__(self, survey: Survey, question: Gradient, final_noise: float) -> None:
        self._survey, self._question, self._final_noise = survey, question, final_noise
        self._variances = np.r_[survey.variances, question.constant**2][:, None]
        self._gain, self._last = np.ones(len(survey.prevalence)), np.zeros(1)

    def curvature(self, means: _Means) -> np.ndarray:
        """Each label's own, so far as the noise lets it differ from what its prevalence suggests."""
        prevalence, error = self._survey.prevalence, means.noise / Gradient.CURVATURE**2
        usual = self._question.emphasis * prevalence * (1 - prevalence)
        usual *= max(means.curvature @ usual, np.sqrt(error * usual @ usual)) / (usual @ usual)
        trust = 1 / (1 + error / (0.4 * usual) ** 2)
        found = np.maximum(usual + trust * (means.curvature - usual), np.sqrt(error) / 2 + 1e-6 * usual)
        # A softmax's classes push against each other.
        return np.asarray(found * len(found) / (len(found) - 1) if self._question.single_label else found)

    def step(self, weights: np.ndarray, gradient: np.ndarray, means: _Means, rate: float) -> np.ndarray:
        survey, curvature = self._survey, self.curvature(means)
        slope, prior = curvature * survey.variances[:, None], survey.prior[:, None]
        sampling = 2 * SAMPLING * self._question.emphasis * slope
        measured = slope * survey.split(means.at[:-1]) - survey.split(means.gradient[:-1])
        sizes = score_variances(measured, slope**2 * prior, means.noise + sampling, survey.counts)
        # With this penalty the steps settle at the posterior mean, given the noise of the whole job.
        ridge = (self._final_noise + sampling) / (slope * prior * sizes)
        pull = survey.split(gradient[:-1]) + ridge * survey.split(weights[:-1])
        change = survey.join(pull / (slope + curvature * survey.doubt[:, None] + ridge))
        bias = gradient[-1] / (curvature * self._variances[-1])

        moves = np.vstack([survey.split(change), bias]) * np.sqrt(self._variances)
        length = np.linalg.norm(moves, axis=0) + 1e-12
        overshot = (moves / length * self._last).sum(axis=0) < _OVERSHOT
        self._gain, self._last = (
            np.where(overshot, 0.6 * self._gain, np.minimum(1, 1.1 * self._gain)),
            moves / length,
        )
        return np.asarray(
            weights - np.vstack([change, bias]) * np.minimum(rate * self._gain, _LONGEST_STEP / length)
        )
