"""What the noisy gradients say about the weights of a linear model, and how surely.

Near the weights `at` which they were taken, a label's gradient is curvature * C @ (at - w) plus noise, where
C is the inputs' covariance and w the weights that all the records would give. So it measures w, with a known
error. All of this is post-processing, and costs no privacy.
"""

from dataclasses import dataclass, replace

import numpy as np

from capc.learn.bayes.axes import covariance_of
from capc.learn.bayes.fitting import Prior
from capc.learn.bayes.shrinkage import share_across_labels
from capc.learn.gradients.frame import SCORE_VARIANCE, Frame

SAMPLING = 0.25
"""The variance of a gradient over samples of people, against that with no clipping and one record each."""
CAUTION = 1.3
"""The slope is only an estimate, and one that is too low does more harm than one that is too high."""
_SCORE_VARIANCES = SCORE_VARIANCE * np.geomspace(0.03, 300, 25)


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
        axes = self.frame.axes
        along, rest = np.split(self.variances, [axes.shape[1]])
        apart = np.diag(rest) - axes @ (axes.T * rest)
        surveyed = apart - apart @ axes @ axes.T + axes * along @ axes.T
        own = len(cases) / (len(cases) + len(rest))
        variances, vectors = np.linalg.eigh(
            own * covariance_of(self.frame.inputs(cases)) + (1 - own) * surveyed
        )
        variances = variances.clip(1e-6 * variances.max())[:, None]
        slope, root = CAUTION * self.curvature * variances, np.sqrt(variances)
        return Reading(
            root * (vectors.T @ self.at - vectors.T @ self.gradient / slope),
            variances * (self.noise + SAMPLING * self.emphasis * slope) / slope**2,
            self.frame.plain(vectors / root.T),
            self.frame.dual(vectors * root.T),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Belief:
    """What a site believes of the weights, given the gradients but not yet its own records."""

    posterior: Prior
    before: np.ndarray
    """Each row's covariance over the labels, without the gradients."""
    explained: np.ndarray
    """For each label, the share of the scores' variance that the gradients pin down."""

    def shifted(self, shift: float, rows_each: float) -> Prior:
        """For a site whose own weights differ from the consortium's, by this share of their variance.

        A person's rows are much alike. A prior that is tighter by `rows_each` counts them as one.
        """
        root = self.posterior.root
        return replace(
            self.posterior, root=np.linalg.cholesky((root @ root.mT + shift * self.before) / rows_each)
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

    def belief(self, relevance: np.ndarray, label_prior: np.ndarray) -> Belief:
        """Shrink it, by the site's own view of which inputs matter and which labels go together."""
        # Rotate to axes along which the true weights are independent, and the errors very nearly so.
        spread = np.exp(np.log(self.error).mean(axis=1) / 2)
        loadings = np.sqrt(relevance)[:, None] * self.loadings / spread
        sizes, rotation = np.linalg.eigh(loadings.T @ loadings)
        rotate, rotate_back = rotation.T / spread, spread[:, None] * rotation
        measured, error = rotate @ self.measured, np.square(rotate) @ self.error
        sizes, lengths = sizes.clip(1e-14 * sizes.max()), np.square(rotate_back).sum(axis=0)
        # The site's few records make its own prior too tight, so the weights' size is measured afresh.
        sizes /= lengths @ sizes
        found = score_variances(measured, sizes[:, None], error, np.ones(len(sizes)))
        factors = np.sqrt(found / np.diag(label_prior))
        label_prior = label_prior * np.outer(factors, factors)
        mean, root = share_across_labels(measured, error, sizes, label_prior)
        known, unknown = np.square(rotate_back @ mean).sum(axis=0), lengths @ np.square(root).sum(axis=2)
        posterior = Prior(mean, root, self.basis @ rotate_back)
        return Belief(posterior, sizes[:, None, None] * label_prior, known / (known + unknown))
