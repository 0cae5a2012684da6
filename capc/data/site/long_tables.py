"""Join long tables, of results or of diagnoses, to a site's records. A record gets its own person's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.options import Options
from capc.data.parsing.codes import Vocabulary
from capc.data.parsing.hashing import Hashes
from capc.data.site.aliases import as_agreed
from capc.data.site.cells import Absent, Cells
from capc.data.site.columns import ColumnReader, with_units
from capc.data.site.findings import MIN_TO_JUDGE, Effects, Finding
from capc.data.site_map import SiteMap, setting
from capc.data.sources import matching, read_table
from capc.data.text import tidy
from capc.errors import InputError
from capc.files import user_path
from capc.schema import CategoryFeature, NumericFeature, Schema

_NOBODY = np.uint64(0)  # for a row with no id


class LongTables:
    """Their files are looked for in `folders`, which are those of the records, and are read once."""

    def __init__(
        self, schema: Schema, site_map: SiteMap, folders: Sequence[Path], options: Options, effects: Effects
    ) -> None:
        self._schema, self._map, self._folders, self._effects = schema, site_map, folders, effects
        self._options = Options(
            encoding=options.encoding, decimal=options.decimal, multiline=options.multiline
        )
        self._read: dict[str, list[tuple[Cells, Hashes]]] = {}
        self.files_read: list[Path] = []

    def files(self, table: str) -> list[Path]:
        patterns = map(user_path, self._map.tables[table].file)
        found = (path for each in patterns for folder in self._folders for path in matching(each, folder))
        return list({path.resolve(): path for path in found}.values())

    def result(self, records: Cells, feature: NumericFeature | CategoryFeature) -> NDArray[np.float64]:
        """For each record, the result that counts: a number, or a category's place. NaN where none does."""
        name, own = feature.name, self._map.of(feature.name)
        spec, tests = self._map.tables[own.table or ""], Vocabulary(own.test)
        found, seen = [], False
        for cells, people in self._tables(records, name):
            column = cells.column(own.one_column or spec.value)
            rows = np.arange(len(people))
            if own.test:
                named = as_agreed(cells.table, name, cells.column(spec.test), self._schema, self._map)
                rows = named.rows_where([tests.find(text) is not None for text in named.texts])
            seen |= bool(len(rows))
            pairs = self._pairs(records, name, cells, people, rows)
            if len(pairs := pairs[pairs.moment.notna()]):
                rows, places = np.unique(pairs.row, return_inverse=True)
                table = replace(cells.table, positions=cells.table.positions[rows], columns=[])
                column = as_agreed(table, name, column.take(rows), self._schema, self._map)
                reader = ColumnReader(table, self._map, self._effects)
                if isinstance(feature, CategoryFeature):
                    codes = reader.categories(name, column, feature.categories).codes
                    values = np.where(codes < 0, np.nan, codes)
                else:
                    if spec.unit:
                        column = with_units(column, cells.column(spec.unit).take(rows))
                    values = reader.numbers([(feature, column)], self._schema.input_bound)[name]
                results = pairs[["record", "moment"]].assign(value=values[places]).dropna()
                # Equal results within one file are repeated measurements, and each counts.
                found.append(results.assign(repeat=results.groupby(list(results)).cumcount()))
        if not seen:
            message = (
                f"no row of the table {own.table!r} has this test. Check {setting(name, 'test = [...]')}"
            )
            self._effects.findings.append(Finding("empty", name, message))
        result = np.full(len(records.table.positions), np.nan)
        if found:
            taken = _take(pd.concat(found), own.take or "", numeric=isinstance(feature, NumericFeature))
            result[taken.index.to_numpy()] = taken.to_numpy()
        return result

    def has_code(self, records: Cells, name: str) -> NDArray[np.float64]:
        """As `Cells.has_code`, over the person's rows in the time that counts. With no such row, it is 0."""
        yes, doubt = np.zeros((2, len(records.table.positions)), bool)
        for cells, people in self._tables(records, name):
            held = cells.has_code(name)
            pairs = self._pairs(records, name, cells, people, np.flatnonzero(held != 0))
            sure = (held[pairs.row] == 1) & pairs.moment.notna().to_numpy()
            yes[pairs.record[sure]], doubt[pairs.record[~sure]] = True, True
        doubt |= self._people(records) == _NOBODY
        if self._map.needs_index_date(name):
            doubt |= np.isnan(records.days(name, None))
        return np.where(yes, 1.0, np.where(doubt, np.nan, 0.0))

    def _pairs(
        self, records: Cells, name: str, cells: Cells, people: Hashes, rows: NDArray[np.intp]
    ) -> pd.DataFrame:
        """Each record with each of its person's `rows` that may count. An undated row's moment is NaN."""
        own, ours = self._map.of(name), self._people(records)
        dated = self._map.tables[own.table or ""].date
        known = np.flatnonzero(ours != _NOBODY)
        pairs = pd.DataFrame({"person": ours[known], "record": known}).merge(
            pd.DataFrame({"person": people[rows], "row": rows}), on="person"
        )
        if not (dated and self._map.needs_index_date(name)):
            return pairs.assign(moment=0.0)
        index = records.dates(self._map.index_date)[pairs.record.to_numpy()]
        when = cells.dates(dated)[pairs.row.to_numpy()]
        undated, after = np.isnan(when.day - index.day), when.is_after(index)
        wrong_side = ~undated & (after != (own.when == "after"))
        far = ~wrong_side & (
            np.abs(when.day - index.day) > (np.inf if own.within_days is None else own.within_days)
        )
        side = "up to" if own.when == "after" else "after"
        self._effects.count(name, f"left out as {side} the index date", wrong_side)
        self._effects.count(name, f"left out as over {own.within_days} days from it", far)
        self._effects.count(name, "left out for want of a date", undated)
        return pairs.assign(moment=np.where(undated, np.nan, when.moment))[~(wrong_side | far)]

    def _people(self, cells: Cells, column: str | None = None) -> Hashes:
        return cells.people(column or self._map.key, _NOBODY)

    def _tables(self, records: Cells, name: str) -> list[tuple[Cells, Hashes]]:
        table, ours = self._map.of(name).table or "", self._people(records)
        if table not in self._read:
            self._read[table] = list(self._open(table))
        tables = self._read[table]
        if len(ours) >= MIN_TO_JUDGE and not any(np.isin(ours, people).any() for _, people in tables):
            message = (
                f"nobody in {records.table.name} has a row in {', '.join(c.table.name for c, _ in tables)}. "
                f'Name the column with the same ids, as `person = "..."` under [data.tables.{table}]'
            )
            self._effects.findings.append(Finding("note", "", message, not self._map.of(name).optional))
        return tables

    def _open(self, table: str) -> Iterator[tuple[Cells, Hashes]]:
        spec = self._map.tables[table]
        if not (paths := self.files(table)):
            raise Absent(
                f"no file {' or '.join(spec.file)} lies beside the records, in "
                f"{' or '.join(str(folder.resolve()) for folder in self._folders)}. Put it there, or correct "
                f'`file = "..."` under [data.tables.{table}].'
            )
        named = (spec.person or self._map.key, spec.date, spec.test, spec.value, spec.unit)
        options = replace(
            self._options, sheet=spec.sheet, expected=tuple(tidy(each) for each in named if each)
        )
        for path in paths:
            self.files_read.append(path)
            cells = Cells(read_table(path, options), self._map, self._effects, spec.dates)
            try:
                for each in filter(None, named):
                    cells.column(each)
            except Absent as error:
                raise InputError(f"data.tables.{table}: {error}") from None
            self._effects.findings.extend(
                Finding("note", "", f"{path.name}: {note}") for note in cells.table.notes
            )
            people = self._people(cells, spec.person)
            self._effects.note(
                "", cells.table, cells.column(named[0]), people == _NOBODY, "no id, so left out"
            )
            yield cells, people


def _take(results: pd.DataFrame, take: str, *, numeric: bool) -> pd.Series:
    """By record. The order of the rows makes no difference, and nor does a row that two exports both hold."""
    results = results.drop_duplicates().sort_values("value")
    if take in ("first", "last"):
        moment = results.groupby("record").moment.transform("min" if take == "first" else "max")
        tied = results[results.moment.to_numpy() == moment.to_numpy()].groupby("record").value
        return tied.mean() if numeric else tied.min().where(tied.nunique() == 1)
    return results.groupby("record").value.agg(take)
