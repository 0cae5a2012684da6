"""`capc status` and `capc doctor`."""

from dataclasses import asdict

import typer

from capc.cli.party.options import CONFIG, ConfigFile, report, spending
from capc.cli.shared import Json
from capc.rounding import at_least


def status(config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Show this party, its service, and the budget that is spent."""
    from capc.party.config import Config
    from capc.party.service.status import status_of

    now = status_of(Config.load(config))
    lines = [
        f"{now['name']} ({', '.join(now['roles'])}), with a certificate until {now['expires']}",
        f"Consortium: {now['fingerprint']}",
    ]
    if now["running"] is not None:
        notes = ["running" if now["running"] else "not running", *["paused"] * now["paused"]]
        lines.append(f"Service: {', '.join([*notes, *(f'refuses {name}' for name in now['refuse'])])}")
    lines += spending(now["spent"], now["epsilon"], now["delta"])
    if now["allowance_spent"] is not None:
        lines.append(
            f"Of its allowance of ε = {now['allowance']:g}, it has used {at_least(now['allowance_spent'])}"
        )
    lines += [f"problem: {now[key]}; run `capc doctor`" for key in ("behind", "problem") if now[key]]
    report(json, now, *lines)


def doctor(config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Check everything that a round needs, and say how to fix what is wrong."""
    from capc.party.config import Config
    from capc.party.doctor.checks import examine

    findings = examine(Config.load(config))
    problems = [finding for finding in findings if finding.exit_status]
    lines = []
    for finding in findings:
        lines.append(f"{finding.state:8} {finding.subject}: {finding.message}")
        lines += [f"{'':8} fix: {finding.fix}"] if finding.fix else []
    content = {"ok": not problems, "checks": list(map(asdict, findings))}
    if problems:
        content["error"] = f"{problems[0].message}; {problems[0].fix}"
    report(json, content, *lines, f"Problems: {len(problems) or 'none'}")
    raise typer.Exit(problems[0].exit_status if problems else 0)
