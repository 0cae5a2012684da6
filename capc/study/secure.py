"""The secure engine: the deployment's roles, each in a process of its own on this machine."""

import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from capc.errors import PeerFailed
from capc.mechanisms import Answer, Mechanism
from capc.models.ensemble import Ensemble
from capc.net import loop
from capc.net.consortium import Consortium, Member, Policy, Role, Task
from capc.net.identity import Identity
from capc.progress import Progress
from capc.roles.host import Settings
from capc.roles.querier import Querier

Processes = dict[str, subprocess.Popen[str]]


class SecureEngine:
    def __init__(
        self, teachers: Sequence[Sequence[Ensemble]], task: Task, policy: Policy, progress: Progress
    ) -> None:
        self.processes: Processes = {}
        self._folder = tempfile.TemporaryDirectory(prefix="capc-")
        self._stop = weakref.finalize(self, _stop, self.processes, self._folder)
        try:
            self._start(teachers, task, policy, progress)
        except BaseException:
            self._stop()
            raise

    def _start(
        self, teachers: Sequence[Sequence[Ensemble]], task: Task, policy: Policy, progress: Progress
    ) -> None:
        held: dict[str, list[Ensemble]] = {"guardian": []}
        held |= {f"answerer-{i + 1}": list(own) for i, own in enumerate(teachers)}
        progress("start of the parties", 0, len(held))
        for name in held:
            self.processes[name] = _spawn()
        roles: dict[str, Role] = dict.fromkeys(held, "answerer")
        roles.update(guardian="guardian", querier="querier")
        identities = {name: Identity.create() for name in roles}
        members = (
            Member(name=n, roles=(roles[n],), certificate=i.certificate) for n, i in identities.items()
        )
        consortium = Consortium(members=tuple(members), task=task, policy=policy)
        addresses: dict[str, str] = {}
        # The answerers need the guardian's port.
        for group in (["guardian"], list(held)[1:]):
            for name in group:
                self._configure(name, identities[name], consortium.at(addresses), held[name])
            for name in group:
                addresses[name] = f"127.0.0.1:{self._port(name)}"
                progress("start of the parties", len(addresses), len(held))

        async def connect() -> Querier:
            return Querier(identities["querier"], consortium.at(addresses))

        self._querier = loop.run(connect())

    def _configure(
        self, name: str, identity: Identity, consortium: Consortium, teachers: list[Ensemble]
    ) -> None:
        home = Path(self._folder.name, name)
        home.mkdir()
        settings = Settings(
            consortium=consortium,
            identity=home / "identity.pem",
            ledger=home / "ledger.sqlite",
            teachers=[home / f"teachers-{i}.safetensors" for i in range(len(teachers))],
        )
        identity.save(settings.identity)
        for ensemble, path in zip(teachers, settings.teachers, strict=True):
            ensemble.save(path)
        # A party that has died is reported when its port is read.
        with suppress(BrokenPipeError):
            print(settings.model_dump_json(), file=self.processes[name].stdin, flush=True)

    def _port(self, name: str) -> int:
        output = self.processes[name].stdout
        if not (output and (line := output.readline())):
            raise PeerFailed(f"during the start of the parties: {name} has stopped")
        return int(line)

    def ask(self, x: np.ndarray, mechanism: Mechanism, progress: Progress) -> Answer:
        try:
            return loop.run(self._querier.ask(x, mechanism, progress))
        except PeerFailed as error:
            # One death breaks several links. Here we can see whose it was.
            if dead := [name for name, process in self.processes.items() if process.poll() is not None]:
                phase = str(error).partition(":")[0]
                raise PeerFailed(f"{phase}: the process of {', '.join(dead)} has died") from None
            raise

    def spent(self) -> float:
        return loop.run(self._querier.spent())

    def close(self) -> None:
        try:
            loop.run(self._querier.close())
        finally:
            self._stop()


def _spawn() -> subprocess.Popen[str]:
    return subprocess.Popen(
        # -P: a file in the working folder must not stand in for a library.
        [sys.executable, "-P", "-m", "capc.roles.host"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        env={"GRPC_VERBOSITY": "NONE", **os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1"},
        # Ctrl-C then reaches this process alone, which ends the others in order.
        start_new_session=True,
    )


def _stop(processes: Processes, folder: tempfile.TemporaryDirectory[str]) -> None:
    for process in processes.values():
        process.kill()
    for process in processes.values():
        with suppress(BrokenPipeError), process:
            pass
    folder.cleanup()
