"""capc's side: real rounds of the secure engine, over gRPC with mutual TLS, dealing and ledgers included."""

import math
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from measure import Figures, cpu_seconds, peak_bytes
from noiseless import Signs, Top
from workloads import INPUT_BOUND, ROUND_SIGMA, Workload

import capc
from capc.engines import local
from capc.engines.base import Setup
from capc.engines.secure import SecureEngine

ANSWERERS = 4
TALLY_SIGMA = 200.0
"""About the default for 1,000 queries on 20 labels. It sets the width of the garbled circuit."""


def run(
    workload: Workload, *, repeats: int = 5, delay: float = 0.0, protocol: str = "dealer"
) -> list[Figures]:
    """The best of some rounds after a first. The querier is a fresh process, so its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as querier:
        return [querier.submit(measure, workload, repeats, delay, protocol).result()]


def _as_round(workload: Workload) -> tuple[capc.Ensemble, np.ndarray, capc.Mechanism]:
    """capc runs only whole rounds, so a bare operation gets the least model that holds it."""
    x, width = workload.x, workload.x.shape[1]
    if workload.result == "relu":
        layers = [(x[:1, :, None] / 4, np.zeros((1, width))), (np.ones((1, 1, width)) / width, [[0.0]])]
        return replace(capc.Ensemble.dense(layers), short_signs=workload.short_signs), x[:, :1], Signs(1.0)
    if workload.result == "tally":
        return (
            capc.Ensemble.dense([(np.eye(width)[None], np.zeros((1, width)))]),
            (x - 0.5) / 16,
            Signs(TALLY_SIGMA),
        )
    assert workload.teachers is not None
    mechanism = {"round": capc.Binary(ROUND_SIGMA), "argmax": Top(1.0), "logits": Signs(1.0)}
    return workload.teachers, x, mechanism[workload.result]


def measure(workload: Workload, repeats: int, delay: float, protocol: str) -> Figures:
    teachers, x, mechanism = _as_round(workload)
    phases = {"round": ("vote", "tally"), "tally": ("tally",)}.get(workload.result, ("vote",))
    pids, relays, cpu_at = [os.getpid()], [], {}

    class Observed(SecureEngine):
        def __init__(self, setup: Setup) -> None:
            super().__init__(setup)
            pids.extend(process.pid for process in self.processes.values())

        def _dialled(self, port: int) -> int:
            if not delay:
                return port
            command = [sys.executable, Path(__file__).with_name("delay.py"), str(port), str(delay)]
            relays.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            return int(relays[-1].stdout.readline())

    def progress(phase: str, done: int, total: int) -> None:
        if phase not in cpu_at:
            cpu_at[phase] = cpu_seconds(pids)

    local.ENGINES["observed"] = Observed
    each = -(-len(teachers) // ANSWERERS)
    with capc.LocalConsortium(
        [teachers[at : at + each] for at in range(0, len(teachers), each)],
        input_shape=x.shape[1:],
        input_bound=INPUT_BOUND,
        labels=[str(label) for label in range(teachers.architecture.outputs)],
        epsilon=math.inf,
        engine="observed",
        protocol=protocol,
        # Only a whole round has noise, and there each protocol gets the kind that goes with it.
        noise="shared" if (protocol, workload.result) == ("pairwise", "round") else "guardian",
        mechanisms=[Signs, Top],
        trusting=[Signs.name, Top.name],
        progress=progress,
    ) as consortium:
        assert bool(relays) == bool(delay), "the links do not pass the relay"
        runs = []
        for _ in range(1 + repeats):
            cpu_at.clear()
            answer = consortium.ask(x, mechanism)
            cpu = {"vote": cpu_at["tally"] - cpu_at["vote"], "tally": cpu_seconds(pids) - cpu_at["tally"]}
            costs = [answer.costs[phase] for phase in phases]
            runs.append(
                Figures(
                    engine="capc",
                    seconds=sum(cost.seconds for cost in costs),
                    cpu_seconds=sum(cpu[phase] for phase in phases),
                    bytes=sum(cost.bytes for cost in costs),
                    round_trips=sum(cost.round_trips for cost in costs),
                    peak_bytes=0,
                    decisions=None if workload.result == "relu" else answer.labels,
                    noise=answer.mechanism.count_noise,
                )
            )
        return replace(
            min(runs[1:] or runs, key=lambda figures: figures.seconds), peak_bytes=peak_bytes(pids)
        )
