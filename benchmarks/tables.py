"""A benchmark's figures as rows of a Markdown table."""

import numpy as np
from measure import Figures
from workloads import Workload

COLUMNS = ("wall s", "CPU s", "MB", "round trips", "peak MiB", "as in the clear")


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    show(*cells)
    show(*["---"] * len(cells))


def agreement(workload: Workload, figures: Figures) -> str:
    if figures.decisions is None:
        return ""
    same = np.reshape(figures.decisions, np.shape(expected := workload.decisions())) == expected
    if workload.result == "round" and workload.teachers is not None:
        # Only where the lead is one that the noise rarely overturns.
        lead = (workload.teachers.logits(workload.x) > 0).sum(0) - len(workload.teachers) / 2
        same = same[np.abs(lead) > 3 * figures.noise]
    return f"{same.mean():.2%}" if same.size else ""


def cells(workload: Workload, figures: Figures) -> list[str]:
    return [
        f"{figures.seconds:.3g}",
        f"{figures.cpu_seconds:.3g}",
        f"{figures.bytes / 1e6:,.1f}",
        f"{figures.round_trips:,}",
        f"{figures.peak_bytes >> 20:,}",
        agreement(workload, figures),
    ]
