"""A finished study: its tidy table, statistics, figures and files."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import ValidationError
from pydantic_core import to_json

from capc.errors import InputError
from capc.files import user_path, write_whole, writing
from capc.study.results import markup
from capc.study.results.captions import whom, without_id
from capc.study.results.default_views import default_figures, default_tables
from capc.study.results.summary import pair, summarise
from capc.study.results.tables import build, gain_tables
from capc.study.results.tidy import LAST, RunResult, Tidy
from capc.study.results.views import Axes, FigureView, TableView, check_views
from capc.wording import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class StudyResults:
    def __init__(
        self,
        title: str,
        description: str,
        axes: Axes,
        entries: Sequence[RunResult],
        trials: pd.DataFrame | None = None,
        tables: Sequence[TableView] = (),
        figures: Sequence[FigureView] = (),
    ) -> None:
        check_views(axes, [*tables, *figures])
        self.title, self.description = title, description
        self.axes = {axis: list(values) for axis, values in axes.items()}
        self.tidy = Tidy(self.axes, entries)
        self.entries = self.tidy.entries
        self.caveats = tuple(without_id(self.tidy.rows))
        """What a reader must know about the ε of these runs."""
        self.holds_against = tuple(whom(self.tidy))
        """Whom it holds against, in one line for each kind of run."""
        self.trials = self.tidy.in_order(pd.DataFrame() if trials is None else trials)
        self.tables = list(tables) or default_tables(self.tidy)
        self.figures = list(figures) or default_figures(self.tidy)

    def __repr__(self) -> str:
        return f"<StudyResults {self.title!r}: {counted(len(self.entries), 'run')}>"

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each measure of each run."""
        return self.tidy.public(self.tidy.rows)

    def summary(self, *, per_round: bool = False, per_querier: bool = False) -> pd.DataFrame:
        """The mean over seeds, its 95% t interval (low, high), max and n. An ε has only max and n.

        Args:
            per_round: Give a row for each round, and not only for the last.
            per_querier: Give a row for each querier, and not their mean.
        """
        rows = self.tidy.rows if per_round else self.tidy.rows[self.tidy.rows[LAST]]
        by = [*self.axes, *["querier"] * per_querier, *["round"] * per_round, "stage", "label"]
        return self.tidy.public(summarise(rows, by))

    def paired(self) -> pd.DataFrame:
        """The gain of "after" over "before", paired by seed.

        Holm's adjustment is over one metric's tests: the means over labels are one family, and the
        single labels another.
        """
        return self.tidy.public(pair(self.tidy.rows, list(self.axes)))

    def figure(self, name: str | FigureView | None = None, /, **fields: Any) -> Figure:
        """One of the study's figures by name, or a new one from a `[[figure]]` entry's keys, or both.

        Args:
            name: The figure to start from. With no arguments at all, the study's first.
            **fields: Keys of a `[[figure]]` entry, such as `x` and `metric`.
        """
        from capc.study.results.figures import draw  # matplotlib is slow to load

        known = {view.name: view for view in self.figures}
        if name is None and not fields:
            name = next(iter(known), None)
        if isinstance(name, str) and name not in known:
            raise InputError(f"there is no figure {name!r}; choose from: {', '.join(known)}")
        base = known[name] if isinstance(name, str) else name
        given = base.model_dump(exclude_unset=True) if base else {"name": "figure"}
        try:
            view = FigureView.model_validate(given | fields)
        except ValidationError as error:
            problems = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
            raise InputError(f"figure: {problems}") from None
        view.check(self.axes, own_metrics=list(self.tidy.rows["metric"].cat.categories))
        return draw(self.tidy, view)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the tables, figures and report. Each replaces an earlier one whole.

        Args:
            folder: Where they go. It is made if it is missing.
        """
        from capc.study.results.figures import draw, image  # matplotlib is slow to load
        from capc.study.results.report import render

        out, tidy = user_path(folder), self.tidy
        with writing(out):
            (out / "figures").mkdir(parents=True, exist_ok=True)

        def write(name: str, text: str) -> None:
            write_whole(out / name, text.encode(errors="replace"))

        # The numbers of a long study reach the disk before anything is drawn from them.
        write("results.csv", markup.to_csv(self.table))
        write_whole(out / "results.json", self._json())
        gains = pair(tidy.rows, list(self.axes))
        write("summary.csv", markup.to_csv(self.summary()))
        write("paired.csv", markup.to_csv(tidy.public(gains)))
        write("tuning.csv", markup.to_csv(self.trials))
        tables = [*(build(tidy, view) for view in self.tables), *gain_tables(tidy, gains)]
        write("tables.md", markup.markdown(self.title, tables))
        write("tables.tex", markup.latex(tables))
        pictures = []
        for view in self.figures:
            figure = draw(tidy, view)
            pictures.append((view, png := image(figure, "png")))
            write_whole(out / "figures" / f"{view.name}.png", png)
            figure.set_layout_engine("none")  # it is laid out now, which is the slow part
            write_whole(out / "figures" / f"{view.name}.pdf", image(figure, "pdf"))
        write("report.html", render(tidy, tables, pictures, **self._heading()) + "\n")

    def _heading(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "description": self.description,
            "caveats": self.caveats,
            "holds_against": self.holds_against,
            "axes": self.axes,
        }

    def _json(self) -> bytes:
        runs = [
            {
                "coordinates": {axis: entry.coordinates[axis] for axis in (*self.axes, "seed")},
                "tuned": entry.tuned,
                **entry.record.model_dump(exclude={"format", "version", "measures"}),
            }
            for entry in self.entries
        ]
        content = {"format": "capc-study-results", "version": 1, **self._heading(), "cells": runs}
        return to_json(content, indent=2, inf_nan_mode="strings", serialize_unknown=True) + b"\n"
