"""The report's charts, as SVG images that need no other file."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from capc.learn.metrics import Gain
from capc.wording import TOO_FEW, printable

BETTER, WORSE, UNCLEAR, INK, RULE = "#0b7261", "#b3401f", "#6b7785", "#1c2530", "#e2e6ea"
STYLE: dict[Any, Any] = {
    # A label's name is never a formula, and the browser has fonts for more scripts than we do.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": INK,
}
_ROW_INCHES, _LETTER_INCHES = 0.3, 0.075


def gain_chart(rows: Sequence[tuple[str, Gain]], *, inches: float) -> str:
    """A dot and an interval for each row, as a data URI. The first row is the summary."""
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(inches, 0.7 + _ROW_INCHES * len(rows)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(0, color=INK, linewidth=0.8)
        for place, (_, gain) in enumerate(rows):
            colour = BETTER if gain.low > 0 else WORSE if gain.high < 0 else UNCLEAR
            axes.plot([gain.low, gain.high], [place, place], color=colour, linewidth=2)
            fill = "white" if gain.too_few else colour
            axes.plot(gain.mean, place, "o" if place else "D", color=colour, mfc=fill, markersize=6)
        letters = int(0.42 * inches / _LETTER_INCHES)
        axes.set_yticks(range(len(rows)), [shorten(printable(name), letters) for name, _ in rows])
        axes.get_yticklabels()[0].set_fontweight("bold")
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_xlabel("gain in AUC" + f"\n(hollow: {TOO_FEW})" * any(gain.too_few for _, gain in rows))
        axes.xaxis.set_major_locator(MaxNLocator(int(inches)))
        axes.grid(axis="x", color=RULE)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        return as_uri(figure)


def as_uri(figure: Figure) -> str:
    """Call this under `STYLE`."""
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def shorten(name: str, letters: int) -> str:
    """Names often differ only at one end, so keep both."""
    half = letters // 2
    return name if len(name) <= letters else f"{name[:half]}…{name[1 - half :]}"
