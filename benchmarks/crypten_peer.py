"""CrypTen at its best, through the adapter of `--engine crypten`."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import peers
from measure import Figures, NotRun
from workloads import Workload

from capc.engines.crypten import adapter
from capc.errors import InputError
from capc.processes import Children, Message

_PARTIES = ("CrypTen's party 0", "CrypTen's party 1")


def run(workload: Workload, repeats: int = 3) -> list[Figures]:
    """With party 0 dealing (TFP) on each number of threads, and with a third party dealing (TTP)."""
    if workload.result == "tally":
        raise NotRun("CrypTen always needs a dealer")
    try:
        adapter.require()
    except InputError:
        raise NotRun("CrypTen is not installed; run `make crypten`") from None
    with peers.laid_out(workload) as job:
        with _parties(job, dealer=False, threads=1) as children:
            batch = peers.best_batch(workload, partial(_trial, children))
        settings = [*((False, threads) for threads in peers.THREADS), (True, 1)]
        return peers.each_that_runs([partial(_measure, workload, job, batch, repeats, *s) for s in settings])


@contextmanager
def _parties(job: Message, *, dealer: bool, threads: int) -> Iterator[Children]:
    names = [*_PARTIES, *["CrypTen's dealer"] * dealer]
    command = [sys.executable, str(Path(__file__).with_name("crypten_worker.py"))]
    start = job | {"meeting": secrets.token_hex(8), "dealer": dealer, "threads": threads}
    with peers.started(dict.fromkeys(names, command), threads) as children:
        children.order({name: start | {"rank": rank} for rank, name in enumerate(names)})
        yield children


def _trial(children: Children, batch: Message) -> float:
    peers.tell(children, _PARTIES, "load", **batch)
    return peers.timed(children, _PARTIES, repeats=2).seconds


def _measure(
    workload: Workload, job: Message, batch: peers.Batch, repeats: int, dealer: bool, threads: int
) -> Figures:
    engine = f"CrypTen {'TTP' if dealer else 'TFP'} ({batch}, threads: {threads})"
    with _parties(job, dealer=dealer, threads=threads) as children:
        peers.tell(children, _PARTIES, "load", **asdict(batch))
        figures = peers.timed(children, _PARTIES, repeats, engine)
        peers.tell(children, _PARTIES, "open")
    return replace(figures, decisions=peers.decisions(workload, job))
