"""From a time and an event flag to a chain's labels. No row's labels depend on another's."""

import numpy as np
from numpy.typing import NDArray

from capc.data.parsing import units
from capc.data.parsing.hashing import Hashes, rehash
from capc.data.parsing.numbers import lone_number
from capc.data.site.aliases import as_agreed
from capc.data.site.cells import Cells
from capc.data.site.columns import ColumnReader
from capc.data.site.findings import MIN_TO_JUDGE, Finding
from capc.data.site_map import ColumnMap, SiteMap, is_fixed_date, setting
from capc.data.text import fold
from capc.errors import InputError
from capc.schema import Chain, NumericFeature, Schema

Labels = tuple[NDArray[np.bool_], NDArray[np.bool_]]  # each cell's answer, and whether it has one


def intervals(chain: Chain, time: NDArray[np.float64], event: NDArray[np.bool_], people: Hashes) -> Labels:
    """An interval is yes if it holds the event, no if it was lived through, and unknown once not at risk.

    The events of an interval count although their people might have been censored later in it, so leaving
    out all who were censored in it would overstate its hazard. Someone followed for a share of it should
    weigh that share, as in a life table. A label has no weight, so it is a no with that probability, by a
    draw that is a hash of this row's own person and time.
    """
    ends = np.array(chain.horizons)
    starts = np.array([0.0, *ends[:-1]])
    # Rounded, so that 12 months is not a hair over a year.
    followed = np.round((time[:, None] - starts) / (ends - starts), 9)
    reached = (followed > 0) | ((starts == 0) & (followed == 0))
    y = event[:, None] & reached & (followed <= 1)
    hashed = rehash(people ^ rehash(np.round(time, 9).view(np.uint64), "time"), f"censoring {chain.name}")
    draw = (hashed >> np.uint64(11)) / 2.0**53
    return y, y | (followed > draw[:, None])


def read_chain(cells: Cells, schema: Schema, chain: Chain, people: Hashes) -> Labels:
    name, table, effects = chain.name, cells.table, cells.effects
    own, per_day = cells.map.of_chain(chain), units.days_in(chain.unit)
    flag = cells.column(own.event or own.event_date)
    if own.event:
        reader = ColumnReader(table, cells.map, effects)
        event, told = reader.label(name, as_agreed(table, name, flag, schema, cells.map))
    else:
        event, told = ~np.isnan(cells.days(name, own.event_date)), np.ones(len(people), bool)
    if own.time:
        timed, time = cells.column(own.time), _durations(cells, chain, own)
    else:
        end = last = cells.days(name, own.until)
        if own.event_date:
            end = np.where(event, cells.days(name, own.event_date), last)
            if is_fixed_date(own.until):
                # After the study's end only events are heard of, so they would count against nobody.
                event, end = event & ~(end > last), np.minimum(end, last)
        timed = cells.column(own.event_date if is_fixed_date(own.until) else own.until)
        time = (end - cells.days(name, own.since)) / per_day

    for group, who, fix in (
        (told & event, "with the event", 'event_date = "..."'),
        (told & ~event, "without the event", 'until = "..."'),
    ):
        lost = group & np.isnan(time)
        what = (
            f"a row {who} has no time, so it is left out, which biases the risks. Fill it in, or name the "
            f"column of dates, as in {setting(name, fix)}"
        )
        effects.note(name, table, timed, lost, what, lost.sum() >= max(MIN_TO_JUDGE, group.sum() / 2))
    effects.note(name, table, timed, time < 0, "the time is negative, so this person was never at risk")
    y, known = intervals(chain, np.where(told & (time >= 0), time, np.nan), event, people)
    if len(time) >= MIN_TO_JUDGE and event.any() and not y.any():
        message = f"no event falls within {chain.horizons[-1]:g} {chain.unit}. Check the unit of its time"
        effects.findings.append(Finding("label", name, message))
    effects.count(name, "censored before the last horizon", told & ~event & (time < chain.horizons[-1]))
    return y, known


def _durations(cells: Cells, chain: Chain, own: ColumnMap) -> NDArray[np.float64]:
    column = cells.column(own.time)
    # Days taken for years would make everyone a survivor, so the unit is never assumed.
    unit = own.unit or units.unit_in_name(column.name)
    if not (unit and units.conversion("", unit, chain.unit)):
        line = setting(chain.name, 'unit = "days"')
        raise InputError(f"Give the unit of {column.name!r}, as in {line}: days, weeks, months or years")
    # The flag's code for unknown may be 9, which is a fair time.
    words = tuple(code for code in own.missing if not 0 <= lone_number(fold(code)) < 99)
    alone = SiteMap(
        missing=cells.map.missing, columns={chain.name: ColumnMap(unit=unit, missing=words, accept=True)}
    )
    # Follow-up lies within a lifetime, which tells 1,250 days from a fraction.
    life = 150 * units.days_in("years") / units.days_in(chain.unit)
    feature = NumericFeature(name=chain.name, centre=0, scale=life, unit=chain.unit)
    return ColumnReader(cells.table, alone, cells.effects).numbers([(feature, column)], 1)[chain.name]
