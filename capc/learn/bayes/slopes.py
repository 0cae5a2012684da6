"""Regress what was released on the queries' directions, in units of the noise on one count."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from capc.learn.bayes.fitting import minimise

INTERCEPT_SPREAD = 3.0


class Slopes(NamedTuple):
    """Each label's slope along each direction, its error variance, and the fitted probit of each count."""

    values: np.ndarray
    error: np.ndarray
    fitted: np.ndarray


def from_labels(
    directions: np.ndarray, labels: np.ndarray, answered: np.ndarray, prior_variance: np.ndarray
) -> Slopes:
    """Probit regression. The columns of `directions` are orthogonal, so the errors nearly are too."""
    # An intercept absorbs teachers that lean to yes or to no.
    design = np.column_stack([directions, np.ones(len(directions))])
    precision = np.vstack([1 / prior_variance, np.full(labels.shape[1], INTERCEPT_SPREAD**-2)])
    sign = np.where(labels, 1.0, -1.0)
    unit = (np.square(design).T @ answered + precision) ** -0.5

    def log_density(z: np.ndarray) -> np.ndarray:
        return -(z * z + np.log(2 * np.pi)) / 2

    def objective(scaled: np.ndarray) -> tuple[float, list[np.ndarray]]:
        slopes = scaled * unit
        agreement = sign * (design @ slopes)
        log_prob = log_ndtr(agreement)
        error = -sign * answered * np.exp(log_density(agreement) - log_prob)
        loss = (precision * slopes**2).sum() / 2 - log_prob[answered].sum()
        return loss, [(design.T @ error + precision * slopes) * unit]

    slopes = minimise(objective, [np.zeros(unit.shape)])[0] * unit
    fitted = design @ slopes
    per_cell = answered * np.exp(2 * log_density(fitted) - log_ndtr(fitted) - log_ndtr(-fitted))
    information = (np.square(design).T @ per_cell).clip(1e-9 * precision)
    # The loose prior only kept the fit finite. Take its pull out again: the real prior comes next.
    unshrunk = slopes * (1 + precision / information)
    return Slopes(unshrunk[:-1], 1 / information[:-1], fitted)


def from_counts(
    directions: np.ndarray, counts: np.ndarray, prior_variance: np.ndarray | float = 1.0
) -> Slopes:
    """Least squares. The columns of `directions` are orthogonal and centred. A missing count is NaN."""
    shape = (directions.shape[1], counts.shape[1])
    slopes = Slopes(np.zeros(shape), np.zeros(shape), np.zeros(counts.shape))
    prior_variance = np.broadcast_to(prior_variance, shape)
    # The labels of one round have the same queries.
    patterns, pattern = np.unique(~np.isnan(counts.T), axis=0, return_inverse=True)
    for at, rows in enumerate(patterns):
        labels = np.flatnonzero(pattern.ravel() == at)
        if rows.all():
            found = _from_all(directions, counts[:, labels])
        else:
            found = _from_some(directions, rows, counts[:, labels], prior_variance[:, labels].mean(axis=1))
        for whole, part in zip(slopes, found, strict=True):
            whole[:, labels] = part
    return slopes


def _from_some(directions: np.ndarray, rows: np.ndarray, counts: np.ndarray, prior: np.ndarray) -> Slopes:
    """Over these `rows` the directions are not orthogonal, and some may not be measured at all."""
    design, counts = (
        each[rows] - each[rows].sum(axis=0) / max(rows.sum(), 1) for each in (directions, counts)
    )
    information = design.T @ design
    covariance = np.linalg.inv(information + np.diag(1 / prior))
    slopes = covariance @ design.T @ counts
    kept = (covariance * information).sum(axis=1).clip(1e-9)[:, None]
    noise = np.square(counts - design @ slopes).sum(axis=0) / max(rows.sum() - kept.sum() - 1, 1)
    # As for labels, the loose prior's pull is taken out again.
    return Slopes(slopes / kept, np.diag(covariance)[:, None] / kept * noise.clip(1), directions @ slopes)


def _from_all(directions: np.ndarray, counts: np.ndarray) -> Slopes:
    information = np.square(directions).sum(axis=0).clip(1e-9)[:, None]
    centred = counts - counts.mean(axis=0)
    slopes = directions.T @ centred / information
    fitted = directions @ slopes
    # What a line leaves unexplained is noise too, whatever the mechanism says.
    freedom = max(len(counts) - directions.shape[1] - 1, 1)
    return Slopes(slopes, (np.square(centred - fitted).sum(axis=0) / freedom).clip(1) / information, fitted)
