"""A simulation's report: one HTML page that needs no other file and no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from capc import wording
from capc.learn.metrics import MIN_PEOPLE
from capc.simulation.report import phrases
from capc.simulation.report.charts import gain_chart
from capc.simulation.result import PLAINTEXT_WARNING, Result

_WIDE_INCHES, _NARROW_INCHES = 8.6, 3.7


def render(result: Result) -> str:
    pages = Environment(
        loader=PackageLoader("capc"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("at_least", "change", "counted", "duration", "interval", "score", "size", "with_interval"):
        pages.filters[name] = getattr(wording, name)
    pages.filters["number"] = "{:,}".format
    gains = [
        ("all classes" if result.class_column else "all labels", result.gain),
        *zip(result.labels, result.gain.per_label, strict=True),
    ]
    return pages.get_template("report.html").render(
        result=result,
        summary=result.as_dict(),
        models=phrases.models(result),
        verdict=phrases.verdict(result),
        asked=phrases.asked(result),
        voting=phrases.voting(result),
        caveats=result.caveats,
        min_people=MIN_PEOPLE,
        plaintext_warning=PLAINTEXT_WARNING,
        wide_chart=gain_chart(gains, inches=_WIDE_INCHES),
        narrow_chart=gain_chart(gains, inches=_NARROW_INCHES),
    )
