"""The secure engine: the deployment's roles, each in a process of its own on this machine."""

import asyncio
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import AsyncExitStack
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
from capc.processes import Children, Message, python
from capc.roles.answerer import Answerer
from capc.roles.host import HostSettings
from capc.roles.hosting import hosting
from capc.roles.kinds import Teachers
from capc.roles.querier import Querier
from capc.sums.site import SiteRecords

_START = "start of the parties"
_WATCH_SECONDS = 1


class SecureEngine:
    def __init__(self, setup: Setup) -> None:
        held: dict[str, Sequence[Teachers]] = {"guardian": []}
        held |= {f"answerer-{i + 1}": own for i, own in enumerate(setup.teachers)}
        setup.progress(_START, 0, len(held))
        self._setup, self._servers = setup, AsyncExitStack()
        self._folder = tempfile.TemporaryDirectory(prefix="capc-")
        # Only pickle could move a callable to another process, so its answerer serves from this one.
        apart = [
            name
            for name, own in held.items()
            if all(isinstance(some, Ensemble | SiteRecords) for some in own)
        ]
        command = python("-m", "capc.roles.host")
        self._children = Children(dict.fromkeys(apart, command), env={"MALLOC_ARENA_MAX": "1"})
        self.processes = self._children.processes
        self._stop = weakref.finalize(self, _stop, self._children, self._folder)
        try:
            self._start(held)
        except BaseException as error:
            self._stop()
            if isinstance(error, PeerFailed):
                raise PeerFailed(f"during the {_START}: {error}") from None
            raise

    def _start(self, held: dict[str, Sequence[Teachers]]) -> None:
        setup = self._setup
        for name in held:
            Path(self._folder.name, name).mkdir()
        roles: dict[str, Role] = dict.fromkeys(held, "answerer")
        roles.update(guardian="guardian", querier="querier")
        identities = {name: Identity.create() for name in roles}
        members = (
            Member(name=n, roles=(roles[n],), certificate=i.certificate) for n, i in identities.items()
        )
        consortium = Consortium(members=tuple(members), task=setup.task, policy=setup.policy)
        # The answerers need the guardian's port.
        for group in (["guardian"], list(held)[1:]):
            apart = self.processes.keys() & group
            replies = self._children.order(
                {name: self._order(name, identities[name], consortium, held[name]) for name in apart}
            )
            for name in group:
                if name in replies:
                    port = replies[name]["port"]
                else:
                    port = loop.run(self._serve_here(name, identities[name], consortium, held[name]))
                consortium = consortium.at({name: f"127.0.0.1:{self._dialled(port)}"})
                setup.progress(_START, list(held).index(name) + 1, len(held))

        async def connect() -> Querier:
            return Querier(identities["querier"], Roster(consortium))

        self._querier = loop.run(connect())

    def _dialled(self, port: int) -> int:
        """Where the others reach a party that listens on this port. A benchmark puts a slow link between."""
        return port

    def _order(
        self, name: str, identity: Identity, consortium: Consortium, teachers: Sequence[Teachers]
    ) -> Message:
        home = Path(self._folder.name, name)
        files = {
            home / f"teachers-{i}.safetensors": e for i, e in enumerate(teachers) if isinstance(e, Ensemble)
        }
        records = [some for some in teachers if isinstance(some, SiteRecords)]
        settings = HostSettings(
            consortium=consortium,
            identity=home / "identity.pem",
            ledger=home / "ledger.sqlite",
            teachers=list(files),
            records=home / "records.safetensors" if records else None,
            mechanisms=list(self._setup.mechanism_files),
        )
        identity.save(settings.identity)
        if settings.records:
            records[0].save(settings.records)
        for path, ensemble in files.items():
            ensemble.save(path)
        return {"settings": settings.model_dump_json()}

    async def _serve_here(
        self, name: str, identity: Identity, consortium: Consortium, teachers: Sequence[Teachers]
    ) -> int:
        ledger = AnswererLedger(Path(self._folder.name, name, "ledger.sqlite"), create=True)
        roster = Roster(consortium)
        role = Answerer(identity, roster, ledger, teachers)
        return await self._servers.enter_async_context(hosting(role, identity, roster, "127.0.0.1:0"))

    def ask(self, x: np.ndarray, mechanism: Mechanism) -> Answer:
        try:
            return loop.run(self._watched_ask(x, mechanism))
        except PeerFailed as error:
            # One death breaks several links. Here we can see whose it was.
            if dead := self._dead():
                phase = str(error).partition(":")[0]
                raise PeerFailed(f"{phase}: the process of {', '.join(dead)} has died") from None
            raise

    def _dead(self) -> list[str]:
        return [name for name, process in self.processes.items() if process.poll() is not None]

    async def _watched_ask(self, x: np.ndarray, mechanism: Mechanism) -> Answer:
        """The pairwise vote needs no guardian, so it would run to its end before it missed a dead one."""
        phase, public = "opening of the round", self._setup.is_public(mechanism)

        def progress(name: str, done: int, total: int) -> None:
            nonlocal phase
            phase = name
            self._setup.progress(name, done, total)

        asking = asyncio.ensure_future(self._querier.ask(x, mechanism, progress, public_queries=public))

        async def watch() -> Answer:
            while True:
                dead = self._dead()
                if (await asyncio.wait([asking], timeout=_WATCH_SECONDS))[0]:
                    return asking.result()
                if dead:
                    raise PeerFailed(f"during the {phase}: a party has died")

        return (await loop.together([asking, watch()]))[0]

    def spent(self) -> float:
        return loop.run(self._querier.spent())

    def close(self) -> None:
        try:
            loop.run(self._querier.close())
            loop.run(self._servers.aclose())
        finally:
            self._stop()


def _stop(children: Children, folder: tempfile.TemporaryDirectory[str]) -> None:
    children.stop()
    folder.cleanup()
