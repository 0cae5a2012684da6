"""A study's folder of results."""

from __future__ import annotations

import csv
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic_core import to_json

from capc.data.export import _as_text
from capc.files import write_whole, writing
from capc.study.grid import markup
from capc.study.grid.figures import draw, image
from capc.study.grid.report import render
from capc.study.grid.summary import pair
from capc.study.grid.tables import build, gain_tables

if TYPE_CHECKING:
    from capc.study.grid.results import StudyResults


def save(results: StudyResults, out: str | PathLike[str]) -> None:
    folder, tidy = Path(out).expanduser(), results.tidy
    with writing(folder):
        (folder / "figures").mkdir(parents=True, exist_ok=True)

    def write(name: str, text: str) -> None:
        write_whole(folder / name, text.encode(errors="replace"))

    # The figures of a long run reach the disk before anything is drawn from them.
    write("results.csv", _csv(results.table))
    write_whole(folder / "results.json", _json(results))
    gains = pair(tidy.rows, list(results.axes))
    write("summary.csv", _csv(results.summary()))
    write("paired.csv", _csv(tidy.public(gains)))
    write("tuning.csv", _csv(results.trials))
    tables = [*(build(tidy, view) for view in results.tables), *gain_tables(tidy, gains)]
    write("tables.md", markup.markdown(results.title, tables))
    write("tables.tex", markup.latex(tables))
    pictures = {}
    for view in results.figures:
        figure = draw(tidy, view)
        pictures[view.name] = image(figure, "png")
        write_whole(folder / "figures" / f"{view.name}.png", pictures[view.name])
        figure.set_layout_engine("none")  # it is laid out now, which is the slow part
        write_whole(folder / "figures" / f"{view.name}.pdf", image(figure, "pdf"))
    write("report.html", render(results, tables, pictures) + "\n")


def _csv(frame: pd.DataFrame) -> str:
    def guarded(cell: Any) -> Any:
        return _as_text(cell) if isinstance(cell, str) else cell

    safe = frame.rename(columns=guarded)
    for name in safe:
        if not pd.api.types.is_numeric_dtype(safe[name]):
            texts = safe[name].map(str, na_action="ignore") if safe[name].dtype == object else safe[name]
            safe[name] = texts.map({text: guarded(text) for text in texts.unique()})
    # Quoted, so that a spreadsheet which splits at semicolons finds no new cell inside a name.
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _json(results: StudyResults) -> bytes:
    cells = [
        {
            "coordinates": {axis: entry.coordinates[axis] for axis in (*results.axes, "seed")},
            "tuned": entry.tuned,
            **entry.record.model_dump(exclude={"format", "version", "measures"}),
        }
        for entry in results.entries
    ]
    content = {
        "format": "capc-study-results",
        "version": 1,
        "title": results.title,
        "description": results.description,
        "axes": results.axes,
        "cells": cells,
    }
    return to_json(content, indent=2, inf_nan_mode="strings", serialize_unknown=True) + b"\n"
