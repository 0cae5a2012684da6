"""Read one column of a site's export as the schema means it. A cell's value depends on that cell alone."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data import units
from capc.data.findings import Finding, beyond_bounds, unit_findings
from capc.data.labels import is_no, is_yes
from capc.data.numbers import read_numbers
from capc.data.site_map import SiteMap, setting
from capc.data.table import Column, Table
from capc.data.text import fold, fold_code
from capc.data.units import Conversion
from capc.errors import InputError
from capc.schema import NumericFeature

_SHOWN, _LONGEST_SHOWN = 5, 24
_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+|,\d{1,2})?")


def _key(text: str) -> str:
    """As `fold_code`, and -999 is -999.0 too."""
    text = fold_code(text).replace("−", "-")
    return repr(float(text.replace(",", "."))) if _NUMBER.fullmatch(text) else text


class ColumnReader:
    def __init__(self, table: Table, site_map: SiteMap, findings: list[Finding]) -> None:
        self._table, self._map, self._findings = table, site_map, findings

    def numbers(
        self, columns: Sequence[tuple[NumericFeature, Column]], input_bound: float
    ) -> dict[str, NDArray[np.float64]]:
        """In the schema's units, unclipped. They are read together, since they share a decimal mark."""
        coded, bare = {}, []
        for feature, column in columns:
            coded[feature.name], rest = self._coded_numbers(feature, column)
            declared = None if column.declared == "category" else column.declared
            bare.append(replace(column, texts=rest, declared=declared))
        notes: list[str] = []
        read = read_numbers(self._table, bare, notes, insist=True)
        self._findings += [Finding("note", "", note) for note in notes]
        values = {}
        for feature, column in columns:
            written, used = read[column.name], self._conversion(feature)
            own = np.where(np.isnan(written), coded[feature.name], written * used.factor + used.offset)
            doubts = list(unit_findings(feature, self._map.of(feature.name), written, used, input_bound))
            self._findings += doubts
            beyond = np.flatnonzero(beyond_bounds(feature, own, input_bound))
            if len(beyond) and feature.bounds and not doubts:
                message = (
                    f"{self._table.locate(column, beyond)}: outside {feature.bounds[0]:g} to "
                    f"{feature.bounds[1]:g}, and clipped. If that is a code for unknown, set "
                    f"{setting(feature.name, 'missing = [...]')}"
                )
                self._findings.append(Finding("bounds", feature.name, message))
            values[feature.name] = own
        return values

    def categories(self, name: str, column: Column, categories: Sequence[str]) -> pd.Categorical:
        """A category that the schema lacks is read as empty."""
        places = {_key(category): place for place, category in enumerate(categories)}
        self._check_codes(name, [*places], ", ".join(categories[:12]))
        texts = self._decoded(name, column)
        found = np.array([places.get(text, -1) for text in texts])
        unknown = [bool(text) and text not in places for text in texts]
        if len(rows := column.rows_where(unknown)):
            example = 'codes = { "yours" = "' + categories[0] + '" }'
            message = (
                f"{self._table.locate(column, rows)}: {_quote(column, unknown)} not among "
                f"{', '.join(categories[:12])}{', ...' * (len(categories) > 12)}, and read as empty. "
                f"Set {setting(name, example)}, or missing there"
            )
            # With most of it unread, the column is as good as absent.
            lost = len(rows) >= 10 and len(rows) > (found[column.codes] >= 0).sum()
            self._findings.append(Finding("category", name, message, lost and not self._map.of(name).accept))
        index: pd.Index[Any] = pd.Index(categories)
        return pd.Categorical.from_codes(found[column.codes], index)

    def label(self, name: str, column: Column) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Each row's answer, and whether it has one."""
        self._check_codes(
            name, [*map(_key, ("0", "1", "yes", "no", "y", "n", "true", "false", "t", "f"))], "yes, no"
        )
        texts = self._decoded(name, column)
        yes, no = (np.array([spelled(text) for text in texts]) for spelled in (is_yes, is_no))
        other = [bool(text) and not (is_yes(text) or is_no(text)) for text in texts]
        known = (yes | no)[column.codes]
        if len(rows := column.rows_where(other)):
            example = 'codes = { 1 = "yes", 2 = "no" }'
            message = (
                f"{self._table.locate(column, rows)}: {_quote(column, other)} neither yes nor no. "
                f"Set {setting(name, example)}, or missing there for a code that means unknown"
            )
            self._findings.append(Finding("label", name, message, blocking=True))
        elif known.any() and not known.all() and not no[column.codes].any():
            example = 'codes = { "" = "no" }'
            message = f"all yes or empty, and empty is unknown. If it is no, set {setting(name, example)}"
            self._findings.append(Finding("label", name, message))
        return yes[column.codes], known

    def _decoded(self, name: str, column: Column) -> list[str]:
        """The key of what each text stands for, or "" for unknown."""
        own = self._map.of(name)
        codes = {_key(code): "" for code in (*self._map.missing, *own.missing)}
        codes |= {_key(code): _key(meaning) for code, meaning in own.codes.items()}
        # "NA" may be given a meaning without giving one to every other spelling of empty.
        spelled = {code.strip().casefold(): _key(to) for code, to in own.codes.items() if not fold(code)}
        codes.pop("", None)
        return [
            codes.get(key, key) if (key := _key(text)) else spelled.get(text.strip().casefold(), "")
            for text in column.texts
        ]

    def _check_codes(self, name: str, allowed: Sequence[str], shown: str) -> None:
        for code, meaning in self._map.of(name).codes.items():
            if _key(meaning) and _key(meaning) not in allowed:
                raise InputError(
                    f"data.columns.{name}.codes: {code!r} stands for {meaning!r}, which the schema has not. "
                    f"Write your code on the left, and on the right one of {shown}"
                )

    def _coded_numbers(
        self, feature: NumericFeature, column: Column
    ) -> tuple[NDArray[np.float64], list[str]]:
        """Each row's value where a code gives it, and the texts that are left to be read as numbers."""
        own, indicator = self._map.of(feature.name), feature.bounds == (0, 1)
        values, rest = np.full(len(column.texts), np.nan), list(column.texts)
        if not (own.codes or own.missing or self._map.missing or indicator):
            return values[column.codes], rest
        for code, meaning in own.codes.items():
            if fold(meaning) and np.isnan(_as_number(_key(meaning))):
                raise InputError(f"data.columns.{feature.name}.codes: {code!r} must stand for a number")
        codes = set(map(_key, own.codes))
        for at, text in enumerate(self._decoded(feature.name, column)):
            if (
                not text
                or _key(rest[at]) in codes
                or (indicator and text.isalpha() and (is_yes(text) or is_no(text)))
            ):
                values[at], rest[at] = _as_number(text), ""
        return values[column.codes], rest

    def _conversion(self, feature: NumericFeature) -> Conversion:
        own = self._map.of(feature.name)
        if own.unit is None:
            return Conversion(own.factor or 1.0, own.offset or 0.0)
        if feature.unit and (known := units.conversion(feature.name, own.unit, feature.unit)):
            return known
        why = "the schema names no unit for it"
        if feature.unit:
            choices = ", ".join(units.conversions(feature.name, feature.unit))
            why = f"capc cannot convert {own.unit!r} to {feature.unit!r}, only {choices}"
        raise InputError(
            f"data.columns.{feature.name}.unit: {why}. Give factor (and offset) instead: "
            "the schema's value = yours * factor + offset"
        )


def _as_number(key: str) -> float:
    return float(key) if _NUMBER.fullmatch(key) else 1.0 if is_yes(key) else 0.0 if is_no(key) else np.nan


def _quote(column: Column, chosen: Sequence[bool]) -> str:
    """A few short codes help to write the map. Many or long texts may be names or notes, and are counted."""
    texts = sorted({fold(text) for text, wanted in zip(column.texts, chosen, strict=True) if wanted})
    if len(texts) > _SHOWN or max(map(len, texts)) > _LONGEST_SHOWN:
        return f"{len(texts):,} different texts are" if len(texts) > 1 else "a long text is"
    return ", ".join(map(repr, texts)) + (" are" if len(texts) > 1 else " is")
