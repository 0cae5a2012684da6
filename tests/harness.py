"""Run the real roles inside the test's own process, where a test can watch and tamper."""

import asyncio
import itertools
import math
from contextlib import asynccontextmanager, contextmanager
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
from capc.net.client import Peer
from capc.net.consortium import Consortium, Member, Policy, Task
from capc.net.identity import Identity
from capc.net.server import serve
from capc.privacy.ledger import AnswererLedger, GuardianLedger
from capc.roles.answerer import Answerer
from capc.roles.guardian import Guardian
from capc.roles.querier import Querier
from capc.roles.vote import Vote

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


def three_parties(operation, shares, tamper=None):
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

    querier, answerer, dealer = together(
        play(QuerierParty(q_link, FromDealer(q_prg, None)), shares[0], q_link),
        play(AnswererParty(a_link, FromDealer(a_prg, a_in)), shares[1], a_link, starts=False),
        play(Dealer(Prg(q_seed), Prg(a_seed), g_out), shares[2], g_out),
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


def one_chunk(ensemble, x, mechanism, tamper=None, input_bound=4.0, seeds=None):
    """A vote that fits in one chunk. Gives both shares of each teacher's ballot, and the querier's link."""
    models = [compile_ensemble(ensemble, input_bound)]
    vote = Vote([(ensemble.architecture, len(ensemble))], len(x), mechanism)
    (chunk,) = vote.chunks
    q_seed, a_seed = seeds or (new_seed(), new_seed())
    sender, receiver = pipes()
    block = chunk.block
    _, weights = together(block.send_weights(sender, models, a_seed), block.receive_weights(receiver))
    (q_link, a_link), (g_out, a_in) = pipes(), pipes()
    q_link.tamper = tamper
    querier, answerer, _ = together(
        vote.ask(chunk, q_link, q_seed, weights, x * input_scale(input_bound)),
        vote.answer(chunk, a_link, a_in, a_seed, block.own_weights(models)),
        vote.deal(chunk, g_out, q_seed, a_seed),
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


@asynccontextmanager
async def cluster(folder, teachers, epsilon=math.inf, watch=lambda name, routes: routes, **policy):
    """A guardian and answerers a0, a1, ... on loopback with TLS, and the queriers q and rival."""
    architecture = teachers[0].architecture
    names = [f"a{i}" for i in range(len(teachers))]
    roles = {"g": "guardian", "q": "querier", "rival": "querier"} | dict.fromkeys(names, "answerer")
    identities = {name: Identity.create() for name in roles}
    consortium = Consortium(
        members=[Member(name=n, roles=[roles[n]], certificate=identities[n].certificate) for n in roles],
        task=Task(
            input_shape=architecture.input_shape, input_bound=4, labels=map(str, range(architecture.outputs))
        ),
        policy=Policy(epsilon=epsilon, delta=1e-5, **policy),
    )
    budget = consortium.policy.budget
    ledgers = {"g": GuardianLedger(folder / "g.sqlite", budget)}
    ledgers |= {name: AnswererLedger(folder / f"{name}.sqlite", budget) for name in names}
    servers, parties = [], {}
    for name, own in zip(["g", *names], [None, *teachers], strict=True):
        arguments = identities[name], consortium, ledgers[name]
        role = parties[name] = Guardian(*arguments) if name == "g" else Answerer(*arguments, [own])
        server, port = await serve(role.service, watch(name, role.routes), *arguments[:2], "127.0.0.1:0")
        servers.append(server)
        consortium = consortium.at({name: f"127.0.0.1:{port}"})

    def dial(caller, name):
        member = next(m for m in consortium.members if m.name == name)
        return Peer(identities.get(caller) or Identity.create(), member, parties[name].service)

    querier = Querier(identities["q"], consortium)
    try:
        yield SimpleNamespace(
            querier=querier,
            consortium=consortium,
            identities=identities,
            ledgers=ledgers,
            parties=parties,
            dial=dial,
        )
    finally:
        await querier.close()
        for server in servers:
            await server.stop(None)
        for ledger in ledgers.values():
            ledger.close()
