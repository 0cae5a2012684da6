"""SPU 0.9.5 at its best: SEMI2K for every workload, and CHEETAH, which needs no dealer, for the tally.

Its processes run in the environment of `make spu`. One more, which is not timed, compiles and shares.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import peers
from measure import Figures, NotRun
from workloads import Workload

from capc.processes import Children, Message

_ROOT = Path(__file__).resolve().parent.parent
_ENVIRONMENT = _ROOT / ".venv-spu"
_PARTIES, _COMPILER = ("SPU's party 0", "SPU's party 1"), ("SPU's compiler",)
_MIN_AGREEMENT = 0.998
"""Below this, the 32-bit ring has not done the same job."""


@dataclass(frozen=True)
class Settings:
    protocol: str = "SEMI2K"
    ring: int = 64
    fraction_bits: int = 18
    threads: int = 1
    transfer: str = "YACL_Ferret"
    """CHEETAH's oblivious transfer."""

    def name(self, batch: peers.Batch) -> str:
        details = [f"FM{self.ring}", str(batch), f"threads: {self.threads}"]
        details += [self.transfer] * (self.protocol == "CHEETAH")
        return f"SPU {self.protocol} ({', '.join(details)})"


def _worth_trying(workload: Workload) -> list[Settings]:
    if workload.result == "tally":
        cheetah = Settings("CHEETAH", ring=32, fraction_bits=8)
        tried = [cheetah, replace(cheetah, transfer="YACL_Softspoken")]
    elif workload.result == "relu":
        tried = [Settings(ring=32, fraction_bits=14), Settings()]
    else:
        # In the 32-bit ring, SPU 0.9.5 ends these models with a segmentation fault.
        tried = [Settings()]
    return [*tried, *(replace(tried[0], threads=threads) for threads in peers.THREADS[1:])]


def run(workload: Workload, repeats: int = 3) -> list[Figures]:
    """One entry for each setting that ran and gave the right answers. The tally's are all CHEETAH's."""
    if not (_ENVIRONMENT / "installed").exists():
        raise NotRun("SPU is not installed; run `make spu`")
    tried = _worth_trying(workload)
    with (
        peers.laid_out(workload) as job,
        peers.started({_COMPILER[0]: _command("spu_compiler.py")}, 1) as compiler,
    ):
        if workload.result == "tally":
            batch = peers.Batch(1, len(workload.x), 1, len(workload.x))
        else:
            with _parties(job, tried[0]) as children:
                batch = peers.best_batch(workload, partial(_trial, compiler, children, job, tried[0]))
        return peers.each_that_runs(
            [partial(_measure, workload, compiler, job, batch, repeats, s) for s in tried]
        )


def _command(script: str) -> list[str]:
    # The path lends them capc's way of talking to the parent, which needs only the standard library.
    return [f"PYTHONPATH={_ROOT}", str(_ENVIRONMENT / "bin/python"), str(_ROOT / "benchmarks" / script)]


@contextmanager
def _parties(job: Message, settings: Settings) -> Iterator[Children]:
    with ExitStack() as sockets:
        ports = [
            sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in _PARTIES
        ]
    start = job | {"ports": ports, "settings": asdict(settings)}
    with peers.started(dict.fromkeys(_PARTIES, _command("spu_worker.py")), settings.threads) as children:
        children.order({name: start | {"rank": rank} for rank, name in enumerate(_PARTIES)})
        yield children


def _load(compiler: Children, children: Children, job: Message, settings: Settings, batch: Message) -> None:
    program = peers.tell(compiler, _COMPILER, "compile", job=job, settings=asdict(settings), **batch)
    if "refusal" in program:
        raise NotRun(program["refusal"])
    peers.tell(children, _PARTIES, "load", **program)


def _trial(compiler: Children, children: Children, job: Message, settings: Settings, batch: Message) -> float:
    _load(compiler, children, job, settings, batch)
    return peers.timed(children, _PARTIES, repeats=2).seconds


def _measure(
    workload: Workload, compiler: Children, job: Message, batch: peers.Batch, repeats: int, settings: Settings
) -> Figures:
    with _parties(job, settings) as children:
        _load(compiler, children, job, settings, asdict(batch))
        figures = peers.timed(children, _PARTIES, repeats, settings.name(batch))
        peers.tell(children, _PARTIES, "save")
    peers.tell(compiler, _COMPILER, "open")
    decisions = peers.decisions(workload, job)
    if settings.ring == 32 and (agreement := (decisions == workload.decisions()).mean()) < _MIN_AGREEMENT:
        raise NotRun(f"in its 32-bit ring only {agreement:.1%} of SPU's decisions are right")
    return replace(figures, decisions=decisions)
