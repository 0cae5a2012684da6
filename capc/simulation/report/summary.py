"""A simulation's result, as the terminal shows it."""

from collections.abc import Iterable, Iterator

from rich.table import Table
from rich.text import Text

from capc import wording
from capc.learn.metrics import Gain
from capc.rounding import at_least
from capc.simulation.report import phrases
from capc.simulation.result import Result
from capc.wording import change, counted, interval, score


def summary(result: Result) -> Iterator[str | Table]:
    """Lines and tables. A line may hold the user's text."""
    parts, queriers = result.split, len(result.outcomes)
    words = ("class", "classes") if result.class_column else ("label", "labels")
    holder = "the querier" if queriers == 1 else f"each of {queriers} queriers"
    yield (
        f"{result.dataset}: {counted(len(result.labels), *words)}, "
        f"{counted(len(parts.querier), 'row')} at {holder}, {len(parts.test):,} to test on"
    )
    yield from ("", _models(result), "")
    gain = "Gain in AUC" if queriers == 1 else "Mean gain in AUC"
    yield f"{gain}: {change(result.gain.mean)} ({wording.with_interval(result.gain)})"
    yield from filter(None, (phrases.verdict(result), phrases.advice(result)))
    yield ""
    if queriers > 1:
        numbered = enumerate(zip(result.outcomes, parts.queriers, strict=True), start=1)
        rows = [
            (str(at), len(own.records if o.cases is None else o.cases), o.before.auc, o.after.auc, o.gain)
            for at, (o, own) in numbered
        ]
        yield from (_gains("querier", "rows" if result.job else "queries", rows), "")
    if result.subgroups:
        rows = [(g.name, g.rows, g.before, g.after, g.gain) for g in result.subgroups]
        yield from (_gains(str(result.settings.report_by), "rows", rows), "")
    yield from (f"{title:<8} {text}" for title, text in _facts(result))
    yield from (f"note: {note}" for note in result.as_dict()["notes"])


def _models(result: Result) -> Table:
    table = _table("", "ACC", "BAC", "AUC", "mAP")
    table.add_column("", style="dim")
    for name, metrics in result.metrics.items():
        scores = map(score, metrics.as_dict().values())
        table.add_row(name, *scores, phrases.models(result)[name], style="bold" if name == "after" else None)
    return table


def _gains(title: str, counts: str, rows: Iterable[tuple[str, int, float, float, Gain]]) -> Table:
    table = _table(title, counts, "AUC before", "after", "gain", "95% interval")
    for name, count, before, after, gain in rows:
        figures = f"{count:,}", score(before), score(after), change(gain.mean), interval(gain)
        table.add_row(Text(wording.printable(name)), *figures)
    return table


def _table(first: str, *numbers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(Text(wording.printable(first)), overflow="fold")
    for title in numbers:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _facts(result: Result) -> Iterator[tuple[str, str]]:
    yield (
        "privacy",
        f"ε = {at_least(result.epsilon)} enforced at δ = {at_least(result.delta)}, in the worst case",
    )
    yield "", result.holds_against
    if (data_dependent := result.data_dependent_epsilon) is not None:
        yield "", f"data-dependent ε = {at_least(data_dependent)}: {phrases.data_dependent(result)}"
    answerers = counted(len(result.split.sites), "answerer")
    if result.job:
        yield "model", f"one {phrases.shared_model(result)}, from {counted(result.job.sums, 'noisy sum')}"
        yield "people", f"about {result.job.people:,} at {answerers}, as they declare"
        yield "noise", phrases.noise(result)
    else:
        yield "vote", f"{phrases.voting(result)}; {result.answered:.1%} answered"
        yield "noise", phrases.noise(result)
        yield "protocol", phrases.protocol(result)
        clipped = f"; {counted(result.clipped, 'value')} clipped" if result.ask == "cases" else ""
        yield "asked", phrases.asked(result) + clipped
        yield "teachers", f"{result.teachers:,} ({', '.join(result.settings.teacher_models)}) at {answerers}"
    if result.engine == "crypten":
        yield "engine", f"CRYPTEN, unfit for deployment: two processes, {wording.size(result.bytes)} sent"
    elif result.confidential:
        yield (
            "engine",
            f"{result.engine}: separate processes over mutual TLS, {wording.size(result.bytes)} sent",
        )
    else:
        yield "engine", "PLAINTEXT: no cryptography, nothing sent, nothing confidential"
    phases = ", ".join(f"{phase} {wording.duration(seconds)}" for phase, seconds in result.seconds.items())
    yield "time", f"{wording.duration(result.total_seconds)}: {phases}"
