"""Results that one member has paid for and all may have. The answerers keep them.

The guardian never sees one: where it adds the noise, it could take that out again.
"""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import numpy as np

from capc.errors import CapcError, InputError, PeerFailed, ProtocolError, Refused
from capc.mpc.channel import Channel
from capc.net.client import Peer
from capc.net.roster import Roster
from capc.net.server import Call, Routes
from capc.net.v1 import capc_pb2 as pb
from capc.privacy.ledger import AnswererLedger
from capc.roles.kinds.sums import NO_SUMS

MAX_RESULT_BYTES = 1 << 26
MAX_RESULTS = 32
"""Of one querier, so that none can fill a site's disk. A further one replaces its oldest."""

T = TypeVar("T")
Reach = Callable[[str], Awaitable[Peer]]
"""From an answerer's name to a connection."""


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _send(channel: Channel, content: bytes) -> None:
    channel.send(np.array([len(content)], np.uint64))
    channel.send(np.frombuffer(content, np.uint8))


async def _receive(channel: Channel) -> bytes:
    size = int((await channel.receive((1,), np.uint64))[0])
    if not 0 < size <= MAX_RESULT_BYTES:
        raise ProtocolError(f"a result must have 1 to {MAX_RESULT_BYTES:,} bytes")
    return (await channel.receive((size,), np.uint8)).tobytes()


class Shelf:
    """An answerer's end."""

    def __init__(self, roster: Roster, ledger: AnswererLedger, admit: Callable[[str], None]) -> None:
        self._roster, self._ledger, self._admit = roster, ledger, admit
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """A result is held in memory on its way, so each member moves one at a time."""
        self.routes: Routes = {
            "Publish": ("querier", self.publish),
            "Results": (None, self.results),
            "Fetch": (None, self.fetch),
        }

    async def publish(self, call: Call) -> pb.Empty:
        if not self._roster.current.policy.sums:
            raise Refused(NO_SUMS)
        self._admit(call.caller.name)
        async with self._turns[call.caller.name]:
            content = await _receive(call.channel)
            await call.channel.finish()
            self._ledger.publish(digest_of(content), call.caller.name, content, MAX_RESULTS)
        return pb.Empty()

    async def results(self, call: Call) -> pb.ResultsReply:
        _refuse_the_guardian(call)
        found = self._ledger.published()
        return pb.ResultsReply(results=[pb.Published(digest=d, querier=q, time=t) for d, q, t in found])

    async def fetch(self, call: Call) -> None:
        _refuse_the_guardian(call)
        async with self._turns[call.caller.name]:
            if (content := self._ledger.result(call.round_id)) is None:
                raise Refused("this site has no such result")
            _send(call.channel, content)
            await call.channel.finish()


def _refuse_the_guardian(call: Call) -> None:
    if "guardian" in call.caller.roles:
        raise Refused("the guardian may not see results")


async def _at_each(
    reach: Reach, answerers: Iterable[str], step: Callable[[Peer], Awaitable[T]]
) -> tuple[dict[str, T], dict[str, str]]:
    """What each answerer gave, and why each of the others did not."""
    given, failed = {}, {}

    async def attempt(name: str) -> None:
        try:
            given[name] = await step(await reach(name))
        except CapcError as error:
            failed[name] = str(error)

    await asyncio.gather(*map(attempt, answerers))
    return given, failed


async def publish(reach: Reach, answerers: Iterable[str], content: bytes) -> dict[str, str]:
    """Gives why each answerer that lacks it now does. A repeat is free."""
    if len(content) > MAX_RESULT_BYTES:
        raise InputError(f"sites keep results of up to {MAX_RESULT_BYTES >> 20} MiB; send this file yourself")

    async def give(peer: Peer) -> None:
        async with peer.stream("Publish", "") as channel:
            _send(channel, content)

    return (await _at_each(reach, answerers, give))[1]


async def results(reach: Reach, answerers: Iterable[str]) -> list[tuple[pb.Published, list[str]]]:
    """All that the answerers within reach hold, oldest first, each with its holders."""
    replies, failed = await _at_each(reach, answerers, lambda peer: peer.call("Results"))
    if not replies:
        raise PeerFailed("; ".join(failed.values()) or "the consortium has no answerer")
    found: dict[str, tuple[pb.Published, list[str]]] = {}
    for name in sorted(replies):
        for each in replies[name].results:
            if not (len(each.digest) == 64 and set(each.digest) <= set("0123456789abcdef")):
                raise ProtocolError(f"{name} lists a result that is malformed")
            found.setdefault(each.digest, (each, []))[1].append(name)
    return sorted(found.values(), key=lambda each: each[0].time)


async def fetch(reach: Reach, holders: Iterable[str], digest: str) -> bytes:
    """From the first of `holders` whose copy is whole."""
    causes = []
    for name in holders:
        try:
            async with (await reach(name)).stream("Fetch", digest) as channel:
                content = await _receive(channel)
            if digest_of(content) == digest:
                return content
            causes.append(f"{name}'s copy is damaged")
        except CapcError as error:
            causes.append(str(error))
    raise PeerFailed(f"no site gave that result: {'; '.join(causes)}")
