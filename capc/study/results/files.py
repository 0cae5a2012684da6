"""A study's folder of results."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pydantic_core import to_json

from capc.files import user_path, write_whole, writing
from capc.spreadsheets import as_text
from capc.study.results import markup
from capc.study.results.figures import draw, image
from capc.study.results.report import render
from capc.study.results.summary import pair
from capc.study.results.tables import build, gain_tables

if TYPE_CHECKING:
    from capc.study.results.results import StudyResults


def save(results: StudyResults, out: str | PathLike[str]) -> None:
    folder, tidy = user_path(out), results.tidy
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
    """Each distinct value is formatted once, which is several times faster than `DataFrame.to_csv`."""
    columns = []
    for _, column in frame.items():
        if column.dtype == object:  # mixed types: `factorize` takes true for 1, and cannot hash a dict
            columns.append([_field(cell) for cell in column])
        else:
            codes, values = pd.factorize(column)
            columns.append(np.array([*map(_field, values.tolist()), ""], object)[codes].tolist())
    rows = map(",".join, zip(*columns, strict=True))
    return "\n".join([",".join(map(_field, frame.columns)), *rows, ""])


def _field(cell: Any) -> str:
    if isinstance(cell, int | float) or cell is None:
        return "" if pd.isna(cell) else str(cell)
    # Always quoted, so that a spreadsheet which splits at semicolons finds no new cell inside a name.
    return '"' + as_text(str(cell)).replace('"', '""') + '"'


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
        "caveats": results.caveats,
        "axes": results.axes,
        "cells": cells,
    }
    return to_json(content, indent=2, inf_nan_mode="strings", serialize_unknown=True) + b"\n"
