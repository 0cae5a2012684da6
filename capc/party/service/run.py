"""A guardian or an answerer as a long-lived process. It imports neither torch nor pandas."""

import asyncio
import logging
import signal
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack, closing, redirect_stderr, suppress
from pathlib import Path
from typing import Any, Literal

import uvloop

from capc import __version__
from capc.errors import CapcError, InputError, Refused
from capc.net.consortium import Consortium
from capc.net.identity import Identity, validity
from capc.net.roster import Roster
from capc.net.server import Call
from capc.party import ledgers
from capc.party.config import Config, locate
from capc.party.doctor import readiness
from capc.party.service import logs, pausing
from capc.party.service.monitoring import Health, ServiceMetrics
from capc.roles import memory
from capc.roles.answerer import Answerer
from capc.roles.guardian import Guardian
from capc.roles.hosting import hosting
from capc.roles.kinds import Teachers

Announce = Callable[[dict[str, Any]], None]
_TICK = 0.5
_LOGGED = ("Open", "Close", "Tally", "Abandon", "Recover", "Start", "Finish", "Publish", "Fetch")
"""The calls that mark a round's steps. Of the rest, only failures are logged."""
_GRACE = 5
"""For how many seconds rounds under way may go on after SIGTERM. Docker kills after ten."""


def run(
    path: Path,
    role: Literal["guardian", "answerer"],
    announce: Announce | None,
    text_teachers: Callable[[Config], Sequence[Teachers]] = lambda _: (),
) -> None:
    path = locate(path)
    config = Config.load(path)
    if role not in config.roles:
        other = {"guardian": "guard", "answerer": "serve", "querier": "ask"}[config.roles[0]]
        raise InputError(f"{config.name} is no {role}; run `capc {other}`")
    logs.start(config.name)
    with ledgers.locked(config, role), closing(ledgers.opened(config, role)) as ledger:
        service = _Service(path, config, ledger, announce, text_teachers(config))
        with redirect_stderr(logs.Stray()):
            uvloop.run(service.run())


class _Service:
    def __init__(
        self, path: Path, config: Config, ledger: Any, announce: Announce | None, writers: Sequence[Teachers]
    ) -> None:
        self._writers = writers
        self._path, self._config, self._ledger, self._announce = path, config, ledger, announce
        self._config_file, self._teacher_files = Watch(lambda: [path]), Watch(config.served_files)
        config.load_mechanisms()
        self._roster = Roster(config.path(config.consortium))
        self._health, self._metrics = Health(), ServiceMetrics()
        self._in_use: list[object] = []
        """The stamps of the files from which the present teachers and records were read."""
        self._teaching = asyncio.Lock()
        self._stop = asyncio.Event()
        self._unready: str | None = "starting"

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        identity: Identity | None = readiness.identity_of(self._config, self._roster.current)
        if finding := readiness.processor(self._config, self._roster.current):
            raise InputError(f"{finding.message}; {finding.fix}")
        async with AsyncExitStack() as stack:
            if self._config.health:
                await stack.enter_async_context(self._health.in_plaintext(self._config.health))
            if self._config.metrics:
                stack.enter_context(self._metrics.exposed(self._config.metrics))
            while identity:
                identity = await self._serve(identity)
        logs.event("stopped")

    async def _serve(self, identity: Identity) -> Identity | None:
        """Until told to stop, or until the consortium file names a new key, which it gives."""
        role, config = self._role(identity), self._config
        async with hosting(
            role, identity, self._roster, config.bind, handlers=self._health.handlers, observe=self._observe
        ) as port:
            if self._unready == "starting":
                memory.settle()
            await self._report(role, identity)
            about = {"port": port or None, "fingerprint": self._roster.current.short_fingerprint}
            logs.event("serving", version=__version__, **about)
            if self._announce:
                self._announce({"name": config.name} | about)
                self._announce = None
            renewed = await self._tend(role, identity)
            await self._health.set_ready(False)
            with suppress(TimeoutError):
                async with asyncio.timeout(_GRACE):
                    while role.rounds:
                        await asyncio.sleep(0.05)
            return renewed

    def _role(self, identity: Identity) -> Guardian | Answerer:
        config = self._config
        if "guardian" in config.roles:
            return Guardian(identity, self._roster, self._ledger)
        self._in_use = self._teacher_files.take()
        role = Answerer(
            identity,
            self._roster,
            self._ledger,
            [*readiness.teachers_of(config), *readiness.records_of(config), *self._writers],
            lacks=config.lacks,
            admit=self._admit,
            deadline=config.deadline,
        )

        async def start(call: Call) -> Any:
            if self._stop.is_set():
                raise Refused(f"{config.name} is stopping; ask again later")
            # A round that comes right after `capc train` gets the new teachers, and no refusal.
            async with self._teaching:
                if self._teachers_withdrawn():
                    await self._reread_teachers(role)
            return await role.start(call)

        role.routes = {**role.routes, "Start": ("querier", start)}
        return role

    async def _tend(self, role: Guardian | Answerer, identity: Identity) -> Identity | None:
        idle = memory.IdleRelease()
        taught = self._roster.current.task, self._config.data.get("lacks")
        while not self._stop.is_set():
            self._reread_config()
            wanted = self._roster.current.task, self._config.data.get("lacks")
            async with self._teaching:
                changed = self._teacher_files.changed(settled=True) or wanted != taught
                if isinstance(role, Answerer) and changed:
                    taught = wanted
                    await self._reread_teachers(role)
            if renewed := self._renewed(identity):
                return renewed
            # A ledger that is busy or has broken refuses rounds by itself. It need not end the service.
            with suppress(sqlite3.Error):
                await self._report(role, identity)
            idle.tick(role.rounds)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), _TICK)
        return None

    def _admit(self, querier: str) -> None:
        # Not left to the next tick: this holds from the moment that `capc pause` or `capc train` returns.
        self._reread_config()
        pausing.admit(self._config, querier)
        if self._teachers_withdrawn():
            raise Refused(
                f"{self._config.name}'s teachers were replaced or removed, or its kept records were; "
                "ask again once it has new ones"
            )

    def _teachers_withdrawn(self) -> bool:
        """Teachers whose file is gone may have learnt from someone who has withdrawn since."""
        return not set(self._in_use) <= set(self._teacher_files.look())

    def _reread_config(self) -> None:
        if not self._config_file.changed():
            return
        try:
            new = Config.load(self._path)
        except InputError as error:
            return logs.event("config kept", logging.ERROR, reason=str(error))
        live = {"paused": new.paused, "refuse": new.refuse, "data": new.data}
        self._config = self._config.model_copy(update=live)
        logs.event("config read", paused=new.paused, refuse=new.refuse, needs_restart=new != self._config)

    async def _reread_teachers(self, role: Answerer) -> None:
        stamps = self._teacher_files.take()
        try:
            teachers = await asyncio.to_thread(readiness.teachers_of, self._config)
            records = await asyncio.to_thread(readiness.records_of, self._config)
            role.teach([*teachers, *records, *self._writers], self._config.lacks)
        except CapcError as error:
            return logs.event("teachers kept", logging.ERROR, reason=str(error))
        self._in_use = stamps
        logs.event("teachers read", teachers=sum(map(len, teachers)), keeps_records=bool(records))

    def _renewed(self, identity: Identity) -> Identity | None:
        consortium = self._roster.current
        if consortium.holder_of(identity.certificate):
            return None
        try:
            new = readiness.identity_of(self._config, consortium)
        except InputError:
            # The key may come after the file. Until then, the log says that this party is not ready.
            return None
        logs.event("key renewed")
        return new

    def _observe(self, method: str, caller: str, outcome: str, seconds: float) -> None:
        self._metrics.observe(method, caller, outcome, seconds)
        if method in _LOGGED or outcome not in ("ok", "cancelled"):
            logs.event("call", method=method, caller=caller, outcome=outcome, seconds=round(seconds, 3))

    async def _report(self, role: Guardian | Answerer, identity: Identity) -> None:
        consortium = self._roster.current
        unready = self._why_unready(identity, consortium)
        if unready != self._unready:
            self._unready = unready
            if unready:
                logs.event("not ready", logging.WARNING, reason=unready)
            else:
                logs.event("ready")
        await self._health.set_ready(not unready)
        if self._config.metrics:
            self._measure(role, consortium)

    def _why_unready(self, identity: Identity, consortium: Consortium) -> str | None:
        config = self._config
        if finding := readiness.membership(config, identity, consortium) or readiness.processor(
            config, consortium
        ):
            return finding.message
        if "guardian" in self._config.roles:
            return self._ledger.behind
        return "paused" if self._config.paused else None

    def _measure(self, role: Guardian | Answerer, consortium: Consortium) -> None:
        metrics = self._metrics
        metrics.ready.set(not self._unready)
        metrics.cap.set(consortium.policy.epsilon)
        for name, epsilon in ledgers.spent(
            self._config, self._ledger, consortium, role.reconciler.losses
        ).items():
            metrics.spent.labels(name).set(epsilon)
        expiries = {member.name: validity(member.certificate)[1].timestamp() for member in consortium.members}
        metrics.set_expiries(expiries)


class Watch:
    def __init__(self, files: Callable[[], Iterable[Path]]) -> None:
        self._files = files
        self._taken = self._last = self.look()

    def look(self) -> list[object]:
        """A stamp for each file, which differs once it has been written or replaced."""
        seen: list[object] = []
        with suppress(OSError):
            for file in self._files():
                status = file.stat()
                seen.append((file, status.st_ino, status.st_size, status.st_ctime_ns))
        return seen

    def take(self) -> list[object]:
        """Look, and count what is there now as no change."""
        self._taken = self._last = self.look()
        return self._taken

    def changed(self, *, settled: bool = False) -> bool:
        """True once for each change. With `settled`, not until two looks agree: a copy may be under way."""
        before, self._last = self._last, self.look()
        if self._last == self._taken or (settled and self._last != before):
            return False
        self._taken = self._last
        return True
