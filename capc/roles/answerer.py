"""An answerer: runs its teachers on shares of the queries, and hands its share of the votes over."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from capc.errors import ProtocolError, Refused
from capc.models.ensemble import Ensemble
from capc.models.fixed_point import compile_ensemble
from capc.models.shards import check_disjoint
from capc.mpc.prg import new_seed
from capc.mpc.ring import to_blocks
from capc.net.client import Peer
from capc.net.consortium import Consortium
from capc.net.identity import Identity
from capc.net.server import Call, Routes
from capc.net.v1 import capc_pb2 as pb
from capc.privacy.accounting import round_up
from capc.privacy.ledger import AnswererLedger
from capc.roles import messages
from capc.roles.clear_vote import Teachers, clear_counts
from capc.roles.messages import Terms
from capc.roles.rounds import Once, OpenRounds
from capc.roles.vote import Vote, add_ballots, hand_over_mask


@dataclass(repr=False)
class _Round:
    terms: Terms
    vote: Vote
    seed: bytes
    counts: np.ndarray
    hand_over_seed: bytes = field(default_factory=new_seed)
    once: Once = field(default_factory=Once)
    steps_done: int = 0
    dealer_bytes: int = 0


class Answerer:
    service = "Answerer"

    def __init__(
        self, identity: Identity, consortium: Consortium, ledger: AnswererLedger, teachers: Sequence[Teachers]
    ) -> None:
        member = consortium.holder_of(identity.certificate)
        if member is None:
            raise Refused("this party's certificate is not in the consortium file")
        self._name, self._consortium, self._ledger = member.name, consortium, ledger
        self._teachers = teachers
        ensembles = [some for some in teachers if isinstance(some, Ensemble)]
        check_disjoint([s for some in ensembles for s in some.shards or ()], sum(map(len, teachers)))
        self._models = [compile_ensemble(ensemble, consortium.task.input_bound) for ensemble in ensembles]
        self._shapes = [(ensemble.architecture, len(ensemble)) for ensemble in ensembles]
        self._guardian = Peer(identity, consortium.guardian, "Guardian")
        self.rounds: OpenRounds[_Round] = OpenRounds()
        self.routes: Routes = {
            "Start": ("querier", self.start),
            "Weights": ("querier", self.weights),
            "Vote": ("querier", self.vote),
            "Show": ("querier", self.show),
            "Finish": ("querier", self.finish),
            "Settle": ("querier", self.settle),
        }

    async def start(self, call: Call) -> pb.StartReply:
        ticket = messages.verify(self._consortium, pb.Ticket, call.request)
        if ticket.querier != call.caller.name or self._name not in ticket.answerers:
            raise Refused("this ticket is for other parties")
        terms = Terms.check(self._consortium, ticket)
        if ticket.price != terms.price or tuple(ticket.labels) != self._consortium.task.labels:
            raise Refused("this ticket's price or labels are not what the consortium agreed")
        if not terms.public_queries and len(self._models) < len(self._teachers):
            raise Refused("some of these teachers can vote on public queries only")
        ranks_only = any(some.ranks_only for some in self._teachers if isinstance(some, Ensemble))
        if ranks_only and not terms.mechanism.single_label:
            raise Refused("these teachers pick one class, and cannot vote yes or no; use gnmax or lnmax")
        for round_id in self._ledger.unresolved():
            if (outcome := await self._guardian.call("Resolve", round_id=round_id)).body:
                self._settle(outcome)
        self.rounds.make_room(ticket.querier)
        self._ledger.reserve(ticket.round, ticket.querier, terms.price)
        everyone = pb.Shape(teachers=sum(map(len, self._teachers)))
        shapes = [everyone] if terms.public_queries else messages.declare(self._shapes)
        request = pb.JoinRequest(shapes=shapes, committed=round_up(self._ledger.committed()))
        seed = (await self._guardian.call("Join", request, round_id=ticket.round)).seed
        vote = Vote([] if terms.public_queries else self._shapes, terms.queries, terms.mechanism)
        state = _Round(terms, vote, seed, np.zeros(terms.counts_shape, np.uint32))
        self.rounds.add(ticket.round, ticket.querier, state)
        return pb.StartReply(shapes=shapes, hand_over_seed=state.hand_over_seed)

    async def weights(self, call: Call) -> None:
        state = self.rounds.get(call.round_id, call.caller.name)
        block = state.vote.block(call.chunk)
        state.once.take(f"block {block.index} of the weights")
        await block.send_weights(call.channel, self._models, state.seed)

    async def vote(self, call: Call) -> None:
        state = self.rounds.get(call.round_id, call.caller.name)
        chunk = state.vote.chunk(call.chunk)
        state.once.take(f"chunk {chunk.index}")
        async with self._guardian.stream("Deal", call.round_id, chunk.index) as corrections:
            weights = chunk.block.own_weights(self._models)
            ballots = await state.vote.answer(chunk, call.channel, corrections, state.seed, weights)
        add_ballots(state.counts, chunk, ballots)
        state.steps_done += 1
        state.dealer_bytes += corrections.received

    async def show(self, call: Call) -> pb.Empty:
        state, task = self.rounds.get(call.round_id, call.caller.name), self._consortium.task
        if not state.terms.public_queries:
            raise ProtocolError("this round's queries are not public")
        state.once.take("the queries")
        x = await call.channel.receive((state.terms.queries, prod(task.input_shape)), np.float32)
        await call.channel.finish()
        x = np.nan_to_num(x).clip(-task.input_bound, task.input_bound)
        batches = clear_counts(state.terms.mechanism, self._teachers, x, len(task.labels))
        *_, (counts, _) = await asyncio.to_thread(list, batches)
        state.counts += counts.astype(np.uint32)
        state.steps_done += 1
        return pb.Empty()

    async def finish(self, call: Call) -> pb.FinishReply:
        state = self.rounds.get(call.round_id, call.caller.name)
        if state.steps_done != (1 if state.terms.public_queries else len(state.vote.chunks)):
            raise ProtocolError("the vote is not complete")
        self.rounds.drop(call.round_id)
        self._ledger.hand_over(call.round_id)
        async with self._guardian.stream("HandOver", call.round_id) as channel:
            channel.send_narrow(
                to_blocks(state.counts + hand_over_mask(state.hand_over_seed, state.counts.shape))
            )
        return pb.FinishReply(dealer_bytes=state.dealer_bytes + channel.sent)

    async def settle(self, call: Call) -> pb.Empty:
        self._settle(call.request)
        return pb.Empty()

    def _settle(self, signed: pb.SignedOutcome) -> None:
        outcome = messages.verify(self._consortium, pb.Outcome, signed)
        self.rounds.drop(outcome.round)
        self._ledger.settle(
            outcome.round, charged=self._name in outcome.voters, doubtful=outcome.after_restart
        )
