"""Statistics over seeds. A seed's queriers share teachers and test people, so they count as one draw."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.stats.multitest import multipletests

from capc.study.results.tidy import CHANGED, LAST, NO_ID, PLAINTEXT, SOME_FEW, TOO_FEW, UNPROVEN

BOUNDS = ("epsilon", "data_dependent_epsilon")
"""Summarised by their maximum: a mean of bounds bounds nothing."""
_CONFIDENCE = 0.95
# The order of Privacy is from the strongest promise to none, so a group gets its weakest.
_MARKS = dict.fromkeys(["privacy", UNPROVEN, PLAINTEXT, NO_ID, CHANGED, TOO_FEW, SOME_FEW], "max")


def summarise(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """One row for each metric in each group: mean, low, high, max and n. A bound has only max and n."""
    keys = [*by, "metric"]
    rows = rows[rows["value"].notna()]
    seeds = _per_seed(rows.assign(max=rows["value"]), keys, {"value": "mean", "max": "max"})
    seeds["max"] = seeds["max"].where(seeds["metric"].isin(BOUNDS), seeds["value"])
    summary = _over_seeds(seeds, keys, {"max": "max"})
    summary.loc[summary["metric"].isin(BOUNDS), ["mean", "low", "high"]] = np.nan
    return summary[[*keys, "mean", "low", "high", "max", "n", *_MARKS]]


def pair(rows: pd.DataFrame, axes: Sequence[str]) -> pd.DataFrame:
    """The last round's "after" against the same querier's "before", with a two-sided t test over seeds."""
    keys, same = [*axes, "label", "metric"], ["cell", "querier", "label", "metric"]
    rows = rows[rows[LAST] & rows["value"].notna()]
    before = rows.loc[rows["stage"] == "before", [*same, "value"]].rename(columns={"value": "before"})
    pairs = rows[rows["stage"] == "after"].rename(columns={"value": "after"}).merge(before, on=same)
    pairs["value"] = pairs["after"] - pairs["before"]
    means = {"before": "mean", "after": "mean"}
    gains = _over_seeds(_per_seed(pairs, keys, {"value": "mean", **means}), keys, means)
    gains = _with_interval(gains.assign(error=np.hypot(gains["error"], _doubt(gains, axes))))
    gains["p"] = 2 * stats.t.sf((gains["mean"] / gains["error"]).abs(), gains["n"] - 1)
    # Equal gains leave t undefined. They are usual where every querier kept its old model.
    equal = gains["error"] == 0
    gains.loc[equal, "p"] = np.where(gains.loc[equal, "mean"] == 0, 1.0, np.nan)
    families = gains["p"].groupby([gains["metric"], gains["label"] == ""], observed=True)
    gains["p_holm"] = families.transform(_holm).where(gains["p"].notna())
    columns = [*keys, "before", "after", "mean", "low", "high", "n", "p", "p_holm", *_MARKS]
    return gains[columns].rename(columns={"mean": "gain"})


def _doubt(gains: pd.DataFrame, axes: Sequence[str]) -> pd.Series:
    """The standard error that labels with too few test people add to the mean over the labels.

    All seeds draw on the same few people, so more seeds do not average their luck away. Each such label's
    gain therefore counts as uncertain by its whole size.
    """
    single = gains["label"] != ""
    by = [gains[key] for key in (*axes, "metric")]
    squares = (gains["mean"] ** 2).where(single & gains[TOO_FEW], 0.0).groupby(by, observed=True)
    labels = single.groupby(by, observed=True).transform("sum").clip(lower=1)
    return (squares.transform("sum") ** 0.5 / labels).where(~single, 0.0)


def _holm(family: pd.Series) -> np.ndarray:
    return multipletests(family.fillna(1.0), method="holm")[1]


def _per_seed(rows: pd.DataFrame, keys: list[str], how: dict[str, str]) -> pd.DataFrame:
    return rows.groupby([*keys, "seed"], observed=True).agg(how | _MARKS).reset_index()


def _over_seeds(seeds: pd.DataFrame, keys: list[str], how: dict[str, str]) -> pd.DataFrame:
    groups = seeds.groupby(keys, observed=True)
    values = groups["value"]
    found = groups.agg(how | _MARKS).assign(mean=values.mean(), error=values.sem(), n=values.count())
    found["error"] = found["error"].where(~found[TOO_FEW].astype(bool))
    return _with_interval(found).reset_index()


def _with_interval(found: pd.DataFrame) -> pd.DataFrame:
    half = stats.t.ppf((1 + _CONFIDENCE) / 2, found["n"] - 1) * found["error"]
    return found.assign(low=found["mean"] - half, high=found["mean"] + half)
