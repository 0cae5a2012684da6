"""`capc audit`: attack this installation's own privacy claim."""

from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Exit, Option

from capc.cli.shared import Json, console, print_json, progress_bars, say
from capc.cli.stopping import stoppable

if TYPE_CHECKING:
    from capc.auditing.audit import Audit

BROKEN = 1
"""The exit status when the claim is broken."""


def audit(
    mechanism: Annotated[str, Option(help="binary, clipped, powerset, gnmax, lnmax, sums or all.")] = "all",
    sigma: Annotated[float, Option(help="The noise on each count, in votes.")] = 4.0,
    decisions: Annotated[int, Option(help="How many to draw from each set of teachers.")] = 20_000,
    false_alarm: Annotated[float, Option(help="The most often that correct code fails the audit.")] = 1e-3,
    protocol: Annotated[str, Option(help="dealer or pairwise.")] = "dealer",
    noise: Annotated[str, Option(help="guardian, or shared among three answerers.")] = "guardian",
    json: Json = False,
) -> None:
    """Run the secure protocol on neighbouring sets of teachers, and try to tell them apart."""
    with progress_bars() as bars, stoppable(bars) as progress:
        from capc.auditing.audit import audit as run

        found = run(
            mechanism,
            sigma=sigma,
            decisions=decisions,
            false_alarm=false_alarm,
            protocol=protocol,
            noise=noise,
            progress=progress,
        )
    if json:
        print_json(found.as_dict())
    else:
        _show(found)
    if not found.holds:
        raise Exit(BROKEN)


def _show(found: "Audit") -> None:
    say(
        f"The {found.protocol} protocol with {found.noise} noise at σ = {found.sigma:g}, "
        f"and {found.decisions:,} decisions a side"
    )
    say(f"The claim: {found.holds_against}")
    table = Table(box=None, pad_edge=False)
    table.add_column("", no_wrap=True)
    for title in ("", "TPR", "FPR", "measured", "at least", "claim", ""):
        table.add_column(title, justify="right", no_wrap=True)
    for attack in found.attacks:
        rates = attack.true_positive_rate, attack.false_positive_rate
        table.add_row(
            attack.case,
            "μ" if attack.statistic == "mu" else "ε",
            *(f"{value:.3f}" for value in (*rates, attack.estimate, attack.lower_bound, attack.claim)),
            _verdict(attack.holds),
            style=None if attack.holds else "bold red",
        )
    console.print("", table, "", sep="\n")
    say("μ is Φ⁻¹(TPR) − Φ⁻¹(FPR), against Δ/σ; ε is ln(TPR/FPR), against 2/σ.")
    if found.noise == "shared":
        say(
            "In Δ/σ, σ counts three answerers' parts of the noise: the two that ε rests on, and a colluder's."
        )
    for check in found.independence:
        say(
            f"Independent noise across {check.across}: likeness {check.likeness:.1f}, "
            f"and chance allows {check.limit:.1f}: {_verdict(check.holds)}"
        )
    if found.holds:
        say("No attack beat the claim. An audit can find a fault, but cannot prove that there is none.")
        if not found.has_power:
            say("warning: so few decisions could miss even halved noise; raise --decisions or lower --sigma")
    else:
        say(
            "THE CLAIM IS BROKEN. Do not use this installation on private data. "
            f"Correct code fails this audit with probability {found.false_alarm:g} at most."
        )


def _verdict(holds: bool) -> str:
    return "ok" if holds else "BROKEN"
