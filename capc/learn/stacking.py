"""Build on a model that the site has already, of which capc sees only the scores."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from capc.data.records import Records
from capc.errors import InputError
from capc.learn.bayes.fitting import base_log_odds, targets_of
from capc.learn.calibration import Moderate, Stored, fit_logits
from capc.schema import Name

EDGE = 1e-6
"""A probability of 0 or 1 counts as this far from it."""
_ENOUGH = 30
_REACH = 6.0  # standard deviations, beyond which a score is clipped

Top = Literal[1, 100] | None
"""What certainty is, for a probability or a percentage. None for any other score."""


@dataclass(frozen=True, eq=False, repr=False)
class Baseline:
    """An existing model's scores for the rows of one table."""

    values: np.ndarray
    """(rows, labels), and NaN where there is none."""
    names: tuple[str | None, ...]
    """For each label that has scores, the column in which a table of cases would hold them."""

    def __getitem__(self, rows: np.ndarray) -> "Baseline":
        return Baseline(self.values[rows], self.names)


class Blend(Stored):
    """One label's new score is own × capc's + weight × the existing one + offset.

    The existing score counts as its log odds if it has a `top`, and is then clipped to `bounds`.
    """

    column: Name
    top: Top
    bounds: tuple[Moderate, Moderate]
    own: Moderate
    weight: Moderate
    offset: Moderate
    lone: tuple[Moderate, Moderate]
    """The factor of capc's score, and the offset, for a row that has no existing score."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bounds[0] > self.bounds[1]:
            raise ValueError("the bounds must rise")
        return self

    def scores(self, own: np.ndarray, given: np.ndarray) -> np.ndarray:
        both = self.own * own + self.weight * _linear(given, self.top).clip(*self.bounds) + self.offset
        return np.where(np.isnan(given), self.lone[0] * own + self.lone[1], both)


class Stack(Stored):
    blends: tuple[Blend | None, ...]
    """None for a label that keeps capc's own score."""

    @classmethod
    def fit(cls, held_out: np.ndarray, baseline: Baseline, records: Records) -> Self | None:
        """`held_out` has capc's scores of the records, each from a model that did not see that person.

        None if no label has both classes, and two different scores, among the records that have a score.
        """
        y, known = records.y, records.known_cells & ~np.isnan(baseline.values)
        known &= (y & known).any(axis=0) & (~y & known).any(axis=0)
        known &= np.array([len(np.unique(a[b])) > 1 for a, b in zip(baseline.values.T, known.T, strict=True)])
        if not len(used := np.flatnonzero(known.any(axis=0))):
            return None
        y, known, own = y[:, used], known[:, used], held_out[:, used]
        readings = [
            _Reading.best(*each) for each in zip(baseline.values[:, used].T, y.T, known.T, strict=True)
        ]
        theirs = np.column_stack([each.log_odds for each in readings])
        # Both terms are log odds by now, so with no evidence they get half a say each.
        weights, offsets = fit_logits(
            np.stack([own, theirs]), y, known, expected=0.5, spread=0.5, apart=0.3, least=0
        )
        (lone,), lone_offsets = fit_logits(own[None], y, records.known_cells[:, used], least=0)
        average = base_log_odds(targets_of(records))[used]
        blends = {
            label: Blend(
                column=str(baseline.names[label]),
                top=each.top,
                bounds=each.bounds,
                own=weights[0, at],
                weight=weights[1, at] * each.slope,
                offset=offsets[at] - average[at],
                lone=(lone[at], lone_offsets[at] - average[at]),
            )
            for at, (label, each) in enumerate(zip(used.tolist(), readings, strict=True))
        }
        return cls(blends=tuple(map(blends.get, range(records.y.shape[1]))))

    @property
    def names(self) -> tuple[str | None, ...]:
        return tuple(each.column if each else None for each in self.blends)

    def check(self, baseline: Baseline) -> None:
        for blend, given in zip(self.blends, baseline.values.T, strict=True):
            if blend and blend.top and ((given < 0) | (given > blend.top)).any():
                raise InputError(
                    f"the model was built on scores between 0 and {blend.top} for {blend.column!r}, and "
                    "these are not; give them on the same scale, or run `capc retrain` on the new ones"
                )

    def doubts(self, baseline: Baseline) -> list[str]:
        """Of columns whose scores are far from those that the model was built on."""
        found = {}
        for blend, given in zip(self.blends, baseline.values.T, strict=True):
            if blend and len(given := given[~np.isnan(given)]) >= _ENOUGH:
                (low, high), values = blend.bounds, _linear(given, blend.top)
                spread = (high - low) / 2 / _REACH
                if abs(values.mean() - (low + high) / 2) > 2 * spread or values.std() < spread / 10:
                    found[blend.column] = (
                        f"the scores for {blend.column!r} are unlike those that the model was built on. If "
                        "they are on another scale or from another model, these risks are wrong"
                    )
        return list(found.values())

    def scores(self, own: np.ndarray, baseline: Baseline) -> np.ndarray:
        """Log odds less the site's average, as a student's scores are."""
        columns = zip(self.blends, own.T, baseline.values.T, strict=True)
        return np.column_stack(
            [blend.scores(ours, theirs) if blend else ours for blend, ours, theirs in columns]
        )


@dataclass(frozen=True, eq=False, repr=False)
class _Reading:
    """One way to take a column of scores, and how well that alone predicts the label."""

    top: Top
    bounds: tuple[float, float]
    slope: float
    log_odds: np.ndarray
    loss: float

    @classmethod
    def best(cls, given: np.ndarray, y: np.ndarray, known: np.ndarray) -> Self:
        low, high = np.nanmin(given), np.nanmax(given)
        if low >= 0 and high <= 1:
            return cls._fit(given, y, known, 1)
        plain = cls._fit(given, y, known, None)
        # Points may lie between 0 and 100 too, so a percentage must show that it is one.
        percent = cls._fit(given, y, known, 100) if low >= 0 and high <= 100 else plain
        return percent if percent.loss < plain.loss - 2 else plain

    @classmethod
    def _fit(cls, given: np.ndarray, y: np.ndarray, known: np.ndarray, top: Top) -> Self:
        values = _linear(given, top)
        centre, scale = values[known].mean(), values[known].std() or 1.0
        bounds = centre - _REACH * scale, centre + _REACH * scale
        values = values.clip(*bounds)
        ((slope,),), (offset,) = fit_logits(
            (values / scale)[None, :, None], y[:, None], known[:, None], expected=0, spread=3
        )
        log_odds = slope / scale * values
        logits = log_odds[known] + offset
        return cls(top, bounds, slope / scale, log_odds, (np.logaddexp(0, logits) - y[known] * logits).sum())


def _linear(given: np.ndarray, top: Top) -> np.ndarray:
    if top is None:
        return given
    chances = (given / top).clip(EDGE, 1 - EDGE)
    return np.asarray(np.log(chances / (1 - chances)))
