"""The secure engine: the deployment's roles, each in a process of its own on this machine."""

import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import numpy as np

from capc.engines.base import Setup
from capc.errors import PeerFailed
from capc.mechanisms import Answer, Mechanism
from capc.models.ensemble import Ensemble
from capc.net import loop
from capc.net.consortium import Consortium, Member, Role
from capc.net.identity import Identity
from capc.net.roster import Roster
from capc.privacy.ledger import AnswererLedger
from capc.roles.answerer import Answerer
from capc.roles.host import HostSettings
from capc.roles.hosting import hosting
from capc.roles.kinds import Teachers
from capc.roles.querier import Querier

Processes = dict[str, "subprocess.Popen[str]"]


class SecureEngine:
    def __init__(self, setup: Setup) -> None:
        self.processes: Processes = {}
        self._setup = setup
        self._servers = AsyncExitStack()
        self._folder = tempfile.TemporaryDirectory(prefix="capc-")
        self._stop = weakref.finalize(self, _stop, self.processes, self._folder)
        try:
            self._start()
        except BaseException:
            self._stop()
            raise

    def _start(self) -> None:
        setup = self._setup
        held: dict[str, Sequence[Teachers]] = {"guardian": []}
        held |= {f"answerer-{i + 1}": own for i, own in enumerate(setup.teachers)}
        setup.progress("start of the parties", 0, len(held))
        for name, own in held.items():
            Path(self._folder.name, name).mkdir()
            # Only pickle could move a callable to another process, so its answerer serves from this one.
            if all(isinstance(some, Ensemble) for some in own):
                self.processes[name] = _spawn()
        roles: dict[str, Role] = dict.fromkeys(held, "answerer")
        roles.update(guardian="guardian", querier="querier")
        identities = {name: Identity.create() for name in roles}
        members = (
            Member(name=n, roles=(roles[n],), certificate=i.certificate) for n, i in identities.items()
        )
        consortium = Consortium(members=tuple(members), task=setup.task, policy=setup.policy)
        # The answerers need the guardian's port.
        for group in (["guardian"], list(held)[1:]):
            for name in self.processes.keys() & group:
                self._configure(name, identities[name], consortium, held[name])
            for name in group:
                if name in self.processes:
                    port = self._port(name)
                else:
                    port = loop.run(self._serve_here(name, identities[name], consortium, held[name]))
                consortium = consortium.at({name: f"127.0.0.1:{port}"})
                setup.progress("start of the parties", list(held).index(name) + 1, len(held))

        async def connect() -> Querier:
            return Querier(identities["querier"], Roster(consortium))

        self._querier = loop.run(connect())

    def _configure(
        self, name: str, identity: Identity, consortium: Consortium, teachers: Sequence[Teachers]
    ) -> None:
        home = Path(self._folder.name, name)
        files = {
            home / f"teachers-{i}.safetensors": e for i, e in enumerate(teachers) if isinstance(e, Ensemble)
        }
        settings = HostSettings(
            consortium=consortium,
            identity=home / "identity.pem",
            ledger=home / "ledger.sqlite",
            teachers=list(files),
            mechanisms=list(self._setup.mechanism_files),
        )
        identity.save(settings.identity)
        for path, ensemble in files.items():
            ensemble.save(path)
        # A party that has died is reported when its port is read.
        with suppress(BrokenPipeError):
            print(settings.model_dump_json(), file=self.processes[name].stdin, flush=True)

    async def _serve_here(
        self, name: str, identity: Identity, consortium: Consortium, teachers: Sequence[Teachers]
    ) -> int:
        ledger = AnswererLedger(Path(self._folder.name, name, "ledger.sqlite"), create=True)
        roster = Roster(consortium)
        role = Answerer(identity, roster, ledger, teachers)
        return await self._servers.enter_async_context(hosting(role, identity, roster, "127.0.0.1:0"))

    def _port(self, name: str) -> int:
        output = self.processes[name].stdout
        if not (output and (line := output.readline())):
            raise PeerFailed(f"during the start of the parties: {name} has stopped")
        return int(line)

    def ask(self, x: np.ndarray, mechanism: Mechanism) -> Answer:
        public = self._setup.policy.public_queries
        try:
            return loop.run(self._querier.ask(x, mechanism, self._setup.progress, public_queries=public))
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
            loop.run(self._servers.aclose())
        finally:
            self._stop()


def _spawn() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        # -P: a file in the working folder must not stand in for a library.
        [sys.executable, "-P", "-m", "capc.roles.host"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        env={
            "GRPC_VERBOSITY": "NONE",
            **os.environ,
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONUTF8": "1",
            "MALLOC_ARENA_MAX": "1",
        },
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
