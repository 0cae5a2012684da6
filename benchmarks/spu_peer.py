"""SPU 0.9.5 at its best: SEMI2K for every workload, and CHEETAH, which needs no dealer, for the tally.

Its processes run in the environment of `make spu`. One more, which is not timed, compiles and shares.
"""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import peers
from measure import Figures, NotRun
from workloads import Workload

from capc.processes import Children, Message

_ROOT = Path(__file__).resolve().parent.parent
_ENVIRONMENT = _ROOT / ".venv-spu"
PARTIES, COMPILER = ("SPU's party 0", "SPU's party 1"), ("SPU's compiler",)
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
    packed: bool = True
    """Whether CHEETAH packs a product's ciphertexts, so that it sends fewer."""

    def name(self, batch: peers.Batch) -> str:
        details = [f"FM{self.ring}", str(batch), f"threads: {self.threads}"]
        details += [self.transfer, "packed" if self.packed else "not packed"] * (self.protocol == "CHEETAH")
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
    tried = _worth_trying(workload)
    with compiler() as helper, peers.laid_out(workload) as job:
        if workload.result == "tally":
            batch = peers.Batch(1, len(workload.x), 1, len(workload.x))
        else:
            with parties(job, tried[0]) as children:
                batch = peers.best_batch(workload, partial(_trial, helper, children, job, tried[0]))
        return peers.each_that_runs(
            [partial(_measure, workload, helper, job, batch, repeats, s) for s in tried]
        )


def compiler() -> AbstractContextManager[Children]:
    if not (_ENVIRONMENT / "installed").exists():
        raise NotRun("SPU is not installed; run `make spu`")
    return peers.started({COMPILER[0]: _command("spu_compiler.py")}, 1)


def _command(script: str) -> list[str]:
    # The path lends them capc's way of talking to the parent, which needs only the standard library.
    return [f"PYTHONPATH={_ROOT}", str(_ENVIRONMENT / "bin/python"), str(_ROOT / "benchmarks" / script)]


@contextmanager
def parties(job: Message, settings: Settings) -> Iterator[Children]:
    with ExitStack() as sockets:
        ports = [
            sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in PARTIES
        ]
    start = job | {"ports": ports, "settings": asdict(settings)}
    with peers.started(dict.fromkeys(PARTIES, _command("spu_worker.py")), settings.threads) as children:
        children.order({name: start | {"rank": rank} for rank, name in enumerate(PARTIES)})
        yield children


def load(helper: Children, children: Children, job: Message, settings: Settings, batch: Message) -> None:
    program = peers.tell(helper, COMPILER, "compile", job=job, settings=asdict(settings), **batch)
    if "refusal" in program:
        raise NotRun(program["refusal"])
    peers.tell(children, PARTIES, "load", **program)


def _trial(helper: Children, children: Children, job: Message, settings: Settings, batch: Message) -> float:
    load(helper, children, job, settings, batch)
    return peers.timed(children, PARTIES, repeats=2).seconds


def _measure(
    workload: Workload, helper: Children, job: Message, batch: peers.Batch, repeats: int, settings: Settings
) -> Figures:
    with parties(job, settings) as children:
        load(helper, children, job, settings, asdict(batch))
        figures = peers.timed(children, PARTIES, repeats, settings.name(batch))
        peers.tell(children, PARTIES, "save")
    peers.tell(helper, COMPILER, "open")
    decisions = peers.decisions(workload, job)
    if settings.ring == 32 and (agreement := (decisions == workload.decisions()).mean()) < _MIN_AGREEMENT:
        raise NotRun(f"in its 32-bit ring only {agreement:.1%} of SPU's decisions are right")
    return replace(figures, decisions=decisions)
