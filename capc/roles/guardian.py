"""The guardian: signs tickets, deals masks, adds the noise, keeps the ledger and garbles the tally."""

import asyncio
import secrets
from dataclasses import dataclass, field
from functools import partial
from math import prod

import numpy as np

from capc.errors import ProtocolError, Refused
from capc.mpc import tally
from capc.mpc.prg import new_seed
from capc.mpc.ring import NARROW_MASK, from_blocks
from capc.net.consortium import Consortium
from capc.net.identity import Identity
from capc.net.server import Call, Routes
from capc.net.v1 import capc_pb2 as pb
from capc.privacy.accounting import round_up
from capc.privacy.ledger import Entry, GuardianLedger
from capc.roles import messages
from capc.roles.messages import Terms
from capc.roles.rounds import Once, OpenRounds
from capc.roles.vote import Vote

_NOISE_BATCH = 1 << 13


@dataclass(repr=False)
class _Voter:
    querier_seed: bytes = field(default_factory=new_seed)
    answerer_seed: bytes = field(default_factory=new_seed)
    once: Once = field(default_factory=Once)
    teachers: int = 0
    vote: Vote | None = None
    share: np.ndarray | None = None


@dataclass(repr=False)
class _Round:
    terms: Terms
    voters: dict[str, _Voter]
    noise: asyncio.Task[np.ndarray] | None = None


class Guardian:
    service = "Guardian"

    def __init__(self, identity: Identity, consortium: Consortium, ledger: GuardianLedger) -> None:
        self._identity, self._consortium, self._ledger = identity, consortium, ledger
        self.rounds: OpenRounds[_Round] = OpenRounds()
        self._run = secrets.token_hex(8)
        self.routes: Routes = {
            "Open": ("querier", self.open),
            "Join": ("answerer", self.join),
            "Deal": ("answerer", self.deal),
            "HandOver": ("answerer", self.hand_over),
            "Close": ("querier", self.close),
            "Abandon": ("querier", self.abandon),
            "Tally": ("querier", self.tally),
            "Resolve": ("answerer", self.resolve),
            "Spent": (None, self.spent),
        }

    async def open(self, call: Call) -> pb.OpenReply:
        consortium, querier = self._consortium, call.caller.name
        if call.request.consortium != consortium.fingerprint:
            raise Refused("your consortium file differs from the guardian's")
        terms = Terms.check(consortium, call.request)
        answerers = [member.name for member in consortium.having("answerer") if member.name != querier]
        if not answerers:
            raise Refused("the consortium has no other answerer to ask")
        self.rounds.make_room(querier)
        ticket = pb.Ticket(
            round=self._run + secrets.token_hex(12),
            querier=querier,
            consortium=consortium.fingerprint,
            mechanism=messages.describe(terms.mechanism),
            labels=consortium.task.labels,
            queries=terms.queries,
            price=terms.price,
            answerers=answerers,
            public_queries=terms.public_queries,
        )
        self._ledger.open(ticket.round, querier, ticket.SerializeToString(), answerers, terms.price)
        state = _Round(terms, {name: _Voter() for name in answerers})
        self.rounds.add(ticket.round, querier, state)
        state.noise = asyncio.create_task(self._draw_noise(ticket.round, terms))
        return pb.OpenReply(
            ticket=pb.SignedTicket(**messages.sign(self._identity, ticket)),
            seeds={name: voter.querier_seed for name, voter in state.voters.items()},
        )

    async def _draw_noise(self, round_id: str, terms: Terms) -> np.ndarray:
        """Exact sampling is slow, so it runs beside the vote."""
        noise = np.empty(prod(terms.counts_shape), np.int64)
        for at in range(0, len(noise), _NOISE_BATCH):
            if round_id not in self.rounds:
                raise asyncio.CancelledError
            batch = noise[at : at + _NOISE_BATCH]
            batch[:] = await asyncio.to_thread(terms.mechanism.noise.sample, len(batch))
        return noise.reshape(terms.counts_shape)

    def _voter(self, call: Call) -> tuple[Terms, _Voter]:
        state = self.rounds.get(call.round_id)
        if call.caller.name not in state.voters:
            raise Refused("you are not among this round's answerers")
        return state.terms, state.voters[call.caller.name]

    async def join(self, call: Call) -> pb.JoinReply:
        terms, voter = self._voter(call)
        name = call.caller.name
        if not call.request.committed <= round_up(self._ledger.spent(name)):
            raise Refused(
                f"the guardian's ledger shows less spent than {name}'s own; restore it before going on"
            )
        voter.once.take("the seed")
        teachers = messages.count_teachers(name, call.request.shapes)
        if not terms.public_queries:
            shapes = messages.read_shapes(name, call.request.shapes, self._consortium.task)
            voter.vote = Vote(shapes, terms.queries, terms.mechanism)
        voter.teachers = teachers
        return pb.JoinReply(seed=voter.answerer_seed)

    async def deal(self, call: Call) -> None:
        _, voter = self._voter(call)
        if voter.vote is None:
            raise ProtocolError("join the round first")
        chunk = voter.vote.chunk(call.chunk)
        voter.once.take(f"chunk {chunk.index}")
        await voter.vote.deal(chunk, call.channel, voter.querier_seed, voter.answerer_seed)

    async def hand_over(self, call: Call) -> pb.Empty:
        terms, voter = self._voter(call)
        if not voter.teachers:
            raise ProtocolError("join the round first")
        voter.once.take("the hand-over")
        words = await call.channel.receive_narrow(prod(terms.counts_shape))
        await call.channel.finish()
        voter.share = from_blocks(words, terms.counts_shape)
        return pb.Empty()

    async def close(self, call: Call) -> pb.SignedOutcome:
        if self._own_entry(call).outcome is None:
            await self._charge(call.round_id)
        return self._outcome(call.round_id)

    async def _charge(self, round_id: str) -> None:
        state = self.rounds.get(round_id)
        assert state.noise is not None
        if missing := [name for name, voter in state.voters.items() if voter.share is None]:
            raise ProtocolError(f"{', '.join(missing)} has not handed over")
        teachers = sum(voter.teachers for voter in state.voters.values())
        state.terms.mechanism.count_bits(teachers)
        noise = await asyncio.shield(state.noise)
        share = sum((voter.share for voter in state.voters.values() if voter.share is not None), noise)
        voters = list(state.voters)
        if round_id in self.rounds:
            outcome = self._sign_outcome(round_id, voters, teachers)
            self._ledger.charge(
                round_id, voters, state.terms.price, outcome, (share & NARROW_MASK).astype("<u4").tobytes()
            )
            self.rounds.drop(round_id)

    async def abandon(self, call: Call) -> pb.SignedOutcome:
        self._own_entry(call)
        return self._void(call.round_id)

    async def tally(self, call: Call) -> None:
        """Garble the stored share. Only a charge stores one, so nothing is released unpaid."""
        entry = self._own_entry(call)
        if entry.share is None:
            raise Refused("this round has not been charged")
        terms = Terms.check(self._consortium, pb.Ticket.FromString(entry.ticket))
        teachers = pb.Outcome.FromString(self._outcome(call.round_id).body).teachers
        share = np.frombuffer(entry.share, "<u4").reshape(terms.counts_shape)
        rule = partial(terms.mechanism.outputs, teachers=teachers)
        await tally.garble(call.channel, share, terms.mechanism.count_bits(teachers), rule)

    async def resolve(self, call: Call) -> pb.SignedOutcome:
        if call.round_id in self.rounds or self._ledger.entry(call.round_id) is None:
            return pb.SignedOutcome()
        # Idle for too long, or lost in a restart: it can never be charged now.
        return self._void(call.round_id)

    async def spent(self, call: Call) -> pb.SpentReply:
        answerers = self._consortium.having("answerer")
        return pb.SpentReply(spent={m.name: round_up(self._ledger.spent(m.name)) for m in answerers})

    def _own_entry(self, call: Call) -> Entry:
        entry = self._ledger.entry(call.round_id)
        if entry is None or entry.querier != call.caller.name:
            raise Refused("you have no such round")
        return entry

    def _void(self, round_id: str) -> pb.SignedOutcome:
        self.rounds.drop(round_id)
        self._ledger.void(round_id, self._sign_outcome(round_id, [], 0))
        return self._outcome(round_id)

    def _sign_outcome(self, round_id: str, voters: list[str], teachers: int) -> bytes:
        outcome = pb.Outcome(
            round=round_id, consortium=self._consortium.fingerprint, voters=voters, teachers=teachers
        )
        outcome.after_restart = not round_id.startswith(self._run)
        return pb.SignedOutcome(**messages.sign(self._identity, outcome)).SerializeToString()

    def _outcome(self, round_id: str) -> pb.SignedOutcome:
        entry = self._ledger.entry(round_id)
        if entry is None or entry.outcome is None:
            raise Refused("this round has expired")
        return pb.SignedOutcome.FromString(entry.outcome)
