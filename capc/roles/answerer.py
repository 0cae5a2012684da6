"""An answerer: runs its teachers on shares of the queries, and hands its share of the votes over.

See docs/protocol.md, "A round".
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Self, TypeVar

import numpy as np

from capc.errors import BudgetExceeded, CapcError, InputError, ProtocolError, Refused
from capc.mechanisms import Binary
from capc.models.callables import CallableTeacher
from capc.models.ensemble import Ensemble
from capc.models.fixed_point import Arithmetic, FixedPoint, compile_ensemble
from capc.models.shards import check_disjoint
from capc.mpc.channel import Channel
from capc.mpc.ot import CheckFailed
from capc.mpc.prg import new_seed
from capc.net.client import DEADLINE
from capc.net.consortium import Consortium, Task
from capc.net.directory import Directory
from capc.net.identity import Identity
from capc.net.roster import Roster
from capc.net.server import Call, Routes
from capc.net.v1 import capc_pb2 as pb
from capc.privacy.accounting import round_up
from capc.privacy.ledger import AnswererLedger
from capc.roles import messages
from capc.roles.hand_over import Contributor
from capc.roles.kinds import Teachers
from capc.roles.kinds.labels import NO_TEACHERS
from capc.roles.losses import planned
from capc.roles.messages import Terms
from capc.roles.protocols import PROTOCOLS, AnswererSide
from capc.roles.reconciliation import AnswererReconciler
from capc.roles.rounds import IDLE_SECONDS, Once, OpenRounds
from capc.roles.shelf import Shelf
from capc.roles.vote import Shape, Vote, add_ballots, hand_over_mask

log = logging.getLogger("capc")

_GUARDIAN_SECONDS = 4
"""For a guardian that has just restarted."""
_SLICE_SECONDS = 0.25
T = TypeVar("T")


def _for_a_slice(batches: Iterator[T]) -> T | None:
    """The last batch that is begun within the slice, or None if none is left."""
    until, last = time.monotonic() + _SLICE_SECONDS, None
    for last in batches:  # noqa: B007
        if time.monotonic() > until:
            break
    return last


@dataclass(frozen=True, repr=False)
class _SiteTeachers:
    """A round ends when the teachers that it started with are replaced."""

    teachers: Sequence[Teachers]
    task: Task
    _compiled: dict[Arithmetic, list[FixedPoint]] = field(default_factory=dict)

    @classmethod
    def of(cls, teachers: Sequence[Teachers], task: Task) -> Self:
        ensembles = [some for some in teachers if isinstance(some, Ensemble)]
        labelling = sum(len(some) for some in teachers if isinstance(some, Ensemble | CallableTeacher))
        check_disjoint([shard for each in ensembles for shard in each.shards or ()], labelling)
        for architecture in (each.architecture for each in ensembles):
            if (architecture.input_shape, architecture.outputs) != (task.input_shape, len(task.labels)):
                raise InputError(
                    "the teachers do not fit the consortium's inputs and labels; train them again"
                )
        return cls(teachers, task)

    @property
    def ensembles(self) -> list[Ensemble]:
        return [some for some in self.teachers if isinstance(some, Ensemble)]

    def models(self, arithmetic: Arithmetic) -> list[FixedPoint]:
        if arithmetic not in self._compiled:
            bound = self.task.input_bound
            self._compiled[arithmetic] = [
                compile_ensemble(each, bound, arithmetic) for each in self.ensembles
            ]
        return self._compiled[arithmetic]

    def check(self, terms: Terms, consortium: Consortium) -> None:
        if terms.kind.has_labels and consortium.task != self.task:
            raise Refused(NO_TEACHERS)
        terms.kind.check_teachers(self.teachers, consortium, terms.public_queries)


@dataclass(repr=False)
class _AnswererRound:
    ticket: pb.Ticket
    terms: Terms
    site: _SiteTeachers
    lacks: list[int]
    vote: Vote
    side: AnswererSide
    counts: np.ndarray
    hand_over_seed: bytes = field(default_factory=new_seed)
    once: Once = field(default_factory=Once)
    steps_done: int = 0


class Answerer:
    service = "Answerer"

    def __init__(
        self,
        identity: Identity,
        roster: Roster,
        ledger: AnswererLedger,
        teachers: Sequence[Teachers],
        *,
        lacks: Sequence[str] = (),
        admit: Callable[[str], None] | None = None,
        deadline: float = DEADLINE,
    ) -> None:
        """`lacks` names labels that its teachers do not vote on.

        `admit` may refuse a querier by name. It is asked at each step of a round, up to the charge.
        """
        self._name, self._roster, self._ledger = roster.admit(identity.certificate).name, roster, ledger
        self._admit, self._deadline = admit, deadline
        self._handed_over: dict[str, tuple[pb.Ticket, _SiteTeachers]] = {}
        self._waiting: set[asyncio.Task[None]] = set()
        self._cheats: set[str] = set()
        self.teach(teachers, lacks)
        self.directory = Directory(identity, roster, deadline)
        self.rounds: OpenRounds[_AnswererRound] = OpenRounds()
        self.contributor = Contributor(self._name, identity, roster, ledger, self.directory)
        self.reconciler = AnswererReconciler(
            self._name,
            roster,
            ledger,
            self.directory,
            self.rounds,
            self._withdrawn,
            self.contributor.catch_up,
        )
        self.routes: Routes = {
            "Start": ("querier", self.start),
            "Setup": ("querier", self.set_up),
            "Weights": ("querier", self.weights),
            "Vote": ("querier", self.vote),
            "Show": ("querier", self.show),
            "Finish": ("querier", self.finish),
            "Settle": ("querier", self.settle),
            "Hello": (None, self.hello),
            **Shelf(roster, ledger, self._check_querier).routes,
        }

    def teach(self, teachers: Sequence[Teachers], lacks: Sequence[str] | None = None) -> None:
        """No round that the earlier teachers began is charged from now on. What was spent stays spent."""
        task = self._roster.current.task
        if unknown := sorted(set(lacks or ()) - set(task.labels)):
            raise InputError(f"`lacks` names {unknown[0]!r}, which is not among the schema's labels")
        site = _SiteTeachers.of(teachers, task)
        # Teachers that do not fit the ring are refused now, and not in the middle of a round.
        site.models(PROTOCOLS[self._roster.current.policy.protocol].arithmetic(Binary(1.0)))
        self._site = site
        if lacks is not None:
            self._lacks = set(lacks)

    async def start(self, call: Call) -> pb.StartReply:
        consortium, site = self._roster.current, self._site
        ticket = messages.verify(consortium, pb.Ticket, call.request)
        if ticket.querier != call.caller.name or self._name not in ticket.answerers:
            raise Refused("this ticket is for other parties")
        self._check_querier(ticket.querier)
        terms, task = Terms.check(consortium, ticket), consortium.task
        if ticket.price != terms.price or tuple(ticket.labels) != task.labels:
            raise Refused("this ticket's price or labels are not what the consortium agreed")
        site.check(terms, consortium)
        lacks = messages.read_lacks(self._name, terms.kind.lacked(task, self._lacks), terms, task)
        models = [] if terms.public_queries else await self._models(site, terms)
        stacks = [Shape(each.architecture, len(each), each.short_signs) for each in site.ensembles if models]
        vote = terms.protocol.plan(stacks, terms.queries, terms.mechanism)
        shapes = messages.declare(stacks) or [
            pb.Shape(teachers=sum(map(len, terms.kind.voting(site.teachers))))
        ]
        guardian = self.directory.guardian()
        await guardian.ready(_GUARDIAN_SECONDS)
        await self.reconciler.sync()
        self.rounds.make_room(ticket.querier)
        budgets = consortium.policy.budget, consortium.allowance_of(ticket.querier)
        if refusal := self._past_the_cap(consortium, ticket):
            # Where its own charges are the cause, that is the plainer thing to say.
            budgets[0].check("this answerer", self._ledger.spent(), terms.price)
            raise BudgetExceeded(refusal)
        self._ledger.reserve(
            ticket.round, ticket.querier, terms.price, *budgets, **messages.summarise(ticket)
        )
        self.reconciler.starting.add(ticket.round)
        try:
            joined = await guardian.call(
                "Join", pb.JoinRequest(shapes=shapes, lacks=lacks, confirms=True), round_id=ticket.round
            )
        finally:
            self.reconciler.starting.discard(ticket.round)
        side = terms.protocol.answerer(
            vote, call.request.body, joined.seed, models, partial(self._dealt, ticket.round)
        )
        state = _AnswererRound(
            ticket, terms, site, lacks, vote, side, np.zeros(terms.counts_shape, terms.words.dtype)
        )
        self.rounds.add(ticket.round, ticket.querier, state)
        if terms.shared_noise:
            self.contributor.draw_ahead(ticket, terms)
        return pb.StartReply(shapes=shapes, hand_over_seed=state.hand_over_seed, lacks=lacks)

    async def _models(self, site: _SiteTeachers, terms: Terms) -> list[FixedPoint]:
        try:
            return await asyncio.to_thread(site.models, terms.protocol.arithmetic(terms.mechanism))
        except InputError:
            # Its own words would tell the querier how large the teachers' values are.
            raise Refused(
                "this site's teachers do not fit this protocol; its log says why at a restart"
            ) from None

    def _dealt(self, round_id: str, chunk: int) -> AbstractAsyncContextManager[Channel]:
        return self.directory.guardian().stream("Deal", round_id, chunk)

    def _past_the_cap(self, consortium: Consortium, ticket: pb.Ticket) -> str | None:
        """By its own copy of everyone's charges, and the rounds that it is in."""
        tickets = [state.ticket for _, state in self.rounds.items()]
        unresolved = self._ledger.unresolved()
        tickets += [each for each, _ in self._handed_over.values() if each.round in unresolved]
        under_way = [planned(consortium, each.price, each.answerers) for each in tickets]
        voters = list(ticket.answerers)
        return self.reconciler.losses.refusals(consortium, ticket.price, voters, under_way).get(self._name)

    def _check_querier(self, querier: str) -> None:
        if querier in self._cheats:
            raise Refused(
                f"{querier} failed a check against cheating, so {self._name} refuses it until its own restart"
            )
        if self._admit:
            self._admit(querier)

    def _check_still_allowed(self, ticket: pb.Ticket, site: _SiteTeachers) -> None:
        """What let the round start must hold until it is charged."""
        self._check_querier(ticket.querier)
        if site is not self._site:
            raise Refused(f"{self._name}'s teachers were replaced during the round; ask again")
        consortium = self._roster.current
        if ticket.consortium != consortium.fingerprint:
            messages.check_still_allowed(consortium, ticket)
            site.check(Terms.of(ticket), consortium)
            # The ledger already counts this round's reservation.
            others = self._ledger.spent() - Fraction(ticket.price)
            consortium.policy.budget.check("this answerer", others, ticket.price)

    def _round(self, call: Call) -> _AnswererRound:
        state = self.rounds.get(call.round_id, call.caller.name)
        self._check_still_allowed(state.ticket, state.site)
        return state

    def _withdrawn(self, handed_over: list[str]) -> dict[str, str]:
        self._handed_over = {r: self._handed_over[r] for r in handed_over if r in self._handed_over}
        # After a restart, nothing says that these teachers are the ones that voted.
        found = {round_id: "" for round_id in handed_over if round_id not in self._handed_over}
        for round_id, (ticket, site) in self._handed_over.items():
            try:
                self._check_still_allowed(ticket, site)
            except CapcError as error:
                found[round_id] = str(error)
        return found

    async def _confirm_before_charge(self, round_id: str) -> None:
        """The guardian waits for a Sync before it charges. If this one fails, the regular one serves."""
        with suppress(Exception):
            patience = IDLE_SECONDS / self._deadline
            await self.directory.guardian().call("Closing", round_id=round_id, patience=patience)
            await self.reconciler.sync()

    async def set_up(self, call: Call) -> None:
        state = self._round(call)
        state.once.take("the set-up")
        try:
            await state.side.set_up(call.channel)
        except CheckFailed as error:
            self._cheats.add(call.caller.name)
            log.error(f"{call.caller.name} cheated in a set-up, and is refused from now on: {error}")
            raise ProtocolError(str(error)) from None

    async def weights(self, call: Call) -> None:
        state = self._round(call)
        block = state.vote.block(call.chunk)
        state.once.take(f"block {block.index} of the weights")
        await state.side.send_weights(block, call.channel)

    async def vote(self, call: Call) -> None:
        state = self._round(call)
        chunk = state.vote.chunk(call.chunk)
        state.once.take(f"chunk {chunk.index}")
        add_ballots(state.counts, chunk, await state.side.answer(chunk, call.channel))
        state.steps_done += 1

    async def show(self, call: Call) -> pb.Empty:
        state = self._round(call)
        task = state.site.task
        if not state.terms.public_queries:
            raise ProtocolError("this round's queries are not public")
        state.once.take("the queries")
        kind = state.terms.kind
        x = await call.channel.receive((state.terms.queries, kind.query_width(task)), kind.query_type)
        await call.channel.finish()
        batches = kind.contribution(state.site.teachers, x, task.input_bound)
        counts = np.zeros_like(state.counts)
        # In slices, so that an abandoned round stops, and a long one holds no thread from the others.
        while done := await asyncio.to_thread(_for_a_slice, batches):
            counts, _ = done
            self._round(call)
        state.counts += counts.astype(kind.words.dtype)
        state.steps_done += 1
        return pb.Empty()

    async def finish(self, call: Call) -> pb.FinishReply:
        state = self._round(call)
        if state.steps_done != (1 if state.terms.public_queries else len(state.vote.chunks)):
            raise ProtocolError("the vote is not complete")
        self.rounds.drop(call.round_id)
        state.counts[state.lacks] = 0
        share = state.counts + hand_over_mask(state.hand_over_seed, state.counts.shape, state.counts.dtype)
        self._handed_over[call.round_id] = state.ticket, state.site
        if state.terms.shared_noise:
            sent = await self.contributor.hold(state.ticket, share, state.terms.words)
        else:
            self._ledger.hand_over(call.round_id)
            async with self.directory.guardian().stream("HandOver", call.round_id) as channel:
                state.terms.words.send(channel, share)
            sent = channel.sent
        waiting = asyncio.create_task(self._confirm_before_charge(call.round_id))
        self._waiting.add(waiting)
        waiting.add_done_callback(self._waiting.discard)
        return pb.FinishReply(dealer_bytes=state.side.guardian_bytes + sent)

    async def settle(self, call: Call) -> pb.Empty:
        await self.reconciler.sync()
        return pb.Empty()

    async def hello(self, call: Call) -> pb.HelloReply:
        return messages.hello(self._roster.current, spent={self._name: round_up(self._ledger.spent())})
