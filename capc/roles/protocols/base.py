"""What a protocol decides: how the querier and one answerer come to share the teachers' ballots."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import ClassVar

import numpy as np

from capc.errors import ProtocolError
from capc.mechanisms import Binary, ClippedBinary, Mechanism, Plurality, Powerset
from capc.models.fixed_point import Arithmetic, FixedPoint
from capc.models.inference import Weights
from capc.mpc.channel import Channel
from capc.roles.vote import Block, Chunk, Shapes, Vote

Dial = Callable[[int], AbstractAsyncContextManager[Channel]]
"""Opens an answerer's stream from the guardian, for the chunk with this number."""

_SCALE_FREE = (Binary.ballot, ClippedBinary.ballot, Plurality.ballot, Powerset.ballot)


def is_scale_free(mechanism: Mechanism) -> bool:
    """Whether its ballot goes by the logits' signs and order alone."""
    return type(mechanism).ballot in _SCALE_FREE


class QuerierSide(ABC):
    """The querier's state in its vote with one answerer."""

    needs_setup = False

    async def set_up(self, link: Channel) -> None:
        """Once, before any other step, if `needs_setup`."""
        raise NotImplementedError

    def in_turn(self, chunk: Chunk) -> AbstractAsyncContextManager[None]:
        """Holds a chunk back until it may run."""
        return nullcontext()

    @abstractmethod
    async def receive_weights(self, block: Block, link: Channel) -> Weights:
        """What stands in for the block's weights at the querier."""

    @abstractmethod
    async def ask(self, chunk: Chunk, link: Channel, weights: Weights, x: np.ndarray) -> np.ndarray:
        """Its share of the ballots (counts, teachers, queries), given all its queries as rows."""


class AnswererSide(ABC):
    """An answerer's state in one vote. The role serves each block and each chunk once."""

    guardian_bytes = 0
    """What the guardian has sent it for the vote."""

    async def set_up(self, link: Channel) -> None:
        raise ProtocolError("this round's protocol has no set-up")

    @abstractmethod
    async def send_weights(self, block: Block, link: Channel) -> None: ...

    @abstractmethod
    async def answer(self, chunk: Chunk, link: Channel) -> np.ndarray:
        """Its share of the ballots. With the querier's, it makes valid ballots whatever the querier sends."""


class GuardianSide(ABC):
    """The guardian's state in one answerer's vote."""

    querier_seed: bytes
    answerer_seed: bytes

    @abstractmethod
    async def deal(self, vote: Vote, chunk: Chunk, link: Channel) -> None: ...


class VoteProtocol(ABC):
    """A signed ticket names one. See docs/protocol.md, "The dealer's vote"."""

    name: ClassVar[str]
    short_messages: ClassVar[bool] = False
    """Whether it heeds a chunk's `count_bits`."""

    def plan(self, shapes: Shapes, queries: int, mechanism: Mechanism) -> Vote:
        return Vote(shapes, queries, mechanism)

    def arithmetic(self, mechanism: Mechanism) -> Arithmetic:
        """What an answerer compiles its teachers for."""
        return Arithmetic(doubled=is_scale_free(mechanism))

    @abstractmethod
    def querier(self, vote: Vote, ticket: bytes, seed: bytes) -> QuerierSide:
        """`seed` is the guardian's `querier_seed`."""

    @abstractmethod
    def answerer(
        self, vote: Vote, ticket: bytes, seed: bytes, models: Sequence[FixedPoint], guardian: Dial
    ) -> AnswererSide:
        """`seed` is the guardian's `answerer_seed`."""

    @abstractmethod
    def guardian(self) -> GuardianSide: ...
