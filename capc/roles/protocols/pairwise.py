"""The pairwise protocol: the querier and one answerer vote with no dealer.

See docs/pairwise.md.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from math import prod

import numpy as np

from capc.errors import ProtocolError
from capc.mechanisms import Binary, ClippedBinary, Mechanism, Powerset
from capc.models.architecture import Architecture
from capc.models.curves import check_without_dealer
from capc.models.fixed_point import Arithmetic, FixedPoint
from capc.models.inference import Weights
from capc.models.layers import MaxPool, Normalize, Relu, Smooth, Softmax
from capc.mpc.channel import Channel
from capc.mpc.kernels import pairwise as kernels
from capc.mpc.kernels.pairwise import DEGREE
from capc.mpc.pairwise import ferret, iknp, rlwe
from capc.mpc.pairwise.party import Lane, PairwiseAnswerer, PairwiseQuerier, Precision
from capc.mpc.prg import SEED_BYTES, Prg, new_seed
from capc.roles.protocols.base import (
    AnswererSide,
    Dial,
    GuardianSide,
    QuerierSide,
    VoteProtocol,
    is_scale_free,
)
from capc.roles.vote import Block, Chunk, Chunking, Shapes, Vote

LANES = 4
"""Chunks that run side by side with one answerer. Chunk i runs in lane i % LANES, after the one before it."""
_CHUNKING = Chunking(values=1 << 17, queries=DEGREE, rows=1 << 10)
_DIGEST_ROWS = 256
_SHORTEST, _SHORT = 14, 20


def precision_of(block: Block, mechanism: Mechanism) -> Precision:
    if block.architecture.curved or not (block.short_signs and is_scale_free(mechanism)):
        return Precision()
    # Short signs can form cycles, which would let more than tau labels through a ranking.
    capped = isinstance(mechanism, Powerset) and mechanism.tau is not None
    if capped or (isinstance(mechanism, ClippedBinary) and mechanism.clip == "top"):
        return Precision(rectify=_SHORT)
    one_layer = type(mechanism).ballot is Binary.ballot and len(block.architecture.layers) == 1
    return Precision(_SHORTEST if one_layer else _SHORT, _SHORT)


def _lanes(vote: Vote) -> int:
    return min(LANES, len(vote.chunks))


def _rectifies(vote: Vote) -> bool:
    architectures: set[Architecture] = {block.architecture for block in vote.blocks}
    rectifying = Relu | MaxPool | Smooth | Normalize | Softmax
    return any(isinstance(layer, rectifying) for each in architectures for layer in each.layers)


def _rows(block: Block, layer: int) -> int:
    return prod(block.weight_shape(layer)[:2])


def _row_groups(rows: int) -> list[slice]:
    return [slice(at, min(at + _DIGEST_ROWS, rows)) for at in range(0, rows, _DIGEST_ROWS)]


async def _public_seed(link: Channel, ticket: bytes, *, querier: bool) -> bytes:
    """Both parties' nonces and the ticket seed all that is public."""
    own = new_seed()
    link.send(np.frombuffer(own, np.uint8))
    theirs = bytes(await link.receive((SEED_BYTES,), np.uint8))
    nonces = own + theirs if querier else theirs + own
    return hashlib.sha256(b"capc pairwise\0" + nonces + ticket).digest()[:SEED_BYTES]


class _PairwiseQuerier(QuerierSide):
    needs_setup = True

    def __init__(self, vote: Vote, ticket: bytes) -> None:
        self._vote, self._ticket = vote, ticket
        self._lanes: list[Lane[ferret.SilentReceiver, iknp.Sender]] = []
        self._due = list(range(LANES))
        self._moved = asyncio.Condition()

    async def set_up(self, link: Channel) -> None:
        public, lanes = await _public_seed(link, self._ticket, querier=True), _lanes(self._vote)
        forward = await iknp.Receiver.start(link, public + b"forward")
        mirror = await iknp.Sender.start(link, public + b"reverse") if _rectifies(self._vote) else None
        choices = Prg(new_seed(), "choices").draw((lanes * ferret.START // 64,), np.uint64)
        blocks = (await forward.extend(link, 0, choices)).reshape(lanes, ferret.START, 2)
        bits = np.unpackbits(choices.view(np.uint8), bitorder="little").reshape(lanes, ferret.START)
        for at in range(lanes):
            silent = ferret.SilentReceiver(blocks[at], Prg(public, "trees", at), bits[at])
            self._lanes.append(Lane(at, public, silent, mirror, Prg(public, "tweaks", at)))
        await link.finish()

    @asynccontextmanager
    async def in_turn(self, chunk: Chunk) -> AsyncIterator[None]:
        lane = chunk.index % LANES
        async with self._moved:
            await self._moved.wait_for(lambda: self._due[lane] == chunk.index)
        yield
        async with self._moved:
            self._due[lane] += LANES
            self._moved.notify_all()

    async def receive_weights(self, block: Block, link: Channel) -> Weights:
        packed: dict[int, list[tuple[np.ndarray, int]]] = {}
        for at in block.architecture.weight_shapes:
            for rows in (some.stop - some.start for some in _row_groups(_rows(block, at))):
                size = kernels.packed_size(rows * DEGREE, rlwe.DIGEST_BITS)
                packed.setdefault(at, []).append((await link.receive((size,), np.uint8), rows))
        await link.finish()

        def digests(at: int) -> np.ndarray:
            parts = [kernels.unpack_bits(each, rlwe.DIGEST_BITS, (rows, DEGREE)) for each, rows in packed[at]]
            whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
            return whole.reshape(*block.weight_shape(at)[:2], DEGREE)

        return Weights(digests)

    async def ask(self, chunk: Chunk, link: Channel, weights: Weights, x: np.ndarray) -> np.ndarray:
        precision = precision_of(chunk.block, self._vote.mechanism)
        party = PairwiseQuerier(link, self._lanes[chunk.index % LANES], precision)
        ballots = await self._vote.ballots(party, chunk, weights, x)
        await link.finish()
        return ballots


class _PairwiseAnswerer(AnswererSide):
    def __init__(self, vote: Vote, ticket: bytes, models: Sequence[FixedPoint]) -> None:
        self._vote, self._ticket, self._models, self._seed = vote, ticket, models, new_seed()
        self._lanes: list[Lane[ferret.SilentSender, iknp.Receiver]] = []
        self._due: list[int | None] = list(range(LANES))

    async def set_up(self, link: Channel) -> None:
        if not (lanes := _lanes(self._vote)):
            raise ProtocolError("this round has nothing to vote on")
        public = await _public_seed(link, self._ticket, querier=False)
        forward = await iknp.Sender.start(link, public + b"forward")
        mirror = await iknp.Receiver.start(link, public + b"reverse") if _rectifies(self._vote) else None
        blocks = (await forward.extend(link, 0, lanes * ferret.START // 64)).reshape(lanes, ferret.START, 2)
        await link.finish()
        for at in range(lanes):
            silent = ferret.SilentSender(blocks[at], Prg(public, "trees", at), forward.delta)
            self._lanes.append(Lane(at, public, silent, mirror, Prg(public, "tweaks", at)))

    def _digest_secrets(self, block: Block, layer: int) -> np.ndarray:
        """Drawn again for each chunk, since they take more memory than the weights."""
        return rlwe.small(Prg(self._seed, "u", block.index, layer), _rows(block, layer), DEGREE)

    def _check_set_up(self) -> None:
        if not self._lanes:
            raise ProtocolError("the round's set-up must come first, and pass")

    async def send_weights(self, block: Block, link: Channel) -> None:
        self._check_set_up()
        own, errors = block.own_weights(self._models), Prg(new_seed(), "f")
        for at in block.architecture.weight_shapes:
            weights, u = own.factor(at).reshape(_rows(block, at), -1), self._digest_secrets(block, at)
            for rows in _row_groups(len(u)):
                link.send(rlwe.digest(self._lanes[0].public, weights[rows], u[rows], errors))
                await link.flush_if_full()
        await link.finish()

    async def answer(self, chunk: Chunk, link: Channel) -> np.ndarray:
        self._check_set_up()
        lane = chunk.index % LANES
        if self._due[lane] != chunk.index:
            raise ProtocolError(f"chunk {chunk.index} is out of turn")
        # A chunk that fails leaves its lane closed, so no transfer is ever used twice.
        self._due[lane] = None
        precision, secrets = (
            precision_of(chunk.block, self._vote.mechanism),
            partial(self._digest_secrets, chunk.block),
        )
        party = PairwiseAnswerer(link, self._lanes[lane], precision, secrets)
        ballots = await self._vote.ballots(party, chunk, chunk.block.own_weights(self._models))
        await link.finish()
        self._due[lane] = chunk.index + LANES
        return ballots


class _Bystander(GuardianSide):
    querier_seed = answerer_seed = b""

    async def deal(self, vote: Vote, chunk: Chunk, link: Channel) -> None:
        raise ProtocolError("this round has no dealer")


class PairwiseProtocol(VoteProtocol):
    name = "pairwise"

    def plan(self, shapes: Shapes, queries: int, mechanism: Mechanism) -> Vote:
        for shape in shapes:
            check_without_dealer(shape.architecture)
        return Vote(shapes, queries, mechanism, _CHUNKING)

    def arithmetic(self, mechanism: Mechanism) -> Arithmetic:
        return Arithmetic(lattice=True, doubled=is_scale_free(mechanism))

    def querier(self, vote: Vote, ticket: bytes, seed: bytes) -> QuerierSide:
        kernels.require_aes()
        return _PairwiseQuerier(vote, ticket)

    def answerer(
        self, vote: Vote, ticket: bytes, seed: bytes, models: Sequence[FixedPoint], guardian: Dial
    ) -> AnswererSide:
        if vote.chunks:
            kernels.require_aes()
        return _PairwiseAnswerer(vote, ticket, models)

    def guardian(self) -> GuardianSide:
        return _Bystander()
