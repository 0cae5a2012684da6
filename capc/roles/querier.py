"""The querier: opens a round, drives every answerer's vote at once, and evaluates the tally."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import TypeVar

import numpy as np

from capc.errors import CapcError, PeerFailed, ProtocolError
from capc.mechanisms import Answer, Cost, Mechanism
from capc.models.fixed_point import input_scale
from capc.models.inference import Weights
from capc.mpc import tally
from capc.net.client import Peer
from capc.net.consortium import Consortium
from capc.net.identity import Identity
from capc.net.loop import Slots, each_of, together
from capc.net.v1 import capc_pb2 as pb
from capc.progress import Progress, silent
from capc.roles import memory, messages
from capc.roles.messages import Terms
from capc.roles.vote import Block, Chunk, Vote, add_ballots, hand_over_mask

CHUNKS_IN_FLIGHT = 16
"""Over all answerers. Enough to hide a slow link, few enough to bound the memory."""
_GOODBYE_SECONDS = 2
_RETRY_SECONDS = (0.2, 0.8, 2.0)

T = TypeVar("T")


@dataclass(repr=False)
class _Round:
    id: str
    terms: Terms
    x: np.ndarray
    share: np.ndarray
    progress: Progress
    chunks: int = 0
    chunks_done: int = 0
    bytes: int = 0
    longest: int = 0
    waits: int = 0
    block_slots: Slots = field(default_factory=lambda: Slots(CHUNKS_IN_FLIGHT))
    chunk_slots: Slots = field(default_factory=lambda: Slots(CHUNKS_IN_FLIGHT))

    @property
    def round_trips(self) -> int:
        """One after another: of the longest chunk, or of all chunks in their waves."""
        return max(self.longest, self.waits // CHUNKS_IN_FLIGHT)


@contextmanager
def _during(phase: str) -> Iterator[None]:
    try:
        yield
    except PeerFailed as error:
        raise PeerFailed(f"during the {phase}: {error}") from None


async def _persist(step: Callable[[], Awaitable[T]]) -> T:
    """Repeat a step that is free to repeat, so that a broken link does not lose labels that are paid for."""
    for pause in _RETRY_SECONDS:
        with suppress(PeerFailed):
            return await step()
        await asyncio.sleep(pause)
    return await step()


class Querier:
    def __init__(self, identity: Identity, consortium: Consortium) -> None:
        memory.keep_freed()
        self._consortium = consortium
        self._guardian = Peer(identity, consortium.guardian, "Guardian")
        self._answerers = {m.name: Peer(identity, m, "Answerer") for m in consortium.having("answerer")}

    async def ask(
        self,
        x: np.ndarray,
        mechanism: Mechanism,
        progress: Progress = silent,
        *,
        public_queries: bool = False,
    ) -> Answer:
        """One round, on flat queries (rows, features) that lie within the consortium's bounds."""
        started = time.perf_counter()
        request = pb.OpenRequest(
            consortium=self._consortium.fingerprint,
            mechanism=messages.describe(mechanism),
            queries=len(x),
            public_queries=public_queries,
        )
        terms = Terms.check(self._consortium, request)
        with _during("opening of the round"):
            opened = await self._guardian.call("Open", request)
        ticket = messages.verify(self._consortium, pb.Ticket, opened.ticket)
        scaled = x if public_queries else x * input_scale(self._consortium.task.input_bound)
        state = _Round(ticket.round, terms, scaled, np.zeros(terms.counts_shape, np.uint32), progress)
        peers = [self._answerers[name] for name in ticket.answerers]
        try:
            with _during("vote"):
                await self._vote(state, peers, opened)
            voted = time.perf_counter()
            with _during("tally"):
                progress("tally", 0, 1)
                signed = await _persist(partial(self._guardian.call, "Close", round_id=state.id))
        except (CapcError, asyncio.CancelledError):
            with suppress(CapcError, TimeoutError):
                async with asyncio.timeout(_GOODBYE_SECONDS):
                    await self._settle(peers, await self._guardian.call("Abandon", round_id=state.id))
            raise
        teachers = messages.verify(self._consortium, pb.Outcome, signed).teachers
        with _during("tally"):
            (outputs, tally_bytes), _ = await asyncio.gather(
                _persist(partial(self._tally, state, teachers)), self._settle(peers, signed)
            )
        progress("tally", 1, 1)
        costs = {
            # Beside a chunk's own: Open, Start, Join, Weights, Finish and HandOver. Then Close, and two more.
            "vote": Cost(voted - started, state.bytes, state.round_trips + 6),
            "tally": Cost(time.perf_counter() - voted, tally_bytes, 3),
        }
        return Answer.decode(outputs, mechanism, len(self._consortium.task.labels), teachers, costs)

    async def _vote(self, state: _Round, peers: list[Peer], opened: pb.OpenReply) -> None:
        state.progress("vote", 0, 1)
        replies = await together(peer.call("Start", opened.ticket) for peer in peers)
        for reply in replies:
            state.share -= hand_over_mask(reply.hand_over_seed, state.share.shape)
        steps: list[Awaitable[None]] = [self._add_own_noise(state)] if state.terms.mechanism.publish else []
        for peer, reply in zip(peers, replies, strict=True):
            steps.append(self._vote_of(peer, state, reply, opened.seeds[peer.name]))
        await together(steps)

    async def _add_own_noise(self, state: _Round) -> None:
        noise = await asyncio.to_thread(state.terms.mechanism.noise.sample, state.share.size)
        state.share += noise.astype(np.uint32).reshape(state.share.shape)

    async def _vote_of(self, peer: Peer, state: _Round, reply: pb.StartReply, seed: bytes) -> None:
        if state.terms.public_queries:
            async with peer.stream("Show", state.id) as link:
                link.send(state.x.astype(np.float32))
            state.bytes += link.sent
        else:
            shapes = messages.read_shapes(peer.name, reply.shapes, self._consortium.task)
            vote = Vote(shapes, state.terms.queries, state.terms.mechanism)
            state.chunks += len(vote.chunks)
            await self._vote_with(peer, state, vote, seed)
        finished = await peer.call("Finish", round_id=state.id)
        state.bytes += finished.dealer_bytes

    async def _vote_with(self, peer: Peer, state: _Round, vote: Vote, seed: bytes) -> None:
        chunks = {block: list(some) for block, some in groupby(vote.chunks, lambda chunk: chunk.block.index)}

        async def run_block(block: Block) -> None:
            # Only the blocks under way are held, so memory grows with neither teachers nor answerers.
            async with state.block_slots.taking(block.load):
                async with peer.stream("Weights", state.id, block.index) as link:
                    weights = await block.receive_weights(link)
                state.bytes += link.received
                await each_of(chunks[block.index], partial(run_chunk, weights), CHUNKS_IN_FLIGHT)

        async def run_chunk(weights: Weights, chunk: Chunk) -> None:
            load = min(chunk.block.load, CHUNKS_IN_FLIGHT)
            async with state.chunk_slots.taking(load), peer.stream("Vote", state.id, chunk.index) as link:
                ballots = await vote.ask(chunk, link, seed, weights, state.x)
            add_ballots(state.share, chunk, ballots)
            state.bytes += link.sent + link.received
            state.longest = max(state.longest, link.round_trips)
            state.waits += link.round_trips * load
            state.chunks_done += 1
            state.progress("vote", state.chunks_done, state.chunks)

        try:
            await each_of(list(map(vote.block, chunks)), run_block, CHUNKS_IN_FLIGHT)
        except ProtocolError as error:
            raise PeerFailed(f"the link with {peer.name} broke: {error}") from None

    async def _tally(self, state: _Round, teachers: int) -> tuple[dict[str, np.ndarray], int]:
        mechanism = state.terms.mechanism
        rule = partial(mechanism.outputs, teachers=teachers)
        async with self._guardian.stream("Tally", state.id) as channel:
            outputs = await tally.evaluate(channel, state.share, mechanism.count_bits(teachers), rule)
        return outputs, channel.sent + channel.received

    async def _settle(self, peers: list[Peer], outcome: pb.SignedOutcome) -> None:
        # An answerer that misses this asks the guardian itself, before its next round.
        calls = (asyncio.wait_for(peer.call("Settle", outcome), _GOODBYE_SECONDS) for peer in peers)
        await asyncio.gather(*calls, return_exceptions=True)

    async def spent(self) -> float:
        """The ρ of the answerer that has spent most."""
        return max((await self._guardian.call("Spent")).spent.values(), default=0.0)

    async def close(self) -> None:
        await together(peer.close() for peer in (self._guardian, *self._answerers.values()))
