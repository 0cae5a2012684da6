"""The subgroups of a model card: by a feature, or by any other column of the records."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import ceil, isfinite, log10
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.parsing.codes import has_too_many_categories, spellings
from capc.data.parsing.numbers import read_numbers
from capc.data.parsing.selection import named, select_one
from capc.data.site import SiteTable
from capc.data.table import Table
from capc.data.text import natural
from capc.errors import InputError
from capc.schema import INDICATOR_SCALE, CategoryFeature, NumericFeature, Schema

MIN_SHOWN = 10
"""People. A figure on fewer says little, and could point to one of them."""
_USUAL = {"age", "sex", "gender", "female", "male", "ethnicity", "ethnic", "race"}
_AGES = (45.0, 60.0, 75.0)
_MAX_CODES = 12
_EMPTY = -1


@dataclass(frozen=True, eq=False)
class Grouping:
    name: str
    of_row: NDArray[np.intp] = field(repr=False)
    categories: tuple[str, ...] = ()
    cuts: tuple[float, ...] = ()
    """Of a number. Each is the lowest value of a band."""
    fixed: bool = True
    """Whether the groups stay as they are, however small."""

    def groups(self) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Each one's name and rows."""
        names = list(self.categories)
        if cuts := [f"{cut:z.10g}" for cut in self.cuts]:
            names = [f"under {cuts[0]}", *(f"{a} to under {b}" for a, b in pairwise(cuts))]
            names.append(f"{cuts[-1]} and over")
        for at, name in [*enumerate(names), (_EMPTY, "not recorded")]:
            if (rows := self.of_row == at).any() or (cuts and at != _EMPTY):
                yield name, rows

    def joined(self, enough: Callable[[NDArray[np.bool_]], bool]) -> Self:
        """Bands of capc's choosing join a neighbour until they are `enough`, so that no age goes unjudged."""
        bands = range(len(self.cuts) + 1)
        small = next((at for at in bands if not enough(self.of_row == at)), None)
        if self.fixed or small is None or len(bands) <= 2:
            return self
        gone = min(small, len(self.cuts) - 1)
        cuts = self.cuts[:gone] + self.cuts[gone + 1 :]
        return replace(self, cuts=cuts, of_row=self.of_row - (self.of_row > gone)).joined(enough)


def groupings(
    asked: Sequence[str],
    schema: Schema,
    read: SiteTable,
    person: NDArray[np.uint64],
    whole: Callable[[], Table],
) -> list[Grouping]:
    """Each of `asked` is NAME, or NAME=CUT,CUT. With none, the features of age, sex and ethnicity.

    `whole` gives the file with all its columns, for a name that is no feature.
    """
    plain = {
        each.name: each for each in schema.features if isinstance(each, NumericFeature | CategoryFeature)
    }
    found: dict[str, Grouping] = {}
    for each in asked or [name for name in plain if _USUAL & _words(name)]:
        name, cuts = (each, ()) if each in plain else _parse(each)
        if len(features := named(list(plain), name)) == 1:
            name, values = features[0], _decoded(plain[features[0]], schema, read)
        else:
            name, values = _column(whole(), name, read)
        if name in found:
            raise InputError(f"`by` names {name} twice; give all its cuts at once, as in {name}=40,60")
        found[name] = _grouped(name, values, cuts, person)
    return list(found.values())


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _parse(text: str) -> tuple[str, tuple[float, ...]]:
    name, sign, listed = text.rpartition("=")
    if not sign:
        return text.strip(), ()
    try:
        cuts = sorted({float(each) for each in listed.split(",")})
    except ValueError:
        cuts = []
    if not (cuts and all(map(isfinite, cuts))):
        raise InputError(
            f"`by`: give a column, or a column and numbers to cut it at, as in age=40,60; got {text}"
        )
    return name.strip(), tuple(cuts)


def _decoded(feature: NumericFeature | CategoryFeature, schema: Schema, read: SiteTable) -> pd.Series:
    """From the model's inputs, so that the site's map has been applied: its units, codes and dates."""
    at, start = schema.features.index(feature), 0
    for before in schema.features[:at]:
        start += len(before.columns)
    x, empty = read.records.x[:, start : start + len(feature.columns)].astype(np.float64), read.missing[:, at]
    if isinstance(feature, NumericFeature):
        # Without the rounding, float32 would put some people of exactly 60 under 60.
        values = (x[:, 0] * feature.scale + feature.centre).round(5 - ceil(log10(feature.scale)))
        return pd.Series(np.where(empty, np.nan, values))
    # Only its own category's input is above zero, or is zero where that category has every share.
    codes = (x * INDICATOR_SCALE + np.array(feature.shares) + (x > 0)).argmax(axis=1)
    return pd.Series(pd.Categorical.from_codes(np.where(empty, _EMPTY, codes), pd.Index(feature.categories)))


def _column(table: Table, name: str, read: SiteTable) -> tuple[str, pd.Series]:
    by_name = {column.name: column for column in table.columns}
    column = by_name[select_one(list(by_name), name, "`by`", table.name)]
    if len(column.codes) != len(read.records):
        raise InputError(f"`by`: {column.name} has no value for each record; name a feature of the schema")
    if numbers := read_numbers(table, [column], []):
        return column.name, pd.Series(numbers[column.name])
    texts = np.array([text or None for text in spellings(column)], object)[column.codes]
    return column.name, pd.Series(pd.Categorical(texts, sorted(set(texts) - {None}, key=natural)))


def _grouped(name: str, values: pd.Series, cuts: tuple[float, ...], person: NDArray[np.uint64]) -> Grouping:
    known, numeric = values.dropna(), not isinstance(values.dtype, pd.CategoricalDtype)
    if cuts and not numeric:
        raise InputError(f"`by`: {name} holds categories, which cannot be cut; give its name alone")
    # The model's inputs are clipped, so a cut beyond them would put everyone on the wrong side of it.
    if beyond := [cut for cut in cuts if not known.min() < cut <= known.max()]:
        raise InputError(
            f"`by`: every {name}, as the model reads it, is on one side of {beyond[0]:g}; leave that cut out"
        )
    if numeric and (cuts or known.nunique() > _MAX_CODES):
        edges = cuts or _usual_cuts(name, known)
        of_row = np.where(values.isna(), _EMPTY, np.searchsorted(edges, values, side="right"))
        return Grouping(name, of_row, cuts=edges, fixed=bool(cuts))
    if has_too_many_categories(known.nunique(), len(known)):
        raise InputError(
            f"`by`: {name} has {known.nunique():,} different values, as an id or a date would; name a column "
            "of numbers, or of a few categories"
        )
    coded = pd.Categorical(values)
    # A rare value is not even named, since that alone could point to a patient.
    common = [at for at in range(len(coded.categories)) if len(set(person[coded.codes == at])) >= MIN_SHOWN]
    places = np.full(len(coded.categories) + 1, len(common))
    places[common], places[_EMPTY] = range(len(common)), _EMPTY
    names = [f"{each:z.10g}" if numeric else str(each) for each in coded.categories[common]]
    return Grouping(name, places[coded.codes], (*names, "rarer values"))


def _usual_cuts(name: str, known: pd.Series) -> tuple[float, ...]:
    """Round ages for adults, or else quartiles."""
    if "age" in _words(name) and known.min() < _AGES[0] and _AGES[-1] < known.max() < 130:
        return _AGES
    quartiles = {float(f"{each:.3g}") for each in known.quantile([0.25, 0.5, 0.75])}
    inside = sorted(each for each in quartiles if known.min() < each <= known.max())
    return tuple(inside) or (float(known[known > known.min()].median()),)
