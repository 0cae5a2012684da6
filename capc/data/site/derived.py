"""Features and labels that a site's map works out from other columns, and how to tell its operator so."""

import numpy as np
from numpy.typing import NDArray

from capc.data.parsing import units
from capc.data.parsing.dates import completed_months
from capc.data.parsing.labels import is_no, is_yes
from capc.data.site.cells import Cells
from capc.data.site.findings import MIN_TO_JUDGE, Finding, beyond_bounds
from capc.data.site.long_tables import LongTables
from capc.data.site_map import SiteMap, setting
from capc.data.text import fold_code
from capc.errors import InputError
from capc.schema import CategoryFeature, Feature, NumericFeature, Schema


def derive(cells: Cells, tables: LongTables, name: str, feature: Feature | None) -> NDArray[np.float64]:
    """Numbers in the schema's unit, a category's place, or a label's 1 or 0. NaN is unknown."""
    own = cells.map.of(name)
    if own.since:
        assert isinstance(feature, NumericFeature)
        return _span(cells, feature)
    if own.take:
        assert isinstance(feature, NumericFeature | CategoryFeature)
        return tables.result(cells, feature)
    held = tables.has_code(cells, name) if own.table else cells.has_code(name)
    if len(held) >= MIN_TO_JUDGE and not (held == 1).any():
        message = f"no row has any of these codes. Check {setting(name, 'any_of = [...]')}"
        cells.effects.findings.append(Finding("empty", name, message))
    if not isinstance(feature, CategoryFeature):
        return held
    no, yes = (
        next((at for at, each in enumerate(feature.categories) if spelled(fold_code(each))), None)
        for spelled in (is_no, is_yes)
    )
    if no is None or yes is None:
        raise InputError(
            f"data.columns.{name}: any_of gives yes or no, and the schema has no such categories"
        )
    return np.where(np.isnan(held), np.nan, np.where(held == 1, yes, no))


def _span(cells: Cells, feature: NumericFeature) -> NDArray[np.float64]:
    name, own = feature.name, cells.map.of(feature.name)
    unit, whole = _span_unit(feature, cells.map)
    since, until = cells.days(name, own.since, rough=True), cells.days(name, own.until)
    days, column = until - since, cells.column(own.since)
    if whole and unit in ("years", "months"):
        values = completed_months(since, until) // (12 if unit == "years" else 1)
    else:
        values = days // units.days_in(unit) if whole else days / units.days_in(unit)
    what = f"later than {own.until or cells.map.index_date!r}, so read as empty"
    # Where most are, the two columns were swapped, or the century is wrong.
    swapped = (days < 0).sum() >= max(MIN_TO_JUDGE, (days >= 0).sum())
    cells.effects.note(
        name, cells.table, column, days < 0, what + ". Check since and until" * bool(swapped), swapped
    )
    values = np.where(days < 0, np.nan, values)
    if feature.bounds:
        what = (
            f"this gives a value outside {feature.bounds[0]:g} to {feature.bounds[1]:g}, which is clipped. "
            f"If the date stands for unknown, set {setting(name, 'missing = [...]')}"
        )
        cells.effects.note(name, cells.table, column, beyond_bounds(feature, values, 1), what)
    return values


def _span_unit(feature: NumericFeature, site_map: SiteMap) -> tuple[str, bool]:
    """The unit, and whether only completed ones count, as they do in an age."""
    own, is_age = site_map.of(feature.name), units.is_age(feature.name)
    agreed = feature.unit or units.unit_in_name(feature.name) or own.unit or ("years" if is_age else "")
    unit = next(
        (each for each in units.TIMES if units.conversion("", each, agreed) == units.Conversion()), None
    )
    if unit is None:
        raise InputError(
            f"data.columns.{feature.name}: two dates give days, weeks, months or years, and the schema "
            + (
                f"wants {agreed}"
                if agreed
                else 'names no unit. Give the agreed one there, as in unit = "days"'
            )
        )
    return unit, is_age if own.whole is None else own.whole


def recipe(name: str, cells: Cells, schema: Schema) -> str | None:
    """In words, how the map makes `name`. None where it is a column as it stands."""
    own, index = cells.map.of(name), cells.map.index_date
    if chain := next((chain for chain in schema.chains if chain.name == name), None):
        own = cells.map.of_chain(chain)
        time = own.time or f"{own.since or index} until {own.until}"
        return f"{own.event or own.event_date}, over {time}"
    if own.since:
        feature = next(each for each in schema.features if each.name == name)
        assert isinstance(feature, NumericFeature)
        unit, whole = _span_unit(feature, cells.map)
        return f"{'completed ' * whole}{unit} from {own.since} to {own.until or index}"
    if own.any_of:
        columns = own.listing if own.table else [column.name for column in cells.listing(name)]
        but = f" but not {', '.join(own.but_not)}" if own.but_not else ""
        made = f"{', '.join(own.any_of)}{but} in {', '.join(columns)}" + f" of {own.table}" * bool(own.table)
    elif own.take:
        made = f"{own.take} {' or '.join(own.test) or own.one_column or 'value'} in {own.table}"
    elif own.part:
        return f"part {own.part} of {own.one_column or name}"
    else:
        return f"{own.one_column or name}" if own.limits else None
    if own.table and cells.map.needs_index_date(name):
        within = "" if own.within_days is None else f"in the {own.within_days} days "
        made += f", {within}{'after' if own.when == 'after' else 'up to'} {index}"
    return made
