"""From a time and an event flag to a chain's labels. No row's labels depend on another's."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.parsing import units
from capc.data.parsing.hashing import Hashes, rehash
from capc.data.parsing.numbers import lone_number
from capc.data.records import Records
from capc.data.site.aliases import as_agreed
from capc.data.site.cells import Cells
from capc.data.site.columns import ColumnReader
from capc.data.site.findings import MIN_TO_JUDGE, Finding
from capc.data.site_map import ColumnMap, SiteMap, is_fixed_date, setting
from capc.data.text import fold
from capc.errors import InputError
from capc.schema import Chain, NumericFeature, Schema

Labels = tuple[NDArray[np.bool_], NDArray[np.bool_]]  # each cell's answer, and whether it has one


def intervals(
    cells: Cells, chain: Chain, follow_up: pd.DataFrame, people: Hashes, nameless: NDArray[np.bool_] | None
) -> Labels:
    """An interval is yes if it holds the event, no if it was lived through, and unknown once not at risk.

    The events of an interval count although their people might have been censored later in it, so leaving
    out all who were censored in it would overstate its hazard. Someone followed for a share of it should
    weigh that share, as in a life table. A label has no weight, so it is a no with that probability, by a
    draw that is a hash of the person's id. So longer follow-up, in a later export, never takes a no back.
    """
    time, event = follow_up.time.to_numpy(), follow_up.event.to_numpy()
    ends = np.array(chain.horizons)
    starts = np.array([0.0, *ends[:-1]])
    # Rounded, so that 12 months is not a hair over a year.
    followed = np.round((time[:, None] - starts) / (ends - starts), 9)
    reached = (followed > 0) | ((starts == 0) & (followed == 0))
    y = event[:, None] & reached & (followed <= 1)
    if nameless is not None:
        # With no id, a row is known by its features, which many may share. Its time tells most apart.
        people = np.where(nameless, people ^ rehash(time.view(np.uint64), "time"), people)
        drawn = nameless & ~event & ((followed > 0) & (followed < 1)).any(axis=1)
        if (alike := np.unique(people[drawn], return_counts=True)[1].max(initial=0)) >= MIN_TO_JUDGE:
            message = (
                f"{alike:,} censored rows have no id, and are alike in their features and time, so all or "
                'none of them would count. Give each row an id, and set `id = "COLUMN"` under [data]'
            )
            cells.effects.findings.append(Finding("label", chain.name, message, blocking=True))
    draw = (rehash(people, f"censoring {chain.name}") >> np.uint64(11)) / 2.0**53
    return y, y | (followed > draw[:, None])


def site_risks(records: Records, schema: Schema) -> NDArray[np.float64]:
    """For each label, over all of the site's rows. NaN where none is known."""
    at_risk = records.known_cells.sum(axis=0)
    return schema.risks(records.y.sum(axis=0) / np.where(at_risk, at_risk, np.nan))


def doubts(chain: Chain, follow_up: pd.DataFrame, records: Records, schema: Schema) -> Iterator[Finding]:
    """Where the labels mislead: they take the hazard as even within an interval, unlike Kaplan-Meier."""
    times = follow_up.groupby("time").event.agg(["sum", "size"])
    if times["size"].sum() < MIN_TO_JUDGE:
        return
    events, at_risk = times["sum"], times["size"][::-1].cumsum()[::-1]
    risks, longest = site_risks(records, schema), times.index[-1]
    for label, start, end in zip(chain.labels, (0, *chain.horizons), chain.horizons, strict=False):
        risk = risks[schema.labels.index(label)]
        # The last to be followed fall a little short of a study's end.
        if longest < end - 0.1 * (end - start):
            message = (
                f"nobody was followed for over {longest:.3g} {chain.unit}, so {label} is extrapolated. To "
                "leave it to other sites, list it and any later label in data.lacks"
            )
            if not np.isnan(risk):
                yield Finding("label", chain.name, message)
            return
        survival = float(np.prod((1 - events / at_risk).loc[:end].to_numpy()))
        # Greenwood's formula.
        error = survival * np.sqrt((events / at_risk / (at_risk - events).clip(lower=1)).loc[:end].sum())
        if abs(risk - (1 - survival)) > max(0.1 * (1 - survival), 2 * error):
            message = (
                f"the labels give a risk of {risk:.1%} by {end:g} {chain.unit}, and Kaplan-Meier's is "
                f"{1 - survival:.1%}, since the hazard changes between horizons. The schema needs more "
                f"horizons before {end:g}"
            )
            yield Finding("label", chain.name, message)
            return


def read_follow_up(cells: Cells, schema: Schema, chain: Chain) -> pd.DataFrame:
    """Each row's `time` in the chain's unit, or NaN if it cannot be used, and whether an `event` ended it."""
    name, table, effects = chain.name, cells.table, cells.effects
    own, per_day = cells.map.of_chain(chain), units.days_in(chain.unit)
    flag = cells.column(own.event or own.event_date)
    if own.event:
        reader = ColumnReader(table, cells.map, effects)
        event, told = reader.label(name, as_agreed(table, name, flag, schema, cells.map))
    else:
        event, told = ~np.isnan(cells.days(name, own.event_date)), np.ones(len(table.positions), bool)
    if own.time:
        timed, time = cells.column(own.time), _durations(cells, chain, own)
    else:
        end = last = cells.days(name, own.until)
        if own.event_date:
            end = np.where(event, cells.days(name, own.event_date), last)
            if is_fixed_date(own.until):
                # After the study's end only events are heard of, so they would count against nobody.
                event, end = event & ~(end > last), np.minimum(end, last)
            else:
                what = (
                    "the event is after the last contact, which overstates the risks. If events come from a "
                    "register, set `until` to the day up to which that is complete"
                )
                effects.note(name, table, flag, event & (end > last), what)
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
    time = np.where(told & (time >= 0), time.round(9), np.nan)
    if len(time) >= MIN_TO_JUDGE and event.any() and not (time[event] <= chain.horizons[-1]).any():
        message = f"no event falls within {chain.horizons[-1]:g} {chain.unit}. Check the unit of its time"
        effects.findings.append(Finding("label", name, message))
    effects.count(name, "censored before the last horizon", ~event & (time < chain.horizons[-1]))
    return pd.DataFrame({"time": time, "event": event})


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
