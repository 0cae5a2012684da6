"""The dealer protocol: the guardian deals the masks. See docs/protocol.md, "The dealer's vote"."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from capc.errors import InputError
from capc.models.fixed_point import FixedPoint
from capc.models.inference import Weights
from capc.mpc import ring
from capc.mpc.channel import Channel
from capc.mpc.correlations import FromDealer
from capc.mpc.dealer import Dealer
from capc.mpc.party import AnswererParty, QuerierParty
from capc.mpc.prg import Prg, new_seed
from capc.roles.protocols.base import AnswererSide, Dial, GuardianSide, QuerierSide, VoteProtocol
from capc.roles.vote import CHUNK_VALUES, Block, Chunk, Vote


def _weight_mask(block: Block, answerer_seed: bytes, layer: int) -> np.ndarray:
    return Prg(answerer_seed, "weights", block.index, layer).draw(block.weight_shape(layer), np.uint64)


def _stream(chunk: Chunk, seed: bytes) -> Prg:
    return Prg(seed, "chunk", chunk.index)


@dataclass(repr=False)
class _DealerQuerier(QuerierSide):
    vote: Vote
    seed: bytes

    async def receive_weights(self, block: Block, link: Channel) -> Weights:
        factors = {
            at: await link.receive_wide(block.weight_shape(at)) for at in block.architecture.weight_shapes
        }
        await link.finish()
        return Weights(factors.__getitem__)

    async def ask(self, chunk: Chunk, link: Channel, weights: Weights, x: np.ndarray) -> np.ndarray:
        party = QuerierParty(link, FromDealer(_stream(chunk, self.seed), None))
        ballots = await self.vote.ballots(party, chunk, weights, x)
        await link.finish()
        return ballots


@dataclass(repr=False)
class _DealerAnswerer(AnswererSide):
    vote: Vote
    seed: bytes
    models: Sequence[FixedPoint]
    guardian: Dial

    async def send_weights(self, block: Block, link: Channel) -> None:
        own = block.own_weights(self.models)
        for at in block.architecture.weight_shapes:
            mask = _weight_mask(block, self.seed, at)
            mask += own.factor(at)
            link.send_wide(np.negative(mask, out=mask))
            if mask.size >= CHUNK_VALUES:
                await link.flush()
        await link.finish()

    async def answer(self, chunk: Chunk, link: Channel) -> np.ndarray:
        async with self.guardian(chunk.index) as corrections:
            party = AnswererParty(link, FromDealer(_stream(chunk, self.seed), corrections))
            ballots = await self.vote.ballots(party, chunk, chunk.block.own_weights(self.models))
            await corrections.finish()
            await link.finish()
        self.guardian_bytes += corrections.received
        return ballots


@dataclass(repr=False)
class _DealerGuardian(GuardianSide):
    querier_seed: bytes = field(default_factory=new_seed)
    answerer_seed: bytes = field(default_factory=new_seed)

    async def deal(self, vote: Vote, chunk: Chunk, link: Channel) -> None:
        party = Dealer(_stream(chunk, self.querier_seed), _stream(chunk, self.answerer_seed), link)
        masks = Weights(partial(_weight_mask, chunk.block, self.answerer_seed))
        if ((await vote.ballots(party, chunk, masks)) & ring.NARROW_MASK).any():
            raise InputError("a ballot must come from positive, one_hot or multiply, and hold no bare logit")
        await link.finish()


class DealerProtocol(VoteProtocol):
    name = "dealer"

    def querier(self, vote: Vote, ticket: bytes, seed: bytes) -> QuerierSide:
        return _DealerQuerier(vote, seed)

    def answerer(
        self, vote: Vote, ticket: bytes, seed: bytes, models: Sequence[FixedPoint], guardian: Dial
    ) -> AnswererSide:
        return _DealerAnswerer(vote, seed, models, guardian)

    def guardian(self) -> GuardianSide:
        return _DealerGuardian()
