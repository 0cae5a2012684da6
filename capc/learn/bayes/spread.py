"""How unsure each row of some weights is: a covariance over the labels, for every row.

Few labels get a whole matrix each. Many get a variance of their own and a few factors that they share, so
that memory and work grow with the labels, and not with their square.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from capc.learn.bayes.axes import principal

FACTORS = 32
MAX_WHOLE = 128
"""Labels. Up to here, one whole matrix that all rows share costs less than the records' own products."""


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """Row i is `scale[i] * (factors @ mixing[i] @ z)`, for a standard normal z. None is the identity."""

    scale: np.ndarray
    factors: np.ndarray | None = None
    mixing: np.ndarray | None = None

    def times(self, z: np.ndarray) -> np.ndarray:
        z = z if self.mixing is None else (self.mixing @ z[:, :, None])[:, :, 0]
        return self.scale * (z if self.factors is None else z @ self.factors.T)

    def pulled(self, pull: np.ndarray) -> np.ndarray:
        """From a gradient in the rows to that in z."""
        pull = self.scale * pull if self.factors is None else self.scale * pull @ self.factors
        return pull if self.mixing is None else (pull[:, None] @ self.mixing)[:, 0]

    def curvature(self, of_labels: np.ndarray) -> np.ndarray:
        """From a loss's curvature in each label to that in each entry of z."""
        weights = np.square(self.scale) * of_labels
        if self.factors is None:
            return weights
        if self.mixing is None:
            return weights @ np.square(self.factors)
        return (weighted_squares(self.factors, weights) @ self.mixing * self.mixing).sum(axis=1)

    @property
    def variances(self) -> np.ndarray:
        if self.factors is None:
            return np.square(self.scale)
        if self.mixing is None:
            return np.square(self.scale) * np.square(self.factors).sum(axis=1)
        return np.square(self.scale) * quadratic_forms(self.factors, self.mixing @ self.mixing.mT)


@dataclass(frozen=True, eq=False, repr=False)
class Spread:
    """The sum of independent terms."""

    terms: tuple[Term, ...]

    @classmethod
    def whole(cls, roots: np.ndarray) -> Self:
        """Row i has the covariance `roots[i] @ roots[i].T`."""
        return cls((Term(np.ones((len(roots), 1)), np.eye(roots.shape[1]), roots),))

    @classmethod
    def alike(cls, variances: np.ndarray, covariance: np.ndarray) -> Self:
        """Row i has the covariance `variances[i] * covariance`."""
        scale, own = np.sqrt(variances)[:, None], np.diag(covariance)
        if np.count_nonzero(covariance) == len(own):
            return cls((Term(scale * np.sqrt(own)),))
        if len(own) <= MAX_WHOLE:
            return cls((Term(scale, np.linalg.cholesky(covariance)),))
        own, factors = factored(covariance)
        return cls((Term(scale * np.sqrt(own)), Term(scale, factors)))

    @property
    def variances(self) -> np.ndarray:
        """(rows, labels)."""
        return np.sum([term.variances for term in self.terms], axis=0)

    def widened(self, variances: np.ndarray, covariance: np.ndarray) -> Self:
        """With `variances[i] * covariance` added to row i's."""
        first, *others = self.terms
        if first.mixing is not None and not others:
            return self.whole(
                np.linalg.cholesky(first.mixing @ first.mixing.mT + variances[:, None, None] * covariance)
            )
        terms = [*self.terms, *self.alike(variances, covariance).terms]
        own = np.sqrt(np.sum([term.variances for term in terms if term.factors is None], axis=0))
        return type(self)((Term(own), *(term for term in terms if term.factors is not None)))

    def scaled(self, factor: float) -> Self:
        """With every standard deviation multiplied by `factor`."""
        return type(self)(tuple(replace(term, scale=factor * term.scale) for term in self.terms))


def factored(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`own` and `factors`, where diag(own) + factors @ factors.T is near `covariance`, with its diagonal."""
    deviations = np.sqrt(np.diag(covariance))
    squares, vectors = principal(covariance / np.outer(deviations, deviations), FACTORS)
    values = np.sqrt(squares * len(covariance))
    # What every direction has is no factor's, as in probabilistic PCA.
    common = (len(covariance) - values.sum()) / (len(covariance) - len(values))
    factors = vectors * np.sqrt((values - common).clip(1e-6))
    return deviations**2 * (1 - np.square(factors).sum(axis=1)).clip(1e-3), deviations[:, None] * factors


def weighted_squares(factors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`factors.T @ diag(row) @ factors`, for each row of `weights`."""
    return (weights @ _pairs(factors)).reshape(len(weights), factors.shape[1], factors.shape[1])


def quadratic_forms(factors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """The diagonal of `factors @ matrix @ factors.T`, for each of the `matrices`."""
    return matrices.reshape(len(matrices), -1) @ _pairs(factors).T


def _pairs(factors: np.ndarray) -> np.ndarray:
    return (factors[:, :, None] * factors[:, None, :]).reshape(len(factors), -1)
