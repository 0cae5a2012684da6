"""The CrypTen engine: the same mechanisms, noise and ledger, with the vote and the tally on CrypTen.

One process is the querier. The other stands for every answerer and for the guardian.
"""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from capc.engines.base import LedgerEngine, Setup
from capc.engines.crypten import UNFIT, adapter, network
from capc.errors import InputError, PeerFailed
from capc.mechanisms import Answer, Cost, Mechanism
from capc.models.ensemble import Ensemble
from capc.processes import Children, Message, python

_QUERIER, _ANSWERERS = "the querier", "the answerers"
_START, _VOTE, _TALLY = "start of the parties", "vote, on CrypTen", "tally, on CrypTen"


class UnfitForDeployment(UserWarning):
    """This engine is for simulations only."""


class CrypTenEngine(LedgerEngine):
    def __init__(self, setup: Setup) -> None:
        adapter.require()
        # Past LocalConsortium and its table of engines, to the caller's line.
        warnings.warn(UNFIT, UnfitForDeployment, stacklevel=4)
        super().__init__(setup)
        self._folder = tempfile.TemporaryDirectory(prefix="capc-")
        command = python("-m", "capc.engines.crypten.worker")
        self.children = Children(dict.fromkeys((_QUERIER, _ANSWERERS), command))
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _path(self, name: str) -> str:
        return str(Path(self._folder.name, name))

    def _start(self) -> None:
        self._setup.progress(_START, 0, 2)
        secret = [] if self._setup.policy.public_queries else self._teachers
        stacks = Ensemble.stack([some for some in secret if isinstance(some, Ensemble)])
        for stack in stacks:
            network.check(stack.architecture)
        files = [self._path(f"teachers-{i}.safetensors") for i in range(len(stacks))]
        for stack, file in zip(stacks, files, strict=True):
            stack.save(file)
        both = {
            "meeting": self._path("meeting"),
            "mechanisms": list(map(str, self._setup.mechanism_files)),
            "shapes": [(stack.architecture.model_dump_json(), len(stack)) for stack in stacks],
        }
        self._run(_START, both | {"rank": 0, "teachers": []}, both | {"rank": 1, "teachers": files})
        self._setup.progress(_START, 2, 2)

    def _run(self, phase: str, querier: Message, answerers: Message) -> Cost:
        if not self.children.stop.alive:
            raise PeerFailed("CrypTen's parties ended with an earlier round; start a new consortium")
        started = time.perf_counter()
        try:
            replies = self.children.order(
                {_QUERIER: querier, _ANSWERERS: answerers},
                lambda voted: self._setup.progress(phase, voted, self._voters),
            )
        except BaseException as error:
            # CrypTen cannot abandon a computation: the next one would read its messages.
            self.children.stop()
            if isinstance(error, PeerFailed):
                raise PeerFailed(f"during the {phase}: {error}") from None
            raise
        return Cost(time.perf_counter() - started, **replies[_QUERIER])

    def ask(self, x: np.ndarray, mechanism: Mechanism) -> Answer:
        if mechanism.plaintext_only:
            raise InputError(
                f"{mechanism.name} tests the true counts, which nobody has on CrypTen; use the plaintext "
                "engine, or threshold= on another mechanism"
            )
        mechanism = self._among(mechanism)
        self._check(mechanism, len(x))
        costs = {"vote": self._vote(x, mechanism)}
        self._charge(mechanism, len(x))
        outputs, costs["tally"] = self._tally(mechanism, len(x))
        return Answer.decode(outputs, mechanism, self._labels, self._voters, costs)

    def _vote(self, x: np.ndarray, mechanism: Mechanism) -> Cost:
        if not len(x):
            return Cost()
        own = {"file": self._path("input.npy")}
        if not self._setup.policy.public_queries:
            np.save(own["file"], x)
            order = _order("vote", mechanism, shape=x.shape, labels=self._labels)
            return self._run(_VOTE, order | own, order)
        started = time.perf_counter()
        counts = self._count_in_the_clear(x, mechanism, "vote, on public queries")
        np.save(own["file"], counts)
        order = _order("take counts", mechanism, shape=counts.shape)
        return Cost(time.perf_counter() - started) + self._run(_VOTE, order, order | own)

    def _tally(self, mechanism: Mechanism, queries: int) -> tuple[dict[str, np.ndarray], Cost]:
        # CrypTen has no empty tensors.
        if not queries:
            nothing = np.zeros((mechanism.cells(self._labels), 0), np.int64)
            return mechanism.outputs(nothing, self._voters), Cost()
        order, file = _order("tally", mechanism, teachers=self._voters), self._path("outputs.safetensors")
        cost = self._run(_TALLY, order | {"file": file}, order)
        return load_file(file), cost

    def close(self) -> None:
        self.children.stop()
        self._folder.cleanup()
        super().close()

    def __repr__(self) -> str:
        return "CrypTenEngine(unfit for deployment)"


def _order(step: str, mechanism: Mechanism, **details: object) -> Message:
    return {"step": step, "mechanism": (mechanism.name, mechanism.parameters()), **details}
