"""Put rows in groups by one column, for `split_by` and `report_by`."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.dataset import Dataset
from capc.data.parsing.codes import MAX_CATEGORIES, has_too_many_categories, spellings
from capc.data.parsing.numbers import read_numbers
from capc.data.parsing.selection import select_one
from capc.data.text import natural
from capc.errors import InputError

NO_GROUP = -1
BINS = 4
_MAX_CODES = 12  # so few different numbers are codes, and each is a group


@dataclass(frozen=True, eq=False)
class Groups:
    column: str
    names: tuple[str, ...]
    of_row: NDArray[np.intp] = field(repr=False)  # NO_GROUP where the cell is empty or its value unknown


def group_by(data: Dataset, name: str, public: NDArray[np.intp], *, option: str, bins: int = BINS) -> Groups:
    """The `public` rows alone say which groups there are, so no other row can move another."""
    series = _column(data, name, option)
    known = series.iloc[public].dropna()
    numeric = not isinstance(series.dtype, pd.CategoricalDtype)
    if numeric and known.nunique() > _MAX_CODES:
        edges = _edges(known.to_numpy(), max(bins, 2))
        cuts = [f"{edge:.10g}" for edge in edges]
        names = [f"up to {cuts[0]}", *(f"over {a}, up to {b}" for a, b in pairwise(cuts)), f"over {cuts[-1]}"]
        of_row = np.where(series.isna(), NO_GROUP, np.searchsorted(edges, series.to_numpy()))
        return Groups(str(series.name), tuple(names), of_row)
    values = sorted(set(known), key=None if numeric else natural)
    if not values or has_too_many_categories(len(values), len(known)):
        raise InputError(
            f"{option}: {series.name!r} has {len(values):,} different values in {len(public):,} rows. "
            f"Choose a column of numbers, or one with up to {MAX_CATEGORIES} categories."
        )
    names = [f"{value:.15g}" if numeric else value for value in values]
    return Groups(str(series.name), tuple(names), pd.Index(values).get_indexer(series.to_numpy()))


def _edges(values: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """Quantiles, in few digits where that keeps them apart. Each has values on both sides."""
    edges = np.unique(np.quantile(values, np.arange(1, bins) / bins, method="lower"))
    edges = edges[edges < values.max()] if edges[0] < values.max() else np.unique(values)[-2:-1]
    short = np.array([float(f"{edge:.4g}") for edge in edges])
    return short if (np.diff([values.min(), *short, values.max()]) > 0).all() else edges


def _column(data: Dataset, name: str, option: str) -> pd.Series:
    """A feature, or a column that was ignored as one."""
    ignored = {column.name: column for column in data.ignored.columns} if data.ignored else {}
    source = f"{data.name}, among its features and ignored columns,"
    name = select_one([*data.kinds, *ignored], name, option, source)
    if data.ignored is None or name not in ignored:
        return data.features[name]
    column = ignored[name]
    if numbers := read_numbers(data.ignored, [column], []):
        return pd.Series(numbers[name], name=name)
    texts = pd.Categorical([name or None for name in spellings(column)])
    return pd.Series(texts[column.codes], name=name)
