"""SPU's CHEETAH, which like the pairwise vote needs no dealer. It is slow, so it gets a part of each task."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace

import peers
import spu_peer
import workloads
from measure import Figures, NotRun, cpu_seconds
from spu_peer import COMPILER, PARTIES, Settings
from workloads import Workload

from capc.errors import PeerFailed
from capc.processes import Children

# In the 32-bit ring, SPU 0.9.5 ends a model with a segmentation fault.
_FIRST = Settings("CHEETAH")
_CHANGES: tuple[dict[str, object], ...] = (
    {"threads": peers.THREADS[-1]},
    {"packed": False},
    {"transfer": "YACL_Softspoken"},
)


class Cheetah:
    """Two parties that have made their keys and their first transfers, so that no start-up is timed."""

    def __init__(self, compiler: Children, parties: Children, settings: Settings) -> None:
        self._compiler, self._parties, self.settings = compiler, parties, settings
        small_round, cnn = workloads.whole_round(teachers=1, queries=128), workloads.cnn()
        self.run(small_round)
        # Convolutions and dense layers do best with different settings.
        self.trials = {
            each.result: self.run(each).seconds for each in (small_round, replace(cnn, x=cnn.x[:1]))
        }

    def stop(self) -> None:
        self._parties.stop()

    def run(self, workload: Workload, patience: float | None = None) -> Figures:
        """All teachers and queries in one batch. After `patience` seconds, the parties are ended for good."""
        teachers, queries = len(workload.teachers or ()), len(workload.x)
        batch, processes = peers.Batch(teachers, queries, teachers, queries), self._parties.processes.values()
        pids, name, cut_off = [process.pid for process in processes], self.settings.name(batch), []

        def end() -> None:
            cut_off.append((time.perf_counter() - clock, cpu_seconds(pids) - cpu))
            for process in processes:
                process.kill()

        with peers.laid_out(workload) as job:
            # A round's one tally must not be scaled up with its teachers, so it is left out.
            spu_peer.load(self._compiler, self._parties, job | {"tally": False}, self.settings, asdict(batch))
            timer = threading.Timer(patience or threading.TIMEOUT_MAX, end)
            cpu, clock = cpu_seconds(pids), time.perf_counter()
            timer.start()
            try:
                figures = peers.timed(self._parties, PARTIES, 0, name)
            except PeerFailed:
                if not cut_off:
                    raise
                raise Unfinished(name, *cut_off[0]) from None
            finally:
                timer.cancel()
            peers.tell(self._parties, PARTIES, "save")
            peers.tell(self._compiler, COMPILER, "open")
            return replace(figures, decisions=peers.decisions(workload, job))


class Unfinished(Exception):
    """A run was cut off, so it would have taken longer than this."""

    def __init__(self, engine: str, seconds: float, cpu_seconds: float) -> None:
        self.engine, self.seconds, self.cpu_seconds = engine, seconds, cpu_seconds


@contextmanager
def at_its_best() -> Iterator[dict[str, Cheetah]]:
    """The fastest for each kind of result. One setting changes at a time, and stays if a round gains."""
    with ExitStack() as stack:
        compiler = stack.enter_context(spu_peer.compiler())
        logs = stack.enter_context(peers.laid_out(workloads.tally()))

        def start(settings: Settings) -> Cheetah:
            with ExitStack() as attempt:
                started = Cheetah(compiler, attempt.enter_context(spu_peer.parties(logs, settings)), settings)
                stack.push(attempt.pop_all())
            took = " and ".join(f"{seconds:.2f}" for seconds in started.trials.values())
            print(f"CHEETAH's trials took {took} s with {settings}", file=sys.stderr)
            return started

        first = start(_FIRST)
        best = dict.fromkeys(first.trials, first)
        for change in _CHANGES:
            try:
                tried = {*best.values(), start(replace(best["round"].settings, **change))}
            except NotRun as reason:
                print(f"left out one setting: {reason}", file=sys.stderr)
                continue
            best = {result: min(tried, key=lambda each: each.trials[result]) for result in best}
            for slower in tried - set(best.values()):
                slower.stop()
        yield best
