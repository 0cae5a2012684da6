"""What the commands that run a job of sums print alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from capc.cli.shared import progress_bars
from capc.cli.stopping import Stopped, stoppable
from capc.progress import Progress
from capc.rounding import at_least
from capc.wording import counted, traffic

DRY_RUN = "This was a dry run, and spent nothing."


@contextmanager
def resumable() -> Iterator[Progress]:
    from capc.party.querier.jobs import RESUME

    try:
        with progress_bars() as bars, stoppable(bars) as progress:
            yield progress
    except Stopped as stopped:
        stopped.args = (f"{stopped}; {RESUME}",)
        raise


def job_lines(facts: dict[str, Any]) -> list[str]:
    from capc.party.querier.jobs import report_lines

    lines = report_lines(facts) + traffic(facts.get("traffic", ()), 10)
    if facts["spent"] is not None:
        lines.append(f"in all    ε = {at_least(facts['spent'])} of {facts['cap']:g} is spent")
    if facts["finished_before"]:
        lines.append("Nothing was spent now: this job was paid for before. --again pays for a new one.")
    elif facts["replayed"]:
        lines.append(f"An earlier run got through {counted(facts['replayed'], 'sum')}. Each is charged once.")
    return lines
