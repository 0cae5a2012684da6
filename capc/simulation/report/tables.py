"""What the queriers asked and were told, as CSV files with one row for each query."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capc.mechanisms import Powerset
from capc.simulation.result import Result
from capc.spreadsheets import as_text


def write_tables(result: Result, folder: Path) -> None:
    keys, scores = _keys(result), result.answer.scores
    _write(folder / "labels.csv", keys, *_labels(result))
    _write(folder / "queries.csv", keys, result.split.schema.columns, result.cases.x)
    if scores is not None:
        _write(folder / "scores.csv", keys, _counts(result, scores.shape[1]), scores)


def _keys(result: Result) -> dict[str, np.ndarray]:
    """The leading columns, which say whose query a row is and which record it is about."""
    keys, asked = {}, [each.cases for each in result.outcomes if each.cases is not None]
    if len(asked) > 1:
        keys["querier"] = np.repeat(np.arange(1, len(asked) + 1), [len(cases) for cases in asked])
    if result.ask == "cases":
        holdings = zip(result.split.queriers, asked, strict=True)
        keys["source_row"] = np.concatenate([own.pool_positions[cases.rows] for own, cases in holdings])
    return keys


def _labels(result: Result) -> tuple[Sequence[str], np.ndarray]:
    answer = result.answer
    if result.class_column is None:
        return result.labels, np.where(answer.answered, np.where(answer.labels, "1", "0"), "")
    classes = np.array([as_text(name) for name in result.labels])
    return [result.class_column], np.where(answer.answered, classes[answer.labels], "")[:, None]


def _counts(result: Result, width: int) -> Sequence[str]:
    mechanism, labels = result.answer.mechanism, result.labels
    if isinstance(mechanism, Powerset):
        return ["{" + ", ".join(np.array(labels)[chosen]) + "}" for chosen in mechanism.classes(len(labels))]
    return labels if width == len(labels) else [f"count {at + 1}" for at in range(width)]


def _write(path: Path, keys: dict[str, np.ndarray], header: Sequence[str], rows: Iterable[Any]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        # Quoted, so that a spreadsheet which splits at semicolons finds no new cell inside a name.
        csv.writer(file, quoting=csv.QUOTE_ALL).writerow(map(as_text, [*keys, *header]))
        writer = csv.writer(file)
        for row, *key in zip(rows, *keys.values(), strict=True):
            risky = any(isinstance(cell, str) and ";" in cell for cell in row[:1])
            (csv.writer(file, quoting=csv.QUOTE_ALL) if risky else writer).writerow([*key, *row])
