"""Newton's method on noisy gradients, with the weights shrunk by what the noise leaves unknown."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from capc.learn.bayes.predictor import Predictor
from capc.learn.gradients.frame import SCORE_VARIANCE, Survey
from capc.learn.gradients.measurement import score_variances
from capc.sums.asking import Sums
from capc.sums.gradient import Gradient

STEPS = 16
CLIP = 0.5
RARE = 0.5
POWER = 1.0
RATE = 3.0
CURV = 1.0
TRUST = 1.0
MOMENTUM = 0.0
SIZES = SCORE_VARIANCE * np.geomspace(0.03, 300, 25)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    question: Gradient
    weights: np.ndarray
    at: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    noise: float


def descend(sums: Sums, survey: Survey, rho: float, *, single_label: bool, tick: Callable[[], None]) -> Fit:
    inputs, labels = sums.widths
    spread = np.sqrt(survey.prevalence * (1 - survey.prevalence))
    emphasis = spread ** (-2 * RARE)
    emphasis /= CLIP * np.linalg.norm(emphasis * spread)
    constant = float(np.sqrt(2 * survey.counts @ survey.variances**2).clip(0.15, 0.7))
    weights = np.zeros((inputs + 1, labels))
    weights[-1] = (np.log(survey.prevalence) if single_label else logit(survey.prevalence)) / constant
    variances, prior = survey.variances[:, None], survey.prior[:, None]
    counts = survey.counts
    shares = np.arange(1.0, STEPS + 1) ** POWER
    shares /= shares.sum()
    at, pull, seen = np.zeros_like(weights), np.zeros_like(weights), 0.0
    guess = survey.people * emphasis * spread**2
    curvature, size, velocity = guess, np.full(labels, SCORE_VARIANCE), 0.0
    for step, share in enumerate(shares):
        question = Gradient(
            **vars(survey.frame),
            constant=constant,
            weights=weights,
            hidden_in=np.zeros((inputs + 1, 0)),
            hidden_out=np.zeros((0, labels)),
            emphasis=emphasis,
            single_label=single_label,
        )
        found = sums.ask(question, share * rho)
        tick()
        bend, gradient = found.parts[0].ravel() / Gradient.CURVATURE, found.parts[1]
        seen += share
        new = min(1, 1.5 * share / seen)
        at, pull = at + new * (weights - at), pull + new * (gradient - pull)
        noise = found.deviation**2 * new**2 + (0 if step == 0 else noise * (1 - new) ** 2)
        bent = bend if step == 0 else bent + new * (bend - bent)
        error = noise / Gradient.CURVATURE**2
        level = max((bent @ guess) / (guess @ guess), np.sqrt(error / (guess @ guess)))
        trust = 1 / (1 + error / (0.4 * level * guess) ** 2)
        curvature = CURV * np.maximum(trust * bent + (1 - trust) * level * guess, np.sqrt(error) / 2)
        if single_label:
            curvature = curvature * labels / max(labels - 1, 1)
        slope = curvature * variances
        sampling = 0.5 * emphasis * slope
        measured = slope * survey.split(at[:-1]) - survey.split(pull[:-1])
        size = score_variances(measured, slope**2 * prior, noise + sampling, counts)
        final = found.deviation**2 * share
        ridge = (final + sampling) / (slope * prior * size)
        rate = min(1, RATE / (step + 2))
        change = (survey.split(gradient[:-1]) + ridge * survey.split(weights[:-1])) / (
            slope + curvature * survey.doubt[:, None] + ridge
        )
        change = np.vstack([survey.join(change), gradient[-1] / (curvature * constant**2)])
        moved = np.sqrt(
            survey.variances @ np.square(survey.split(change[:-1])) + (constant * change[-1]) ** 2
        )
        velocity = MOMENTUM * velocity + change * np.minimum(rate, TRUST / (moved + 1e-12))
        weights = weights - velocity
    return Fit(question, weights, at, pull, curvature, noise)


def predictor(survey: Survey, fit: Fit) -> Predictor:
    return Predictor.linear(survey.frame.plain(fit.weights[:-1]), fit.weights[-1] * fit.question.constant)
