"""The shared models that the answerers keep for all members. This runs on the slim install."""

import datetime
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

from capc.errors import InputError, PeerFailed
from capc.models.ensemble import Ensemble
from capc.net import loop
from capc.net.client import Peer
from capc.net.consortium import Consortium, Task
from capc.net.directory import Directory
from capc.net.roster import Roster
from capc.party.config import Config
from capc.privacy.ledger import AnswererLedger
from capc.roles import shelf

SHORT = 12
"""So many digits of a digest name a model to people."""
_WAIT = 3.0


@dataclass(frozen=True)
class Published:
    digest: str
    """The file's SHA-256."""
    querier: str
    """Who published it, by its first holder's word."""
    time: str
    holders: tuple[str, ...]


class PublishedModels:
    """As one member sees them. All of this is free."""

    def __init__(self, config: Config, consortium: Consortium) -> None:
        if "guardian" in config.roles:
            raise InputError(
                "the guardian may not see shared models, since it could take its own noise out of one; "
                "run this at an answerer or a querier"
            )
        self._config, self._consortium = config, consortium
        self._identity = config.load_identity(consortium)

    def publish(self, content: bytes) -> dict[str, str]:
        """Gives why each answerer that did not take it now did not."""

        async def give() -> dict[str, str]:
            async with self._reaching() as reach:
                return await shelf.publish(
                    reach, [m.name for m in self._consortium.having("answerer")], content
                )

        check_shared(content, self._consortium, "this model")
        return loop.run(give())

    def listed(self) -> list[Published]:
        """Oldest first."""

        async def ask() -> list[tuple[str, str, float, list[str]]]:
            async with self._reaching() as reach:
                return [
                    (r.digest, r.querier, r.time, at) for r, at in await shelf.results(reach, self._others())
                ]

        found: list[tuple[str, str, float, list[str]]] = []
        if answers := "answerer" in self._config.roles:
            with closing(AnswererLedger(self._config.ledger("answerer"))) as ledger:
                found += [(*each, [self._config.name]) for each in ledger.published()]
        try:
            found += loop.run(ask())
        except PeerFailed:
            # An answerer's own ledger will do, unless it is empty while there are others to hear.
            if not (answers and (found or not self._others())):
                raise
        merged: dict[str, tuple[str, str, list[str]]] = {}
        for digest, querier, time, holders in found:
            merged.setdefault(digest, (querier, _when(time), []))[2].extend(holders)
        listed = [Published(digest, who, when, tuple(at)) for digest, (who, when, at) in merged.items()]
        return sorted(listed, key=lambda each: each.time)

    def fetch(self, name: str | None = None) -> tuple[Published, bytes]:
        """The model whose digest starts with `name`, or else the only one."""
        chosen = _chosen(self.listed(), name)

        async def ask() -> bytes:
            async with self._reaching() as reach:
                others = [holder for holder in chosen.holders if holder != self._config.name]
                return await shelf.fetch(reach, others, chosen.digest)

        content = None
        if self._config.name in chosen.holders:
            with closing(AnswererLedger(self._config.ledger("answerer"))) as ledger:
                content = ledger.result(chosen.digest)
        if content is None or shelf.digest_of(content) != chosen.digest:
            content = loop.run(ask())
        check_shared(content, self._consortium, f"{chosen.querier}'s model {chosen.digest[:SHORT]}")
        return chosen, content

    def _others(self) -> list[str]:
        """Only a querier may use the relay."""
        relayed, me = "querier" in self._config.roles, self._config.name
        return [
            m.name for m in self._consortium.having("answerer") if m.name != me and (m.address or relayed)
        ]

    @asynccontextmanager
    async def _reaching(self) -> AsyncIterator[shelf.Reach]:
        directory = Directory(
            self._identity, Roster(self._consortium), self._config.deadline, self._config.proxy
        )

        async def reach(name: str) -> Peer:
            peer = await directory.answerer(name)
            await peer.ready(_WAIT)
            return peer

        try:
            yield reach
        finally:
            await directory.close()


def check_shared(content: bytes, consortium: Consortium, name: str) -> None:
    """Any querier may publish anything.

    This says only that it is one model, of the consortium's schema or one that it grew from.
    """
    with TemporaryDirectory(prefix="capc-") as folder:
        (path := Path(folder, "model")).write_bytes(content)
        try:
            model = Ensemble.load(path)
        except InputError as error:
            raise InputError(f"{name} cannot be used: {str(error).replace(str(path), 'it')}") from None
    growth, architecture = consortium.growth_from(model.schema), model.architecture
    task = Task.of(growth.old) if growth else consortium.task
    shape = len(model), prod(architecture.input_shape), architecture.outputs
    fits = shape == (1, prod(task.input_shape), len(task.labels))
    if not fits or not (growth or model.schema == consortium.schema_fingerprint.hex()):
        raise InputError(
            f"{name} was not trained under the consortium's schema. If that has grown, get the newest "
            "consortium file; or else run `capc learn` under this one"
        )


def secrecy(noise: str) -> list[str]:
    """What whoever holds a shared model must know."""
    if noise == "guardian":
        return [
            "The guardian knows the noise in this model, so ε holds only while you keep the model from it."
        ]
    return []


def _chosen(listed: list[Published], name: str | None) -> Published:
    if not listed:
        raise InputError("no site within reach holds a shared model; a querier makes one by `capc learn`")
    if name is not None and not re.fullmatch("[0-9a-f]{4,64}", name):
        raise InputError("name a model by four or more of its first digits, as `capc fetch` lists them")
    found = [each for each in listed if each.digest.startswith(name or "")]
    if len(found) == 1:
        return found[0]
    newest = ", ".join(f"{each.digest[:SHORT]} by {each.querier}" for each in (found or listed)[:-6:-1])
    cause = f"{len(found)} models are published" if found else f"no model is named {name}"
    raise InputError(f"{cause}; name one as `capc fetch` lists it. Newest first: {newest}")


def _when(time: float) -> str:
    """Another party gave this number."""
    with suppress(ValueError, OverflowError, OSError):
        return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%d %H:%M:%S}"
    return "?"
