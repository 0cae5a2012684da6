"""What the noisy gradients say about the weights of a linear model, and how surely.

Near the weights `at` which they were taken, a label's gradient is curvature * C @ (at - w) plus noise, where
C is the inputs' covariance and w the weights that all the records would give. So it measures w, with a known
error. All of this is post-processing, and costs no privacy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.linalg import LinearOperator

from capc.learn.bayes.axes import MAX_AXES, covariance_of, principal, variances_of
from capc.learn.bayes.fitting import Prior
from capc.learn.bayes.shrinkage import share_across_labels
from capc.learn.gradients.frame import SCORE_VARIANCE, Frame

SAMPLING = 0.25
"""The variance of a gradient over samples of people, against that with no clipping and one record each."""
CAUTION = 1.3
"""The slope is only an estimate, and one that is too low does more harm than one that is too high."""
OWN_AXES = 128
"""With more inputs than MAX_AXES, a site's cases show this many axes, and then only each input's variance."""
_SCORE_VARIANCES = SCORE_VARIANCE * np.geomspace(0.03, 300, 25)

Product = Callable[[np.ndarray], np.ndarray]


def score_variances(
    measured: np.ndarray, signal: np.ndarray, error: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Empirical Bayes: each label's s, where its column of `measured` has the variances s * signal + error.

    The labels' s are taken to be within a factor of about e of each other. A row is `counts` of a dimension.
    """
    variances = (each * signal + error for each in _SCORE_VARIANCES)
    deviance = np.array([counts @ np.log(each) + (measured**2 / each).sum(axis=0) for each in variances])
    logs, centre = np.log(_SCORE_VARIANCES)[:, None], np.log(SCORE_VARIANCE)
    for _ in range(5):
        penalised = deviance + (logs - centre) ** 2
        posterior = np.exp((penalised.min(axis=0) - penalised) / 2)
        found = (posterior * logs).sum(axis=0) / posterior.sum(axis=0)
        centre = (found.sum() + np.log(SCORE_VARIANCE)) / (len(found) + 1)
    return np.asarray(np.exp(found))


@dataclass(frozen=True, eq=False, repr=False)
class Measurement:
    """`at`, `gradient` and `curvature` are means over the steps, in the frame, and with no bias's row."""

    frame: Frame
    variances: np.ndarray
    """As `Survey` has them."""
    at: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    emphasis: np.ndarray
    noise: np.ndarray
    """The variance of the noise on each entry of `gradient`, as an array of one."""

    def arrays(self) -> dict[str, np.ndarray]:
        return vars(self.frame) | {name: value for name, value in vars(self).items() if name != "frame"}

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray], inputs: int, labels: int) -> "Measurement":
        """From `arrays` that may be anything. It raises ValueError or KeyError unless they are in order."""
        axes = min(arrays["gains"].size, inputs)
        signed = {"axes": (inputs, axes), "at": (inputs, labels), "gradient": (inputs, labels)}
        positive = {"scale": inputs, "gains": axes, "variances": axes + inputs, "noise": 1}
        positive |= {"curvature": labels, "emphasis": labels}
        shapes = signed | {name: (size,) for name, size in positive.items()}
        if not (
            {name: each.shape for name, each in arrays.items()} == shapes
            and all(each.dtype == np.float64 and np.isfinite(each).all() for each in arrays.values())
            and all((arrays[name] > 0).all() for name in positive)
        ):
            raise ValueError("these arrays are no measurement")
        rest = dict(arrays)
        return cls(Frame(*map(rest.pop, ("scale", "axes", "gains"))), **rest)

    def seen_from(self, cases: np.ndarray) -> "Reading":
        """A site's own `cases` show C with no noise, so the more there are, the more they count."""
        axes, cases = self.frame.axes, self.frame.inputs(cases)
        cases -= cases.mean(axis=0)
        along, rest = np.split(self.variances, [axes.shape[1]])
        own, wide = len(cases) / (len(cases) + len(rest)), len(rest) > MAX_AXES
        span = np.linalg.qr(np.hstack([axes, principal(cases, OWN_AXES)[1]])).Q if wide else np.eye(len(rest))
        shared, within = axes.T @ span, cases @ span
        apart = span - axes @ shared
        surveyed = apart.T * rest @ apart + shared.T * along @ shared
        variances, vectors = np.linalg.eigh(own * covariance_of(within) + (1 - own) * surveyed)
        least, vectors = 1e-6 * variances.max(), span @ vectors
        variances = variances.clip(least)
        root = np.sqrt(variances)
        reading = Reading(
            *self._whitened(vectors.T @ self.at, vectors.T @ self.gradient, variances),
            self.frame.plain(vectors / root),
            self.frame.dual(vectors * root),
        )
        if not wide:
            return reading
        # How much of a dimension is left of each input.
        counts = (1 - np.square(span).sum(axis=1)).clip(1e-9)
        cases -= within @ span.T
        variances = (own * variances_of(cases) / counts + (1 - own) * rest).clip(least)
        measured, error = self._whitened(_outside(span, self.at), _outside(span, self.gradient), variances)
        # The span holds the frame's own axes, so outside it the frame only scales.
        scale, root = self.frame.scale[:, None], np.sqrt(variances)[:, None]
        basis = _operator(
            (len(rest), len(rest)),
            lambda coordinates: scale * _outside(span, coordinates / root),
            lambda x: _outside(span, scale * x) / root,
        )
        sizes, inputs = counts * variances / self.frame.scale**2, np.arange(len(rest))
        return replace(reading, left=Leftover(measured, counts[:, None] * error, basis, inputs, sizes))

    def _whitened(
        self, at: np.ndarray, gradient: np.ndarray, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weights and their errors, along directions in which the cases have these `variances`."""
        variances = variances[:, None]
        slope = CAUTION * self.curvature * variances
        error = variances * (self.noise + SAMPLING * self.emphasis * slope) / slope**2
        return np.sqrt(variances) * (at - gradient / slope), error


def _outside(span: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights - span @ (span.T @ weights)


def _operator(shape: tuple[int, int], times: Product, transposed: Product) -> LinearOperator:
    """A matrix that is too large to write out, from its products with other matrices."""
    return LinearOperator(
        shape,
        matvec=lambda vector: times(vector.reshape(-1, 1)),
        rmatvec=lambda vector: transposed(vector.reshape(-1, 1)),
        matmat=times,
        rmatmat=transposed,
        dtype=np.float64,
    )


@dataclass(frozen=True, eq=False, repr=False)
class Belief:
    """What a site believes of the weights, given the gradients but not yet its own records."""

    posterior: Prior
    sizes: np.ndarray
    label_prior: np.ndarray
    """Without the gradients, a row's covariance over the labels is its size times this."""
    explained: np.ndarray
    """For each label, the share of the scores' variance that the gradients pin down."""

    def shifted(self, shift: float, rows_each: float) -> Prior:
        """For a site whose own weights differ from the consortium's, by this share of their variance.

        A person's rows are much alike. A prior that is tighter by `rows_each` counts them as one.
        """
        spread = self.posterior.spread.widened(shift * self.sizes, self.label_prior)
        return replace(self.posterior, spread=spread.scaled(rows_each**-0.5))


@dataclass(frozen=True, eq=False, repr=False)
class Leftover:
    """What a reading's axes leave of each of the `inputs`, read as if those parts were independent."""

    measured: np.ndarray
    error: np.ndarray
    basis: LinearOperator
    inputs: np.ndarray
    sizes: np.ndarray
    """The variance of each row, if the weight on its input has the variance 1."""

    def after(self, basis: np.ndarray) -> LinearOperator:
        """The axes' `basis`, and then this one's columns."""
        inputs, axes = basis.shape
        return _operator(
            (inputs, axes + len(self.inputs)),
            lambda coordinates: basis @ coordinates[:axes] + self.basis @ coordinates[axes:],
            lambda x: np.vstack([basis.T @ x, self.basis.T @ x]),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """The weights, in coordinates where the cases are white and the errors independent.

    `measured` is `loadings.T @ weights` plus noise of the variance `error`, and `basis` turns it back.
    """

    measured: np.ndarray
    error: np.ndarray
    basis: np.ndarray
    loadings: np.ndarray
    left: Leftover | None = None

    def belief(self, relevance: np.ndarray, label_prior: np.ndarray) -> Belief:
        """Shrink it, by the site's own view of which inputs matter and which labels go together."""
        # Rotate to axes along which the true weights are independent, and the errors very nearly so.
        spread = np.exp(np.log(self.error).mean(axis=1) / 2)
        loadings = np.sqrt(relevance)[:, None] * self.loadings / spread
        sizes, rotation = np.linalg.eigh(loadings.T @ loadings)
        rotate, rotate_back = rotation.T / spread, spread[:, None] * rotation
        measured, error = rotate @ self.measured, np.square(rotate) @ self.error
        sizes, lengths = sizes.clip(1e-14 * sizes.max()), np.square(rotate_back).sum(axis=0)
        basis = self.basis @ rotate_back
        if left := self.left:
            measured, error = np.vstack([measured, left.measured]), np.vstack([error, left.error])
            sizes, lengths = (
                np.r_[sizes, left.sizes * relevance[left.inputs]],
                np.r_[lengths, np.ones(len(left.sizes))],
            )
            basis = left.after(basis)
        # The site's few records make its own prior too tight, so the weights' size is measured afresh.
        sizes /= lengths @ sizes
        found = score_variances(measured, sizes[:, None], error, np.ones(len(sizes)))
        factors = np.sqrt(found / np.diag(label_prior))
        label_prior = label_prior * np.outer(factors, factors)
        mean, unsure = share_across_labels(measured, error, sizes, label_prior)
        along, rest = np.split(mean, [len(rotation)])
        known = np.square(rotate_back @ along).sum(axis=0) + np.square(rest).sum(axis=0)
        explained = known / (known + lengths @ unsure.variances)
        return Belief(Prior(mean, unsure, basis), sizes, label_prior, explained)
