"""Every ballot against an oracle written from its definition, in the clear and under secret sharing."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from harness import share_out, three_parties
from hypothesis import given, settings
from hypothesis import strategies as st

from capc import Binary, ClippedBinary, GNMax, InputError, LNMax, Powerset
from capc.mpc import kernels
from capc.mpc.party import QuerierParty
from capc.mpc.ring import ONE, signed
from capc.roles.kinds.labels import clear_ballots

CASES = [
    (Binary(1), 3),
    (ClippedBinary(1, tau=1.3), 5),
    (ClippedBinary(1, tau=0.5), 1),
    (ClippedBinary(1, tau=1.8), 20),
    (ClippedBinary(1, tau=2, clip="top"), 6),
    (ClippedBinary(1, tau=3, clip="top"), 11),
    (Powerset(1), 1),
    (Powerset(1), 5),
    (Powerset(1, tau=1), 4),
    (Powerset(1, tau=2), 7),
    (Powerset(1, tau=3), 20),
    (GNMax(1), 2),
    (GNMax(1), 7),
    (LNMax(1), 10),
]
IDS = [f"{mechanism.name}-{labels}" for mechanism, labels in CASES]
SAFE = [
    pytest.param(*case, id=name)
    for case, name in zip(CASES, IDS, strict=True)
    if not case[0].trusts_querier(case[1])
]


def oracle(mechanism, logits):
    """One teacher's ballot on one query."""
    order = sorted(range(len(logits)), key=lambda label: (-logits[label], label))
    if mechanism.single_label:
        return [int(label == order[0]) for label in range(len(logits))]
    capped = isinstance(mechanism, Powerset) or getattr(mechanism, "clip", "") == "top"
    kept = order[: int(mechanism.tau)] if capped and mechanism.tau else order
    bits = [int(label in kept and logit > 0) for label, logit in enumerate(logits)]
    if isinstance(mechanism, Powerset):
        return (mechanism.classes(len(logits)) == bits).all(1).astype(int).tolist()
    if isinstance(mechanism, ClippedBinary) and not capped:
        return [bit and math.floor(1024 * min(1, mechanism.tau / math.sqrt(sum(bits)))) for bit in bits]
    return bits


def secure_ballots(mechanism, words, rng, tamper=None):
    run = three_parties(mechanism.ballot, share_out(words, rng), tamper)
    assert not (run.dealer % 2**28).any()
    return signed(run.querier + run.answerer), run


@pytest.mark.parametrize(("mechanism", "labels"), CASES, ids=IDS)
def test_both_engines_give_the_defined_ballot(mechanism, labels, rng):
    # Few distinct values, so that ties and zeros are common; and from no positives to all.
    words = (rng.integers(-3, 4, (labels, 3, 50)) + rng.integers(-4, 5, 50)) * rng.choice([1, 2**23], 50)
    expected = np.apply_along_axis(lambda logits: oracle(mechanism, logits), 0, words)
    assert np.array_equal(clear_ballots(mechanism, words.transpose(1, 2, 0) / ONE), expected)
    assert np.array_equal(secure_ballots(mechanism, words, rng)[0], expected)


def assert_within_sensitivity(mechanism, labels, ballots):
    flat = np.unique(ballots.reshape(len(ballots), -1), axis=1).astype(float)
    norms = (flat**2).sum(0)
    assert flat.min() >= 0 and flat.max() <= mechanism.vote_size
    assert (norms[:, None] + norms - 2 * flat.T @ flat).max() <= mechanism.squared_sensitivity(labels)


@settings(max_examples=40)
@given(st.integers(1, 10), st.floats(0.05, 4), st.sampled_from(["l2", "top"]))
def test_no_two_clipped_ballots_beat_the_sensitivity(labels, tau, clip):
    mechanism = ClippedBinary(1, tau=tau if clip == "l2" else math.ceil(tau), clip=clip)
    every = np.array(list(itertools.product([-1.0, 1.0], repeat=labels)))
    assert_within_sensitivity(mechanism, labels, clear_ballots(mechanism, every[None]))


@pytest.mark.parametrize(("mechanism", "labels"), CASES, ids=IDS)
def test_overflow_beats_no_sensitivity(mechanism, labels, rng):
    """Logits from all over the ring, where differences wrap and comparisons go round in circles."""
    words = rng.integers(-(2**27), 2**27, (labels, 2, 150))
    words[:, 1] = np.abs(words[:, 1]) * rng.choice([1, 1, 1, -1], (labels, 150))
    assert_within_sensitivity(mechanism, labels, secure_ballots(mechanism, words, rng)[0])


@pytest.mark.parametrize(("mechanism", "labels"), SAFE)
def test_a_lying_querier_beats_no_sensitivity(mechanism, labels, rng, monkeypatch):
    """The liar computes on with what it really sent, which is the share that the proof credits it with."""
    words = rng.integers(-ONE, ONE, (labels, 2, 20))
    honest, run = secure_ballots(mechanism, words, rng)
    exchange, opening = QuerierParty._exchange, QuerierParty._open
    ballots, steps = [honest], []

    def lie(array):
        steps.append(None)
        return (
            array ^ rng.integers(0, 2**32, array.shape).astype(array.dtype)
            if len(steps) - 1 == target
            else array
        )

    monkeypatch.setattr(QuerierParty, "_exchange", lambda self, mine: exchange(self, lie(mine)))
    monkeypatch.setattr(
        QuerierParty, "_open", lambda self, *xs: opening(self, *(x.holding(lie(x.words)) for x in xs))
    )
    for target in range(len(run.link.said)):  # noqa: B007
        steps.clear()
        ballots.append(secure_ballots(mechanism, words, rng)[0])
        assert len(steps) == len(run.link.said)
    assert sum(not np.array_equal(moved, honest) for moved in ballots) > len(ballots) / 3
    assert_within_sensitivity(mechanism, labels, np.concatenate(ballots, 1))


def test_the_mark_of_trust_is_needed(rng):
    mechanism, words = ClippedBinary(1, tau=1.8), rng.integers(-ONE, ONE, (20, 1, 64))
    last = len(secure_ballots(mechanism, words, rng)[1].link.said) - 1

    def lie(index, array):
        return kernels.pack(kernels.unpack(array) + 5000) if index == last else array.copy()

    assert mechanism.trusts_querier(20)
    assert np.abs(secure_ballots(mechanism, words, rng, lie)[0]).max() > mechanism.vote_size


def test_sensitivities():
    assert ClippedBinary(7, tau=1.5).rho(20) == Fraction(9, 2) / 49
    assert ClippedBinary(7, tau=4).rho(20) == Binary(7).rho(20) == Fraction(20, 49)
    assert Powerset(7, tau=3).rho(20) == GNMax(7).rho(10) == LNMax(7).rho(10) == Fraction(1, 49)
    assert LNMax(gamma=0.05) == LNMax(20)


def test_powerset_classes():
    classes = Powerset(1, tau=3).classes(20)
    assert len(np.unique(classes, axis=0)) == len(classes) == 1351 and classes.sum(1).max() == 3
    for mechanism, labels in ((Powerset(1), 13), (Powerset(1), 10**9), (Powerset(1, tau=4), 20)):
        with pytest.raises(InputError, match="more than 4,096 classes"):
            mechanism.price(labels, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Binary(1, threshold=-1),
        lambda: Binary(1, release="votes"),
        lambda: ClippedBinary(1, tau=math.nan),
        lambda: ClippedBinary(1, tau=1.5, clip="top"),
        lambda: Powerset(1, tau=0),
        lambda: LNMax(),
        lambda: LNMax(1, gamma=1),
        lambda: GNMax(1).price(1, 1),
    ],
)
def test_bad_parameters(make):
    with pytest.raises(InputError):
        make()
