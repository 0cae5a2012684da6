"""The querier's kind of model: a linear map, plus a hidden layer that corrects it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from capc.learn.settings import as_cases
from capc.models.ensemble import Ensemble


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """scores = x @ weights + bias + relu(x @ hidden_in + hidden_bias) @ hidden_out.

    A score is a label's log odds less its prevalence's, so `score > 0` is the balanced decision.
    A linear model has no hidden units.
    """

    weights: np.ndarray
    bias: np.ndarray
    hidden_in: np.ndarray
    hidden_bias: np.ndarray
    hidden_out: np.ndarray

    @classmethod
    def linear(cls, weights: np.ndarray, bias: np.ndarray) -> Self:
        features, labels = weights.shape
        return cls(weights, bias, np.zeros((features, 0)), np.zeros(0), np.zeros((0, labels)))

    @classmethod
    def blend(cls, predictors: Sequence[Self], shares: Sequence[float]) -> Self:
        """The one model whose scores are the weighted sum of these models' scores."""
        parts = [(p, share) for p, share in zip(predictors, shares, strict=True) if share]
        return cls(
            np.sum([share * p.weights for p, share in parts], axis=0),
            np.sum([share * p.bias for p, share in parts], axis=0),
            np.hstack([p.hidden_in for p, _ in parts]),
            np.hstack([p.hidden_bias for p, _ in parts]),
            np.vstack([share * p.hidden_out for p, share in parts]),
        )

    def scores(self, x: np.ndarray) -> np.ndarray:
        """One score for each case and label."""
        x = as_cases("the cases", x, len(self.weights))
        hidden = np.maximum(x @ self.hidden_in + self.hidden_bias, 0)
        return x @ self.weights + self.bias + hidden @ self.hidden_out

    @property
    def model(self) -> Ensemble:
        """The same function as a plain chain of layers, which can be saved."""
        if not self.hidden_bias.size:
            return Ensemble.dense([(self.weights.T[None], self.bias[None])])
        # The linear map passes through the hidden layer as z = relu(z) - relu(-z).
        labels = len(self.bias)
        first = np.hstack([self.hidden_in, self.weights, -self.weights])
        first_bias = np.hstack([self.hidden_bias, np.zeros(2 * labels)])
        last = np.vstack([self.hidden_out, np.eye(labels), -np.eye(labels)])
        return Ensemble.dense([(first.T[None], first_bias[None]), (last.T[None], self.bias[None])])
