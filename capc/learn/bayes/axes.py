"""The geometry of the querier's cases, as a tiny linear teacher meets it."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Axes:
    """The principal axes of the querier's cases, without those along which nothing varies."""

    vectors: np.ndarray
    variances: np.ndarray
    cases: int

    @classmethod
    def of(cls, cases: np.ndarray) -> Self:
        variances, vectors = np.linalg.eigh(covariance_of(cases))
        keep = variances > max(1e-3 * variances.mean(), 1e-12)
        return cls(vectors[:, keep], variances[keep], len(cases))

    def directions(self, x: np.ndarray) -> np.ndarray:
        """Each query as a teacher meets it: a unit vector, in axes where the teacher's error is round."""
        stretched = x @ self.vectors * np.sqrt(self.variances)
        return stretched / np.linalg.norm(stretched, axis=1, keepdims=True).clip(1e-12)

    def loadings(self, relevance: np.ndarray) -> np.ndarray:
        """How weights of variance `relevance`, one for each feature, load on the whitened axes."""
        return np.sqrt(relevance)[:, None] * self.vectors * np.sqrt(self.variances)

    def whitened(self, weights: np.ndarray) -> np.ndarray:
        """Weights (features, labels) in axes where the cases have unit variance."""
        return np.sqrt(self.variances)[:, None] * (self.vectors.T @ weights)


def covariance_of(cases: np.ndarray) -> np.ndarray:
    return np.atleast_2d(np.cov(cases, rowvar=False, bias=True))
