"""From a model's scores to risks, and from a wanted sensitivity to a threshold. See docs/risks.md."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

from capc.data.records import Records
from capc.schema import Schema, Share

SENSITIVITIES = np.arange(1, 100) / 100
FEW_CASES = 10
"""With fewer, the level of a label's risks is uncertain by a third or more."""
_LEAST_SLOPE = 0.02  # so that risks rank people as the scores do
_SLOPE_SPREAD, _LABEL_SPREAD = 1.0, 0.2
_MADE_UP_CASES = 10

Moderate = Annotated[float, Field(ge=-1e30, le=1e30)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Curve(Stored):
    """One label's log odds are intercept + slope × score."""

    slope: Moderate
    intercept: Moderate
    cases: NonNegativeInt = 0
    """The site's records with the label. This and the rest are absent where no records were used."""
    average: Share | None = None
    thresholds: Annotated[tuple[Share, ...], Field(min_length=99, max_length=99)] | None = None
    """For each of `SENSITIVITIES`, the risk at or above which that share of the cases lie."""


class Calibration(Stored):
    curves: tuple[Curve | None, ...]
    """One for each label. None where no record says whether it has the label."""
    records: NonNegativeInt = 0
    """Those that it was fitted to. 0 for a shared model's, which follows from noisy sums."""

    @classmethod
    def plain(cls, intercepts: np.ndarray) -> Self:
        return cls(curves=tuple(Curve(slope=1, intercept=each) for each in intercepts.tolist()))

    @classmethod
    def fit(cls, scores: np.ndarray, records: Records, schema: Schema) -> Self:
        """Each record's `scores` must come from a model that did not see that person."""
        known = records.known_cells & ~np.isnan(scores)
        slopes, intercepts = fit_logits(
            scores[None], records.y, known, least=_LEAST_SLOPE, classes=schema.single_label
        )
        intercepts[~known.any(axis=0)] = np.nan
        risks = schema.risks(probabilities(slopes[0] * scores + intercepts, schema.single_label))
        cases = _case_weights(records.y & known, known, schema)
        curves = (
            None
            if np.isnan(intercept)
            else Curve(
                slope=slopes[0, at],
                intercept=intercept,
                cases=int((records.y & known)[:, at].sum()),
                **_operating_points(risks[:, at], cases[:, at]),
            )
            for at, intercept in enumerate(intercepts)
        )
        return cls(curves=tuple(curves), records=int(known.any(axis=1).sum()))

    def of(self, field: str) -> np.ndarray:
        """One number of each curve, or NaN."""
        return np.array([each and getattr(each, field) for each in self.curves], np.float64)

    def logits(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(self.of("slope") * scores + self.of("intercept"))

    def threshold(self, label: int, sensitivity: float) -> float:
        curve = self.curves[label]
        return float(
            np.interp(sensitivity, SENSITIVITIES, (curve and curve.thresholds) or SENSITIVITIES * np.nan)
        )


def probabilities(logits: np.ndarray, classes: bool) -> np.ndarray:
    return np.asarray(softmax(logits, axis=1) if classes else expit(logits))


def fit_logits(
    terms: np.ndarray,
    y: np.ndarray,
    known: np.ndarray,
    *,
    expected: float = 1.0,
    spread: float = _SLOPE_SPREAD,
    apart: float = _LABEL_SPREAD,
    least: float | None = None,
    classes: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Logistic regression of each label on its own `terms` (terms, rows, labels): slopes, and intercepts.

    A rare label says little of its own slope, so a term's slopes lie about `apart` from their mean, and that
    about `spread` from `expected`. `classes` share one slope. The intercepts are free, so that expected and
    observed cases agree.
    """
    count, counts = len(terms), known.sum(axis=0)
    terms = np.where(known, terms, 0).astype(np.float64)
    centres = terms.sum(axis=1) / counts.clip(1)
    terms = (terms - centres[:, None]) * known
    # A label with no case, or with nothing else, is given half a case.
    found = (y & known).sum(axis=0)
    share = found.clip(0.5, counts.clip(1) - 0.5) / counts.clip(1)
    target = np.where((found == 0) | (found == counts), share, y) * known
    information = share * (1 - share) * np.vstack([np.square(terms).sum(axis=1), counts.clip(1)])
    if classes:
        information[:-1] = information[:-1].sum(axis=1, keepdims=True) / len(counts) ** 2
    # L-BFGS sees each unknown in units of its standard error.
    unit = (information + np.r_[[apart**-2 + spread**-2] * count, 0][:, None]) ** -0.5

    def unpacked(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        *slopes, intercepts = flat.reshape(unit.shape) * unit
        mean = np.mean(slopes, axis=1, keepdims=True)
        return mean + (not classes) * (slopes - mean), mean, intercepts

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, mean, intercepts = unpacked(flat)
        logits = np.einsum("trl,tl->rl", terms, slopes) + intercepts
        if classes:
            logs = log_softmax(logits, axis=1)
            losses, error = -target * logs, np.exp(logs) * target.sum(axis=1, keepdims=True) - target
        else:
            losses, error = (
                (np.logaddexp(0, logits) - target * logits) * known,
                expit(logits) * known - target,
            )
        away, off = (slopes - mean) / apart, (mean - expected) / spread
        pull = np.einsum("trl,rl->tl", terms, error) + away / apart + off / spread / len(counts)
        if classes:
            pull[:] = pull.mean(axis=1, keepdims=True)
        loss = losses.sum() + (np.square(away).sum() + np.square(off).sum()) / 2
        return loss, (np.vstack([pull, error.sum(axis=0)]) * unit).ravel()

    start = np.vstack([np.full_like(centres, max(expected / 2, least or 0)), np.log(share / (1 - share))])
    lowest = np.r_[[-np.inf if least is None else least] * count, -np.inf][:, None] / unit
    bounds = np.c_[lowest.ravel(), np.full(unit.size, np.inf)]
    options = {"maxiter": 300, "ftol": 1e-12, "gtol": 1e-3}
    best = minimize(
        objective, (start / unit).ravel(), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    slopes, _, intercepts = unpacked(best.x)
    return slopes, intercepts - (slopes * centres).sum(axis=0)


def agreement(predicted: np.ndarray, records: Records) -> tuple[np.ndarray, np.ndarray]:
    """Each label's expected over observed cases, and its calibration slope. Both are 1 at best.

    They are NaN for a label with only one class among the records that have a probability.
    """
    known = records.known_cells & ~np.isnan(predicted)
    observed = (records.y & known).sum(axis=0)
    known &= (observed > 0) & (observed < known.sum(axis=0))
    chances = np.where(known, predicted, 0.5).clip(1e-9, 1 - 1e-9)
    (slopes,), _ = fit_logits(np.log(chances / (1 - chances))[None], records.y, known, spread=1e3, apart=1e3)
    judged = np.where(known.any(axis=0), 1, np.nan)
    return judged * (chances * known).sum(axis=0) / observed.clip(1), judged * slopes


def _case_weights(y: np.ndarray, known: np.ndarray, schema: Schema) -> np.ndarray:
    """How many cases each record stands for. By a horizon, a late event stands for censored people too."""
    weights = y.astype(np.float64)
    for chain in schema.chains:
        places = [schema.labels.index(label) for label in chain.labels]
        at_risk = known[:, places].sum(axis=0).clip(1)
        survival = np.r_[1, np.cumprod(1 - y[:, places].sum(axis=0) / at_risk)[:-1]]
        weights[:, places] = np.cumsum(y[:, places] * survival * at_risk[0] / at_risk, axis=1)
    return weights


def _operating_points(risks: np.ndarray, cases: np.ndarray) -> dict[str, Any]:
    order = np.argsort(-risks)[: np.count_nonzero(~np.isnan(risks))]
    if not len(order):
        return {}
    risks, cases = risks[order], cases[order]
    # A few cases leave wide gaps, so some more are spread over everyone, each by their risk.
    caught = np.cumsum(cases + _MADE_UP_CASES * risks / max(risks.sum(), 1e-300))
    found = risks[np.searchsorted(caught, SENSITIVITIES * caught[-1])]
    # Rounded down, so that people who tie at a threshold reach it.
    return {"average": risks.mean(), "thresholds": tuple((np.floor(found * 1e6) / 1e6).tolist())}
