"""Signs that a site's export does not mean what the schema means. They stay on the site's own host."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from capc.data.parsing import units
from capc.data.parsing.units import Conversion
from capc.data.site_map import ColumnMap, setting
from capc.data.table import Column, Table
from capc.schema import NumericFeature

Kind = Literal["absent", "unit", "bounds", "category", "label", "empty", "note"]

MIN_TO_JUDGE = 10
"""Fewer values than this may just be unusual patients, so they never stop a command."""
_SUSPECT_RATIO = 1.6  # pounds for kilograms, the closest pair, is 2.2
_SUSPECT_SCALES = 0.5


@dataclass(frozen=True)
class Finding:
    kind: Kind
    name: str
    """The schema's name for the column, or "" if this is about the file."""
    message: str
    blocking: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.name else self.message


@dataclass(frozen=True, eq=False, repr=False)
class Effects:
    """What reading has come upon, for the site's own operator."""

    findings: list[Finding] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """For a name of the schema's and a phrase, of how many cells the phrase is true."""

    def count(self, name: str, phrase: str, where: NDArray[np.bool_]) -> None:
        if where.any():
            self.counts[name, phrase] += int(where.sum())

    def note(
        self,
        name: str,
        table: Table,
        column: Column,
        where: NDArray[np.bool_],
        what: str,
        blocking: bool = False,
    ) -> None:
        if len(rows := np.flatnonzero(where)):
            self.findings.append(Finding("note", name, f"{table.locate(column, rows)}: {what}", blocking))


def beyond_bounds(
    feature: NumericFeature, values: NDArray[np.float64], input_bound: float
) -> NDArray[np.bool_]:
    """Without bounds of its own, a feature has those of a model's input."""
    reach = input_bound * feature.scale
    low, high = feature.bounds or (feature.centre - reach, feature.centre + reach)
    # A conversion's rounding must not put a value at the bound beyond it.
    slack = 1e-3 * feature.scale
    return (values < low - slack) | (values > high + slack)


def unit_findings(
    feature: NumericFeature,
    own: ColumnMap,
    written: NDArray[np.float64],
    used: Conversion,
    input_bound: float,
) -> Iterator[Finding]:
    """`written` holds the numbers as the site wrote them, and `used` is what its config makes of them."""
    written = written[~np.isnan(written)]
    if own.accept or not len(written):
        return
    blocking = len(written) >= MIN_TO_JUDGE
    accept = f"If they are right as they are, set {setting(feature.name, 'accept = true')}"
    # The centre is a mean. A stray code for "unknown" must not move ours.
    typical = float(written.clip(*np.quantile(written, [0.05, 0.95])).mean())
    outside = beyond_bounds(feature, written * used.factor + used.offset, input_bound).mean()
    likely = _likely_unit(feature, typical, float(np.median(written)), used)
    if likely and (blocking or outside > 0.5):
        unit, line = likely
        yield Finding(
            "unit",
            feature.name,
            f"the values look like {unit}: they lie around {typical:.3g}, and the schema's around "
            f"{feature.centre:.3g}{' ' + feature.unit if feature.unit else ''}. "
            f"Set {setting(feature.name, line)}. {accept}",
            blocking,
        )
    elif blocking and outside > 0.5:
        yield Finding(
            "unit",
            feature.name,
            f"{outside:.0%} of the values are out of bounds, so they may be in another unit or code. "
            f"Set {setting(feature.name, 'factor = ...')}, or codes or missing there. {accept}",
            blocking,
        )


def _likely_unit(
    feature: NumericFeature, mean: float, median: float, used: Conversion
) -> tuple[str, str] | None:
    """The unit that brings the values much closer to the schema's centre, and the line that declares it."""

    def distance(conversion: Conversion) -> float:
        ratios = [
            (value * conversion.factor + conversion.offset) / feature.centre for value in (mean, median)
        ]
        return min(abs(math.log(ratio)) if ratio > 0 else math.inf for ratio in ratios)

    if feature.centre == 0 or distance(used) < math.log(_SUSPECT_RATIO):
        return None
    if abs(mean * used.factor + used.offset - feature.centre) < _SUSPECT_SCALES * feature.scale:
        return None
    options: list[tuple[str, str, Conversion]] = []
    if feature.unit:
        known = units.conversions(feature.name, feature.unit)
        options = [(unit, f'unit = "{unit}"', each) for unit, each in known.items()]
    elif plausible := units.plausible_units(feature.name):
        # The schema names no unit, so suppose the customary one.
        for unit, each in units.conversions(feature.name, plausible[0]).items():
            offset = f"` and `offset = {each.offset:.6g}" if each.offset else ""
            options.append((unit, f"factor = {each.factor:.6g}{offset}", each))
    best = min(options, key=lambda option: distance(option[2]), default=None)
    return best[:2] if best and distance(best[2]) < min(distance(used) / 2, math.log(2)) else None
