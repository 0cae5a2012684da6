"""The pairwise vote beside SPU's CHEETAH and beside the dealer, and its memory."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import cheetah_peer
import ours
import workloads
from measure import Figures, NotRun
from tables import COLUMNS, agreement, cells, heading, show
from workloads import Workload

PATIENCE = 120.0
"""In seconds, for CHEETAH's ResNet-18. It is one image and one model, so no part stands for the whole."""


@dataclass(frozen=True)
class Task:
    workload: Workload
    repeats: int
    """Of capc's run, after a first. With none, the first counts, start-up and all."""
    teachers: int = 1
    queries: int | None = None
    """CHEETAH gets so many of the teachers and of the queries."""

    @property
    def part(self) -> Workload:
        whole = self.workload
        assert whole.teachers is not None
        return replace(whole, x=whole.x[: self.queries], teachers=whole.teachers[: self.teachers])


def _tasks() -> list[Task]:
    """A run that is cut off ends CHEETAH's parties, so ResNet-18 comes last."""
    return [
        Task(workloads.linear_round(), repeats=0, teachers=8),
        Task(workloads.whole_round(), repeats=0, teachers=2),
        Task(workloads.cnn(), repeats=3, queries=20),
        Task(workloads.resnet(18), repeats=1),
    ]


def run(*, peers: bool, patience: float = PATIENCE) -> None:
    tasks = _tasks()
    own = [ours.run(task.workload, repeats=task.repeats, protocol="pairwise")[0] for task in tasks]
    theirs = list(_cheetah_rows(tasks, own, patience)) if peers else []
    heading("with no dealer", "engine", *COLUMNS, "times capc's wall")
    for at, (task, figures) in enumerate(zip(tasks, own, strict=True)):
        signs = "short" if task.workload.teachers and task.workload.teachers.short_signs else "full"
        show(task.workload.name, f"capc pairwise, {signs} signs", *cells(task.workload, figures), "")
        if peers:
            show("", *theirs[at], *[""] * (len(COLUMNS) + 2 - len(theirs[at])))
    print("\nTeachers that capc trains declare short signs. Imported models, such as the CNN, do not.")
    _against_the_dealer(tasks[1].workload, own[1])
    _memory()


def _cheetah_rows(tasks: list[Task], own: list[Figures], patience: float) -> Iterator[list[str]]:
    left = list(zip(tasks, own, strict=True))
    try:
        with cheetah_peer.at_its_best() as best:
            while left:
                task, figures = left[0]
                yield _cheetah_row(
                    best[task.workload.result], task, figures, patience if len(left) == 1 else None
                )
                del left[0]
    except NotRun as reason:
        yield from [[f"SPU CHEETAH: not run; {reason}"]] * len(left)


def _cheetah_row(
    cheetah: cheetah_peer.Cheetah, task: Task, own: Figures, patience: float | None
) -> list[str]:
    whole, part = task.workload, task.part
    try:
        found = cheetah.run(part, patience)
    except cheetah_peer.Unfinished as cut:
        spent = [f"over {cut.seconds:.3g}", f"over {cut.cpu_seconds:.3g}"]
        return [f"{cut.engine}, cut off", *spent, "", "", "", "", f"over {cut.seconds / own.seconds:.1f}"]
    times = len(whole.teachers or ()) / task.teachers * len(whole.x) / len(part.x)
    share = f"{task.queries} of the queries" if task.queries else f"{task.teachers} of the teachers"
    return [
        found.engine + f", on {share}, times {times:g}" * (times > 1),
        f"{times * found.seconds:,.1f}",
        f"{times * found.cpu_seconds:,.1f}",
        f"{times * found.bytes / 1e6:,.1f}",
        # Round trips do not scale, and its peak is that of all the tasks so far.
        "",
        "",
        agreement(part, found),
        f"{times * found.seconds / own.seconds:.1f}",
    ]


def _against_the_dealer(workload: Workload, pairwise: Figures) -> None:
    heading("wall s", "dealer, the guardian's noise", "pairwise, shared noise", "times the dealer's")
    (dealer,) = ours.run(workload, repeats=1)
    for name, old, new in (
        (workload.name, dealer.seconds, pairwise.seconds),
        ("the demo, start to end", _demo("dealer", "guardian"), _demo("pairwise", "shared")),
    ):
        show(name, f"{old:.3g}", f"{new:.3g}", f"{new / old:.2f}")


def _demo(protocol: str, noise: str) -> float:
    command = [sys.executable, "-m", "capc", "simulate", "--json", "--protocol", protocol, "--noise", noise]
    with tempfile.TemporaryDirectory(prefix="capc-bench-") as folder:
        clock = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - clock


def _memory() -> None:
    heading("capc pairwise, ten times the queries", *COLUMNS)
    for queries in (1000, 10_000):
        workload = workloads.whole_round(teachers=20, queries=queries)
        show(workload.name, *cells(workload, ours.run(workload, repeats=0, protocol="pairwise")[0]))
