"""What CrypTen's and SPU's benchmarks share: the search for their best batch, and the timing."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from measure import Figures, NotRun, cpu_seconds, peak_bytes
from workloads import ROUND_SIGMA, Workload

from capc.errors import PeerFailed
from capc.processes import Children, Message

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = sorted({1, max(2, CORES // 2)})
"""For each party."""
_LONG_SECONDS = 10
"""A run this long gains nothing from a warm-up, and is made once."""
_TRIAL_TEACHERS = 20
# Our parties keep freed memory too, which spares the page faults.
_KEEP_FREED = (f"MALLOC_MMAP_THRESHOLD_={32 << 20}", f"MALLOC_TRIM_THRESHOLD_={1 << 30}")
# A thread that spins while it waits takes a core from the other party.
_SLEEP = "OMP_WAIT_POLICY=PASSIVE"


@dataclass(frozen=True)
class Batch:
    """Of the first `teachers` and `queries`, `stack` teachers run on `rows` queries at a time."""

    teachers: int
    queries: int
    stack: int
    rows: int

    def __str__(self) -> str:
        if self.teachers > 1:
            return f"{self.stack} stacked"
        return "one batch" if self.rows == self.queries else f"batches of {self.rows:,}"


@contextmanager
def laid_out(workload: Workload) -> Iterator[Message]:
    """The workload as files, and what a worker must know to read them."""
    with tempfile.TemporaryDirectory(prefix="capc-bench-") as folder:
        arrays, teachers = {"x": workload.x}, workload.teachers
        if teachers is not None:
            teachers.save(Path(folder, "teachers.safetensors"))
            arrays |= {f"{at}.weight": weight for at, weight in teachers.weights.items()}
            arrays |= {f"{at}.bias": bias for at, bias in teachers.biases.items()}
            shape = (len(workload.x), teachers.architecture.outputs)
            arrays["noise"] = np.random.default_rng().normal(0, ROUND_SIGMA / 2**0.5, shape).round()
        np.savez(Path(folder, "arrays.npz"), **arrays)
        architecture = None if teachers is None else json.loads(teachers.architecture.model_dump_json())
        yield {"folder": folder, "result": workload.result, "architecture": architecture}


@contextmanager
def started(commands: Mapping[str, Sequence[str]], threads: int) -> Iterator[Children]:
    children = Children(
        {name: ["env", *_KEEP_FREED, _SLEEP, *c] for name, c in commands.items()}, threads=threads
    )
    try:
        yield children
    except PeerFailed as error:
        raise NotRun(str(error)) from None
    finally:
        children.stop()


def tell(children: Children, names: Sequence[str], step: str, **details: object) -> Message:
    """Give them all one order, and return the first one's reply."""
    return children.order({name: {"step": step, **details} for name in names})[names[0]]


def best_batch(workload: Workload, seconds_for: Callable[[Message], float]) -> Batch:
    """Time a part of the workload in ever larger batches, until they have clearly stopped paying."""
    teachers, queries = 1 if workload.teachers is None else len(workload.teachers), len(workload.x)
    if teachers > 1:
        stacks = [stack for stack in (1, 2, 4, 10, _TRIAL_TEACHERS) if teachers % stack == 0]
        some = min(teachers, _TRIAL_TEACHERS)
        trials = [Batch(some // stack * stack, queries, stack, queries) for stack in stacks]
    else:
        sizes = [queries // parts for parts in (50, 20, 10, 4, 2, 1) if queries % parts == 0]
        trials = [Batch(1, rows, 1, rows) for rows in sizes]
    pace: dict[Batch, float] = {}
    for trial in trials if len(trials) > 1 else ():
        pace[trial] = seconds_for(asdict(trial)) / (trial.teachers * trial.queries)
        if pace[trial] > 1.5 * min(pace.values()):
            break
    best = min(pace, key=pace.__getitem__, default=trials[0])
    return Batch(teachers, queries, best.stack, best.rows)


def timed(children: Children, parties: Sequence[str], repeats: int, engine: str = "") -> Figures:
    """The fastest of `repeats` runs, after a warm-up, of what the parties have loaded."""
    pids = [process.pid for process in children.processes.values()]
    runs: list[Figures] = []
    for _ in range(1 + repeats):
        cpu, clock = cpu_seconds(pids), time.perf_counter()
        tell(children, parties, "run")
        seconds, cpu = time.perf_counter() - clock, cpu_seconds(pids) - cpu
        sent = tell(children, parties, "traffic")
        runs.append(
            Figures(engine=engine, seconds=seconds, cpu_seconds=cpu, peak_bytes=peak_bytes(pids), **sent)
        )
        if seconds > _LONG_SECONDS:
            break
    return min(runs[1:] or runs, key=lambda run: run.seconds)


def decisions(workload: Workload, job: Message) -> np.ndarray:
    """From the outputs that a worker has opened. A round's are its counts before the noise."""
    outputs = np.load(Path(job["folder"], "outputs.npy"))
    if workload.result == "round" and workload.teachers is not None:
        return outputs > len(workload.teachers) / 2
    return outputs.argmax(1) if workload.result == "argmax" else outputs > 0


def each_that_runs(attempts: Sequence[Callable[[], Figures]]) -> list[Figures]:
    found, reasons = [], []
    for attempt in attempts:
        try:
            found.append(attempt())
        except NotRun as reason:
            print(f"left out one setting: {reason}", file=sys.stderr)
            reasons.append(reason)
    if not found:
        raise reasons[0]
    return found
