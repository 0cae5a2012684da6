"""Run the pairwise protocol's two sides in memory, where a test can watch and tamper."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from harness import pipes, random_teachers, together

import capc
from capc.models.fixed_point import compile_ensemble, input_scale
from capc.mpc.pairwise import base_ot
from capc.mpc.pairwise.party import PairwiseAnswerer, PairwiseQuerier, Precision
from capc.mpc.shared import Shared
from capc.roles.protocols import PROTOCOLS, pairwise
from capc.roles.vote import Shape

PAIRWISE = PROTOCOLS["pairwise"]


@contextmanager
def ideal_base_transfers():
    """The real ones take a tenth of a second, and have tests of their own."""

    def keys(session):
        return np.random.default_rng(list(session)).integers(0, 2**64, (2, 128, 2), np.uint64)

    async def send(link, session):
        return tuple(keys(session))

    async def receive(link, session, choices):
        return keys(session)[choices, np.arange(128)]

    with patch.multiple(base_ot, send=send, receive=receive):
        yield


def sides(ensemble, queries, mechanism, tamper=None):
    """Both sides after the set-up. `tamper(index, array)` sees every message of the querier's, in order."""
    models = [compile_ensemble(ensemble, 4.0, PAIRWISE.arithmetic(mechanism))]
    shape = Shape(ensemble.architecture, len(ensemble), ensemble.short_signs)
    vote, counter = PAIRWISE.plan([shape], queries, mechanism), itertools.count()

    def link():
        ours, theirs = pipes()
        ours.tamper = tamper and (lambda _, array: tamper(next(counter), array))
        return ours, theirs

    asking, answering = (
        PAIRWISE.querier(vote, b"ticket", b""),
        PAIRWISE.answerer(vote, b"ticket", b"", models, None),
    )
    ours, theirs = link()
    together(asking.set_up(ours), answering.set_up(theirs))
    return SimpleNamespace(vote=vote, asking=asking, answering=answering, link=link, scale=models[0].scale)


def pairwise_chunk(ensemble, x, mechanism, tamper=None):
    """A vote that fits in one chunk, as `harness.one_chunk` runs it with the dealer."""
    with patch.object(pairwise, "_CHUNKING", pairwise._CHUNKING._replace(values=1 << 20)):
        run = sides(ensemble, len(x), mechanism, tamper)
    (chunk,), (ours, theirs) = run.vote.chunks, run.link()
    run.digests, _ = together(
        run.asking.receive_weights(chunk.block, ours), run.answering.send_weights(chunk.block, theirs)
    )
    run.link, theirs = run.link()
    run.querier, run.answerer = together(
        run.asking.ask(chunk, run.link, run.digests, x * input_scale(4.0)),
        run.answering.answer(chunk, theirs),
    )
    return run


def two_parties(operation, values, rng, precision=None, tamper=None):
    """Run `operation(party, share)` on both sides of random shares of the values."""

    with ideal_base_transfers():
        run = sides(random_teachers(rng, 1, (1, 1, 1)), 1, capc.Binary(1.0))
    (ours, theirs), precision = pipes(), precision or Precision()
    ours.tamper, mine = tamper, rng.integers(0, 2**32, values.shape, np.uint32)

    async def play(party, share, link):
        result = await operation(party, Shared(share, party.leads))
        await link.finish()
        return result.words if isinstance(result, Shared) else result

    querier, answerer = together(
        play(PairwiseQuerier(ours, run.asking._lanes[0], precision), mine, ours),
        play(
            PairwiseAnswerer(theirs, run.answering._lanes[0], precision, None),
            values.astype(np.uint32) - mine,
            theirs,
        ),
    )
    return SimpleNamespace(querier=querier, answerer=answerer, link=ours)
