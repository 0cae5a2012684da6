"""A label's ROC curve and calibration plot, as images that need no other file."""

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from capc.model_card.figures import Judged
from capc.simulation.report.charts import BETTER, INK, RULE, STYLE, UNCLEAR, as_uri

_INCHES = 3.6, 3.1


def roc_chart(judged: Judged) -> str:
    caught, cleared = judged.overall.sensitivity, judged.overall.specificity
    assert caught and cleared
    with rc_context(STYLE):
        figure, axes = _square(1.0, "false alarms (1 - specificity)", "cases caught (sensitivity)")
        axes.plot(*zip(*judged.roc, strict=True), color=BETTER, linewidth=2, clip_on=False)
        axes.plot(
            1 - cleared.value, caught.value, "o", color=INK, clip_on=False, label="the model's decision"
        )
        axes.legend(loc="lower right", frameon=False, handletextpad=0)
        return as_uri(figure)


def calibration_chart(judged: Judged) -> str:
    top = max(max(risk, seen.high) for risk, seen in judged.calibration)
    with rc_context(STYLE):
        figure, axes = _square(min(1.0, 1.05 * top), "predicted risk", "observed share")
        for risk, seen in judged.calibration:
            axes.plot([risk, risk], [seen.low, seen.high], color=BETTER, linewidth=1.2, clip_on=False)
            axes.plot(risk, seen.value, "o", color=BETTER, markersize=4, clip_on=False)
        return as_uri(figure)


def _square(top: float, across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=_INCHES)
    axes = figure.add_axes((0.17, 0.14, 0.77, 0.83))
    axes.set(xlim=(0, top), ylim=(0, top), xlabel=across, ylabel=up)
    axes.plot([0, top], [0, top], color=UNCLEAR, linewidth=0.8, linestyle="--")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(PercentFormatter(1, decimals=0 if top > 0.05 else None))
    axes.grid(color=RULE)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure, axes
