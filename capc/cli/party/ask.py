"""`capc ask`: cases to a labels file."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json, Overwrite, errors, progress_bars, report, say, warning_lines
from capc.cli.stopping import Stopped, stoppable
from capc.data.options import Options
from capc.errors import InputError
from capc.rounding import at_least
from capc.wording import counted

_MAX_PROBES = 100_000


@reads_records
def ask(
    out: Annotated[Path, Option(help="The labels file to write. A .round file goes beside it.")],
    cases: Annotated[Path | None, Argument(help="The cases to label. Not with --probes.")] = None,
    epsilon: Annotated[float | None, Option(help="What this round may cost any one person.")] = None,
    sigma: Annotated[float | None, Option(help="Or the noise on each count, in votes.")] = None,
    probes: Annotated[
        int | None, Option(min=1, max=_MAX_PROBES, help="Ask so many made-up queries, which teach more.")
    ] = None,
    records: Annotated[Path | None, Option(help="With --probes: this site's labelled records.")] = None,
    seed: Annotated[int, Option(min=0, help="With --probes: another seed gives other probes.")] = 0,
    mechanism: Annotated[
        str | None, Option(help="binary, clipped, powerset, gnmax or lnmax. Default: binary, or gnmax.")
    ] = None,
    tau: Annotated[float | None, Option(help="clipped: the clip. powerset: the most positives.")] = None,
    clip: Annotated[str | None, Option(help="clipped: l2 (the default) or top.")] = None,
    threshold: Annotated[float | None, Option(help="Abstain below this noisy lead, in votes.")] = None,
    release: Annotated[str, Option(help="labels, or scores where the consortium allows them.")] = "labels",
    publish: Annotated[
        bool, Option("--publish", help="Under the guardian's noise: add it once more, to publish labels.")
    ] = False,
    again: Annotated[bool, Option("--again", help="Pay for a new vote on what was asked before.")] = False,
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Ask the consortium to label cases. Run again, the same command resumes, and never pays twice."""
    if (epsilon is None) == (sigma is None):
        raise InputError(
            "say what to spend with one of --epsilon and --sigma; `capc status` shows what is left"
        )
    if (cases is None) == (probes is None) or (probes is None) != (records is None):
        raise InputError("give either a file of cases, or --probes N with --records and this site's records")
    from capc.learn.voting import choose_mechanism
    from capc.party.querier import asking
    from capc.party.querier.files import QuerierFiles

    site = QuerierFiles(config, Options(**reading))
    if probes and records:
        question = asking.about_probes(site, records, probes, seed)
    else:
        assert cases is not None
        question = asking.about_cases(site, cases)
    options: dict[str, Any] = {
        "tau": tau,
        "clip": clip,
        "threshold": threshold,
        "release": release,
        "publish": publish,
    }
    chosen = choose_mechanism(
        mechanism,
        site.schema,
        site.consortium.policy,
        queries=len(question.x),
        epsilon=epsilon,
        sigma=sigma,
        **options,
    )
    # Now, while there is time to stop.
    for line in warning_lines(site.warnings):
        say(line, errors)
    try:
        with progress_bars() as bars, stoppable(bars) as progress:
            receipt = asking.ask_into(
                out, site, question, chosen, again=again, overwrite=overwrite, progress=progress
            )
    except Stopped as stopped:
        stopped.args = (f"{stopped}; repeat the command to resume, for no second charge",)
        raise
    facts = asking.summarise(site, question, receipt, out)
    report(json, facts, *_lines(facts))


def _lines(facts: dict[str, Any]) -> list[str]:
    asked = counted(facts["queries"], facts["ask"].removesuffix("s"))
    lines = [
        f"asked     {asked}, by {facts['mechanism']} voting with σ = {at_least(facts['sigma'])}",
        f"noise     {facts['total_noise']:,.4g} votes in all on each count, as a standard deviation",
        f"answered  {facts['answered']:,} of {counted(facts['cells'], 'label')}",
        f"price     ε = {at_least(facts['epsilon'])} at δ = {facts['delta']:g}",
    ]
    if facts["spent"] is not None:
        cap = f" of {facts['cap']:g}" if math.isfinite(facts["cap"]) else ""
        lines.append(f"in all    ε = {at_least(facts['spent'])}{cap}")
    lines.append(f"promise   {facts['holds_against']}")
    lines.append(f"voted     {', '.join(facts['voters'])}, with {counted(facts['teachers'], 'teacher')}")
    lines += [f"left out  {name}: {reason}" for name, reason in facts["left_out"].items()]
    lines.append(f"clipped   {counted(facts['clipped'], 'value')} outside the schema's bounds")
    if facts["resumed"]:
        lines.append("This finished a round that an earlier run began. It is charged once in all.")
    elif not facts["charged"]:
        lines.append("Nothing was spent now: this round was paid for before. --again pays for a new vote.")
    return [*lines, f"Labels: {facts['out']}. Keep {facts['out']}.round beside it."]
