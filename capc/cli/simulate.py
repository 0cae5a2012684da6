"""`capc simulate`: play a whole consortium on one table, and show what the querier gains."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Option

from capc.cli.shared import (
    Data,
    Delta,
    Ignore,
    Json,
    Labels,
    Mechanism,
    Person,
    console,
    print_json,
    progress_bars,
    say,
)
from capc.cli.stopping import stoppable
from capc.study import wording
from capc.study.wording import at_least, counted

if TYPE_CHECKING:
    from capc.study.result import Result


def simulate(
    data: Data = None,
    labels: Labels = None,
    person: Person = None,
    ignore: Ignore = None,
    answerers: Annotated[int, Option(help="How many answering parties, each a process.")] = 4,
    teachers: Annotated[
        int | None, Option(help="Teachers over all answerers. Default: from the declared sizes.")
    ] = None,
    querier_records: Annotated[
        int | None, Option(help="The querier's labelled rows. Default: 15%, up to 300.")
    ] = None,
    pool: Annotated[
        int | None, Option(help="The querier's unlabelled rows. Default: 15%, up to 6,000.")
    ] = None,
    model: Annotated[str, Option(help="The kind of teachers and student: linear or mlp.")] = "linear",
    mechanism: Mechanism = "binary",
    epsilon: Annotated[float, Option(help="The most that the run costs any one person.")] = 8.0,
    delta: Delta = 1e-5,
    queries: Annotated[int | None, Option(help="Cases to ask about. Default: from the budget.")] = None,
    ask: Annotated[str, Option(help="What the queries are: cases, from the pool.")] = "cases",
    release: Annotated[str, Option(help="What the querier is told: labels.")] = "labels",
    engine: Annotated[
        str, Option(help="secure, or plaintext, which is faster and keeps nothing confidential.")
    ] = "secure",
    seed: Annotated[int, Option(help="Fixes the split, teachers and queries; never the noise.")] = 0,
    out: Annotated[Path | None, Option(help="A folder for the result, labels, models and report.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier run's files in --out.")
    ] = False,
    json: Json = False,
) -> None:
    """Play a whole consortium on one table, and measure what the querier gains."""
    with progress_bars() as bars, stoppable(bars) as progress:
        from capc.data.load import load
        from capc.study.simulate import simulate as run

        progress("reading of the data", 0, 1)
        dataset = load(data, labels=labels, person=person, ignore=ignore)
        progress("reading of the data", 1, 1)
        result = run(
            dataset,
            answerers=answerers,
            teachers=teachers,
            querier_records=querier_records,
            pool=pool,
            model=model,
            mechanism=mechanism,
            epsilon=epsilon,
            delta=delta,
            queries=queries,
            ask=ask,
            release=release,
            engine=engine,
            seed=seed,
            out=out,
            overwrite=overwrite,
            progress=progress,
        )
    if json:
        print_json(result.as_dict())
        return
    _show(result)
    if out is not None:
        say(f"Report: {out / 'report.html'}")


def _show(result: "Result") -> None:
    parts = result.split
    say(
        f"{result.dataset}: {counted(len(result.labels), 'label')}, "
        f"{counted(len(parts.querier), 'row')} at the querier, {len(parts.test):,} to test on"
    )
    table = Table("", box=None, pad_edge=False)
    for title in ("ACC", "BAC", "AUC", "mAP"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("", style="dim")
    for name, metrics in result.metrics.items():
        scores = map(wording.score, metrics.as_dict().values())
        table.add_row(name, *scores, wording.MODELS[name], style="bold" if name == "after" else None)
    console.print("", table, "", sep="\n")
    say(f"Gain in AUC: {wording.change(result.gain.mean)} (95% interval {wording.interval(result.gain)})")
    say(wording.verdict(result))
    console.print()
    for title, text in _facts(result).items():
        say(f"{title:<8} {text}")
    for note in result.as_dict()["notes"]:
        say(f"note: {note}")


def _facts(result: "Result") -> dict[str, str]:
    phases = ", ".join(f"{phase} {wording.duration(seconds)}" for phase, seconds in result.seconds.items())
    return {
        "privacy": f"ε = {at_least(result.epsilon)} enforced at δ = {at_least(result.delta)}; "
        f"{result.settings.mechanism} voting with σ = {at_least(result.sigma)}",
        "round": f"{counted(result.queries, 'query', 'queries')} to {counted(result.teachers, 'teacher')} at "
        f"{counted(result.settings.answerers, 'answerer')}; {counted(result.clipped, 'value')} clipped",
        "engine": f"{result.engine}: separate processes over mutual TLS, {wording.size(result.bytes)} sent"
        if result.confidential
        else "PLAINTEXT: no cryptography, nothing sent, nothing confidential",
        "time": f"{wording.duration(result.total_seconds)}: {phases}",
    }
