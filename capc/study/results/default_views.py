"""What a study shows when its file names no table, or no figure."""

from typing import Any

from capc.study.results.tidy import Tidy
from capc.study.results.views import ASKING, FigureView, TableView, are_numbers

_MODELS = ("before", "after", "control", "shared")
_MAX_LABELS = 40


def varying(tidy: Tidy) -> list[str]:
    return [axis for axis, values in tidy.axes.items() if len(values) > 1]


def _metrics(tidy: Tidy, stage: str) -> list[str]:
    return list(tidy.rows.loc[(tidy.rows["stage"] == stage) & (tidy.rows["label"] == ""), "metric"].unique())


def default_tables(tidy: Tidy) -> list[TableView]:
    scores = _metrics(tidy, "after")
    asking = [f"asking.{name}" for name in ASKING if name in _metrics(tidy, "asking")]
    wanted = {
        "scores": ("The finished models", scores),
        "asking": (
            "What was asked, and its price",
            asking + ["agreement"] * ("agreement" in _metrics(tidy, "labels")),
        ),
    }
    return [
        TableView(name=name, title=title, metrics=tuple(metrics), rows=tuple(varying(tidy)))
        for name, (title, metrics) in wanted.items()
        if metrics
    ]


def default_figures(tidy: Tidy) -> list[FigureView]:
    if "auc" not in _metrics(tidy, "after"):
        return []
    # Numbers make the best x, and ε the best of those.
    axes = sorted(
        varying(tidy), key=lambda axis: (not are_numbers(tidy.axes[axis].values()), axis != "epsilon")
    )

    def figure(name: str, title: str, places: list[str]) -> FigureView:
        where = {axis: next(iter(tidy.axes[axis].values())) for axis in places[3:] if axis != "stage"}
        fields: dict[str, Any] = dict(zip(("x", "lines", "panels"), places, strict=False))
        if "stage" in fields.values():
            fields["stage"] = _MODELS
        return FigureView.model_validate({"name": name, "title": title, "where": where, **fields})

    figures = [
        figure("auc", "AUC on the test data", [*axes[:1], "stage", *axes[1:]] if len(axes) < 2 else axes)
    ]
    if len(axes) < 2 and 2 < len(tidy.rows["label"].cat.categories) <= _MAX_LABELS:
        figures.append(figure("auc-per-label", "AUC for each label", ["label", "stage", *axes]))
    return figures
