"""Run the real roles inside the test's own process, where a test can watch and tamper."""

import asyncio
import itertools
import math
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from capc.models import inference
from capc.models.ensemble import Ensemble
from capc.models.fixed_point import compile_ensemble, input_scale
from capc.mpc.channel import Channel
from capc.mpc.correlations import FromDealer
from capc.mpc.dealer import Dealer
from capc.mpc.party import AnswererParty, QuerierParty
from capc.mpc.prg import Prg, new_seed
from capc.mpc.ring import ONE, signed
from capc.mpc.shared import Shared
from capc.mpc.short import ShortAnswerer, ShortDealer, ShortQuerier
from capc.net.client import Peer
from capc.net.consortium import Consortium, Member, Policy, Task
from capc.net.identity import Identity
from capc.net.roster import Roster
from capc.privacy.ledger import AnswererLedger, GuardianLedger, QuerierLedger
from capc.roles.answerer import Answerer
from capc.roles.guardian import Guardian
from capc.roles.hosting import hosting
from capc.roles.protocols import PROTOCOLS
from capc.roles.querier import Querier
from capc.roles.vote import Shape, Vote

FALSE_ALARM = 1e-6
"""How often correct code fails any one statistical assertion."""


class Pipe(Channel):
    """A channel in memory that keeps what passes. `tamper(index, array)` may replace what is sent."""

    def __init__(self):
        super().__init__()
        self.frames, self.said, self.heard = asyncio.Queue(), [], []
        self.other = self.tamper = None

    def send(self, array):
        self.said.append(self.tamper(len(self.said), array) if self.tamper else array.copy())
        super().send(self.said[-1])

    async def receive(self, shape, dtype):
        self.heard.append(await super().receive(shape, dtype))
        return self.heard[-1]

    async def write_frame(self, parts):
        self.other.frames.put_nowait(memoryview(b"".join(parts)))

    async def read_frame(self):
        return await self.frames.get()


def pipes():
    left, right = Pipe(), Pipe()
    left.other, right.other = right, left
    return left, right


class KeepingPrg(Prg):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.drawn = []

    def draw(self, shape, dtype):
        words = super().draw(shape, dtype)
        self.drawn.append(words.copy())
        return words


def together(*steps):
    async def gather():
        return await asyncio.gather(*steps)

    return asyncio.run(gather())


def share_out(values, rng):
    """Random shares for the querier, the answerer and the dealer."""
    first, second = rng.integers(0, 2**32, (2, *values.shape), np.uint32)
    return first, values.astype(np.uint32) - first - second, second


def three_parties(operation, shares, tamper=None, widths=None):
    """Run `operation(party, share)` in each role. Gives the results, and all that each role saw."""
    (q_link, a_link), (g_out, a_in) = pipes(), pipes()
    q_link.tamper = tamper
    q_seed, a_seed = new_seed(), new_seed()
    q_prg, a_prg = KeepingPrg(q_seed), KeepingPrg(a_seed)

    async def play(party, share, link, starts=True):
        if not starts:
            await link._refill()  # as in a chunk, where the answerer first waits for the input
        result = await operation(party, Shared(share, party.leads))
        await link.finish()
        return result.words if isinstance(result, Shared) else result

    short = (partial(role, widths=widths) for role in (ShortQuerier, ShortAnswerer, ShortDealer))
    asking, answering, dealing = short if widths else (QuerierParty, AnswererParty, Dealer)
    querier, answerer, dealer = together(
        play(asking(q_link, FromDealer(q_prg, None)), shares[0], q_link),
        play(answering(a_link, FromDealer(a_prg, a_in)), shares[1], a_link, starts=False),
        play(dealing(Prg(q_seed), Prg(a_seed), g_out), shares[2], g_out),
    )
    return SimpleNamespace(
        querier=querier,
        answerer=answerer,
        dealer=dealer,
        link=q_link,
        querier_view=q_prg.drawn + q_link.heard,
        answerer_view=a_prg.drawn + a_link.heard + a_in.heard,
        dealer_view=g_out.heard,
        bytes=q_link.sent + a_link.sent + g_out.sent,
    )


def one_chunk(ensemble, x, mechanism, tamper=None, input_bound=4.0, seeds=None, count_bits=0):
    """A vote that fits in one chunk. Gives both shares of each teacher's ballot, and the querier's link."""
    protocol = PROTOCOLS["dealer"]
    models = [compile_ensemble(ensemble, input_bound, protocol.arithmetic(mechanism))]
    vote = Vote([Shape(ensemble.architecture, len(ensemble), ensemble.short_signs)], len(x), mechanism)
    (chunk,) = (replace(each, count_bits=count_bits) for each in vote.chunks)
    (sender, receiver), (q_link, a_link), (g_out, a_in) = pipes(), pipes(), pipes()
    guardian = protocol.guardian()
    guardian.querier_seed, guardian.answerer_seed = seeds or (new_seed(), new_seed())
    asking = protocol.querier(vote, b"", guardian.querier_seed)
    answering = protocol.answerer(vote, b"", guardian.answerer_seed, models, lambda index: nullcontext(a_in))
    _, weights = together(
        answering.send_weights(chunk.block, sender), asking.receive_weights(chunk.block, receiver)
    )
    q_link.tamper = tamper
    querier, answerer, _ = together(
        asking.ask(chunk, q_link, weights, x * input_scale(input_bound)),
        answering.answer(chunk, a_link),
        guardian.deal(vote, chunk, g_out),
    )
    return SimpleNamespace(querier=querier, answerer=answerer, link=q_link, scale=models[0].scale)


@contextmanager
def watch_logits():
    """Gives a function that adds up the roles' shares of one chunk's logits. No message ever opens them."""
    shares, logits = [], inference.logits

    async def keep(*arguments):
        shares.append(await logits(*arguments))
        return shares[-1]

    with patch.object(inference, "logits", keep):
        yield lambda: signed(sum(share.words for share in shares)).transpose(1, 2, 0) / ONE


def random_teachers(rng, count, sizes):
    return Ensemble.dense(
        [
            (rng.normal(size=(count, out, inner)) / math.sqrt(inner), rng.normal(size=(count, out)) / 4)
            for inner, out in itertools.pairwise(sizes)
        ]
    )


class Cluster:
    """A guardian g and answerers a0, a1, ... on loopback with TLS, and the queriers q and rival."""

    def __init__(self, folder, teachers, policy, watch, relayed, lacks, deadline):
        self.folder, self.watch, self.relayed, self.lacks = folder, watch, relayed, lacks
        self.teachers, self.deadline = {f"a{i}": own for i, own in enumerate(teachers)}, deadline
        roles = {"g": "guardian", "q": "querier", "rival": "querier"} | dict.fromkeys(
            self.teachers, "answerer"
        )
        self.identities = {name: Identity.create() for name in roles}
        self.file, self.ledgers, self.parties, self.running = folder / "consortium.json", {}, {}, {}
        self.records = {}
        self.queriers, shape = [], teachers[0].architecture
        self.consortium = Consortium(
            members=[
                Member(name=n, roles=[roles[n]], certificate=self.identities[n].certificate) for n in roles
            ],
            task=Task(input_shape=shape.input_shape, input_bound=4, labels=map(str, range(shape.outputs))),
            policy=policy,
        )

    def agree(self, name=None, **changes):
        """Change a member, add one, or with no changes remove it. Every party reads the same file."""
        members = {m.name: m.model_dump() for m in self.consortium.members}
        if changes:
            members[name] = members.get(name, {"name": name}) | changes
        elif name:
            del members[name]
        self.consortium = Consortium(**self.consortium.model_dump() | {"members": list(members.values())})
        (draft := self.folder / "draft").write_text(self.consortium.to_json())
        draft.replace(self.file)

    def decide(self, **changes):
        """Change the policy."""
        policy = Policy(**self.consortium.policy.model_dump() | changes)
        self.consortium = self.consortium.model_copy(update={"policy": policy})
        self.agree()

    async def join(self, name, teachers):
        self.teachers[name] = teachers
        self.rekey(name, roles=["answerer"])
        await self.start(name)

    def rekey(self, name, days=1, **changes):
        self.identities[name] = Identity.create(days)
        self.agree(name, certificate=self.identities[name].certificate, **changes)

    async def start(self, name):
        kind = GuardianLedger if name == "g" else AnswererLedger
        ledger = self.ledgers[name] = kind(self.folder / f"{name}.sqlite", create=True)
        given = self.identities[name], Roster(self.file)
        if name == "g":
            role = Guardian(*given, ledger)
        else:
            held = [self.teachers[name], *self.records.get(name, ())]
            role = Answerer(*given, ledger, held, lacks=self.lacks.get(name, ()), deadline=self.deadline)
        role.routes = self.watch(name, role.routes)
        self.parties[name], self.running[name] = role, AsyncExitStack()
        self.running[name].callback(ledger.close)
        relayed = self.relayed and name != "g"
        port = await self.running[name].enter_async_context(
            hosting(role, *given, None if relayed else "127.0.0.1:0")
        )
        self.agree(name, address=None if relayed else f"127.0.0.1:{port}")

    async def stop(self, name):
        await self.running.pop(name).aclose()

    def connect(self, name="q", *, resuming=False):
        ledger = self.ledgers[name] = (
            QuerierLedger(self.folder / f"{name}.sqlite", create=True) if resuming else None
        )
        self.queriers.append(
            Querier(self.identities[name], Roster(self.file), ledger, deadline=self.deadline)
        )
        return self.queriers[-1]

    def dial(self, caller, name):
        identity = self.identities.get(caller) or Identity.create()
        return Peer(identity, self.consortium.named(name), self.parties[name].service)

    async def spent(self):
        """Each answerer's total, once they have compared ledgers: as the guardian has it, and as it has."""
        names = [name for name in self.teachers if name in self.running]
        for name in names * 2:
            await self.parties[name].reconciler.sync()
        return [(self.ledgers["g"].spent(name), self.ledgers[name].spent()) for name in names]


@asynccontextmanager
async def cluster(
    folder,
    teachers,
    epsilon=math.inf,
    watch=lambda name, routes: routes,
    relayed=False,
    lacks=None,
    deadline=60,
    records=(),
    **policy,
):
    policy = Policy(epsilon=epsilon, delta=1e-5, **policy)
    parties = Cluster(folder, teachers, policy, watch, relayed, lacks or {}, deadline)
    parties.records = {name: [own] for name, own in zip(parties.teachers, records, strict=False)}
    parties.agree()
    try:
        for name in ("g", *parties.teachers):
            await parties.start(name)
        parties.querier = parties.connect()
        yield parties
    finally:
        for querier in parties.queriers:
            await querier.close()
        for name in sorted(parties.running):
            await parties.stop(name)
