"""The pairwise protocol's transfers and operations, and what each side can see."""

import contextlib

import numpy as np
import pytest
from harness import FALSE_ALARM, pipes, together
from scipy.stats import chisquare
from two_parties import ideal_base_transfers, two_parties

from capc.errors import ProtocolError
from capc.mpc.pairwise import base_ot, ferret, iknp
from capc.mpc.pairwise.party import Precision
from capc.mpc.prg import Prg
from capc.mpc.ring import signed


async def finished(step, link):
    result = await step
    await link.finish()
    return result


def both(first, second, tamper=None):
    left, right = pipes()
    left.tamper = tamper
    return together(finished(first(left), left), finished(second(right), right))


def test_base_transfers_give_the_chosen_keys_and_fresh_ones(rng):
    choices = rng.integers(0, 2, 128, np.uint8)
    runs = [
        both(lambda link: base_ot.send(link, b"s"), lambda link: base_ot.receive(link, b"s", choices))
        for _ in "ab"
    ]
    for keys, chosen in runs:
        assert np.array_equal(chosen, np.array(keys)[choices, np.arange(128)])
    assert len(np.unique([keys for keys, _ in runs])) == 2 * 2 * 128 * 2


@pytest.mark.parametrize(("liar", "message"), [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)])
def test_a_base_transfer_that_was_tampered_with_fails(rng, liar, message):
    choices = np.ones(128, np.uint8)
    steps = [lambda link: base_ot.send(link, b"s"), lambda link: base_ot.receive(link, b"s", choices)]
    with pytest.raises(ProtocolError):
        both(
            steps[liar],
            steps[1 - liar],
            lambda at, array: array ^ array.dtype.type(2) if at == message else array,
        )


def test_the_shift_is_in_the_group_even_if_the_library_lets_another_point_through(monkeypatch):
    """Half of all hashes are points, and one in eight of those is in the group."""
    sodium, in_group = base_ot.sodium, base_ot.sodium.crypto_core_ed25519_is_valid_point

    def on_the_curve(point):
        with contextlib.suppress(RuntimeError):
            return bool(sodium.crypto_core_ed25519_add(point, point))

    monkeypatch.setattr(sodium, "crypto_core_ed25519_is_valid_point", on_the_curve)
    assert all(in_group(base_ot._hash_to_point(b"s", bytes([seed]))) for seed in range(30))


def extension():
    with ideal_base_transfers():
        return both(lambda link: iknp.Receiver.start(link, b"s"), lambda link: iknp.Sender.start(link, b"s"))


def test_extended_blocks_differ_by_delta_and_never_repeat(rng):
    (receiver, sender), seen = extension(), []
    for lane in (0, 0, 1):
        choices = rng.integers(0, 2**64, 5, np.uint64)
        own, theirs = both(
            lambda link: receiver.extend(link, lane, choices),  # noqa: B023
            lambda link: sender.extend(link, lane, 5),  # noqa: B023
        )
        bits = np.unpackbits(choices.view(np.uint8), bitorder="little")
        assert np.array_equal(own ^ theirs, bits[:, None] * sender.delta)
        seen.append(own)
    assert len(np.unique(seen)) == 3 * 320 * 2
    assert not np.array_equal(sender.delta, extension()[1].delta)


def test_a_row_with_two_choices_fails_the_check():
    """It would tell the cheat 64 bits of Δ. The check lets that pass once in 2^63 times."""
    receiver, sender = extension()

    def split_choice(at, array):
        array = array.copy()
        array[0, :64] ^= array.dtype.type(at == 0)
        return array

    with pytest.raises(ProtocolError, match="consistency check"):
        both(
            lambda link: receiver.extend(link, 0, np.zeros(2, np.uint64)),
            lambda link: sender.extend(link, 0, 2),
            split_choice,
        )


def test_the_check_tells_nothing_of_the_choices_and_has_a_fresh_seed():
    (receiver, sender), parities, seeds = extension(), [], set()
    for _ in range(8):
        left, right = pipes()
        together(finished(receiver.extend(left, 0, np.zeros(2, np.uint64)), left), sender.extend(right, 0, 2))
        parities.append(np.unpackbits(left.said[1][-1]))
        seeds.add(right.said[0].tobytes())
    assert len(seeds) == 8
    assert chisquare(np.bincount(np.ravel(parities), minlength=2)).pvalue > FALSE_ALARM


def test_silent_transfers_stay_right_and_fresh_past_two_refills(rng):
    delta, bits = iknp.new_delta(), rng.integers(0, 2, ferret.START, np.uint8)
    blocks = rng.integers(0, 2**64, (ferret.START, 2), np.uint64)
    receiver = ferret.SilentReceiver(blocks ^ bits[:, None] * delta, Prg(bytes(16)), bits)
    sender, seen, stocks = ferret.SilentSender(blocks, Prg(bytes(16)), delta), [], set()
    for count in (1, 700_000, 100_000, 900_000):
        pads, (choices, chosen) = both(
            lambda link: sender.take(link, count, 4),  # noqa: B023
            lambda link: receiver.take(link, count, 4),  # noqa: B023
        )
        assert np.array_equal(chosen, pads[choices, np.arange(count)])
        seen.append(pads[:, :50_000].copy().view(np.uint64).ravel())
        stocks.add(sender._blocks[:4].tobytes())
    assert len(stocks) == 3
    assert chisquare(np.bincount(choices)).pvalue > FALSE_ALARM
    assert len(np.unique(np.concatenate(seen))) == sum(map(len, seen))


def test_each_level_of_each_tree_spends_a_block_of_its_own(rng, monkeypatch):
    spent, firsts, grow = [], [], ferret.kernels.grow

    def watch(keys, first, delta, used, stock, width):
        spent.append(used.copy()), firsts.append(first)
        assert not np.isin(used, stock).any()
        return grow(keys, first, delta, used, stock, width)

    monkeypatch.setattr(ferret.kernels, "grow", watch)
    for _ in "ab":
        blocks = rng.integers(0, 2**64, (ferret.START, 2), np.uint64)
        sender = ferret.SilentSender(blocks, Prg(bytes(16)), iknp.new_delta())
        together(*(sender.take(pipes()[0], 1000) for _ in range(3)))
    assert all(len(np.unique(each)) == np.size(each) for each in (spent, firsts))


EDGES = np.array([0, 1, -1, 2, 255, 256, 2**14, 2**26, -(2**26), 2**27 - 2**15, -(2**27) + 2**15])


def values(rng, bound=2**26):
    return np.concatenate(
        [EDGES[np.abs(EDGES) < bound], rng.integers(-bound, bound, 500), rng.integers(-(2**15), 2**15, 500)]
    )


@pytest.mark.parametrize("bits", [14, 20, 28])
def test_a_sign_errs_only_by_calling_a_small_value_negative(rng, bits):
    x = values(rng, 2**27 - 2**14)
    run = two_parties(lambda party, share: party.positive(share), x, rng, Precision(positive=bits))
    found, doubtful = signed(run.querier + run.answerer), (x > 0) & (x < 2 ** (28 - bits))
    assert np.isin(found, (0, 1)).all() and np.array_equal(found[~doubtful], (x > 0)[~doubtful])
    assert bits == 28 or not found[doubtful].all()


@pytest.mark.parametrize(("name", "width"), [("rectify", 28), ("relu", 48), ("mask", 48)])
def test_rectifying_and_widening_are_exact(rng, name, width):
    x = values(rng)
    run = two_parties(lambda party, share: getattr(party, name)(share), x, rng)
    assert np.array_equal(signed(run.querier + run.answerer, width), x if name == "mask" else x.clip(0))


def test_products_broadcast(rng):
    x = rng.integers(-(2**13), 2**13, (3, 50))
    run = two_parties(lambda party, share: party.multiply(share[:1], share[1:]), x, rng)
    assert np.array_equal(signed(run.querier + run.answerer), x[:1] * x[1:])


@pytest.mark.parametrize("size", [1, 2, 5, 64])
def test_one_hot(rng, size):
    index = rng.integers(0, size, (3, 7))
    run = two_parties(lambda party, share: party.one_hot(share, size), index, rng)
    assert np.array_equal(signed(run.querier + run.answerer), np.equal.outer(np.arange(size), index))


OPERATIONS = {
    "positive": lambda party, share: party.positive(share),
    "relu": lambda party, share: party.relu(share),
    "multiply": lambda party, share: party.multiply(share[:512], share[:512]),
    "one-hot": lambda party, share: party.one_hot(share, 4),
}


class Zeros:
    """In place of the shares' generator, so that nothing but the protocol hides them."""

    def __init__(self, rng):
        self.normal = rng.normal

    def integers(self, low, high, shape, dtype):
        return np.zeros(shape, dtype)


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_message_and_share_looks_uniform_whatever_the_secret(rng, name):
    run = two_parties(OPERATIONS[name], np.full(1 << 13, 5), Zeros(rng))
    seen = [*run.link.said, *run.link.heard, run.querier.astype(np.uint8)]
    long = [np.ravel(each).view(np.uint8)[:-8] for each in seen if each.nbytes >= 512]
    assert len(long) > 4
    for message in long:
        assert chisquare(np.bincount(message % 16, minlength=16)).pvalue > FALSE_ALARM / len(long)


def test_the_queriers_share_of_a_carry_is_a_fresh_bit(rng):
    run = two_parties(lambda party, share: party._sign(share.words, 28), np.full(1 << 12, 5), Zeros(rng))
    assert chisquare(np.bincount(run.querier, minlength=2)).pvalue > FALSE_ALARM


def test_one_hot_hides_its_vectors_under_whole_pads_and_fresh_nonces(rng, monkeypatch):
    calls, stretch = [], ferret.kernels.stretch
    monkeypatch.setattr(ferret.kernels, "stretch", lambda *given: calls.append(given) or stretch(*given))
    two_parties(OPERATIONS["one-hot"], np.zeros(64, int), rng)
    assert all(len(np.unique(keys.view(np.uint32))) > 250 for keys, *_ in calls) and len(calls) == 6
    assert len({nonce for _, nonce, *_ in calls}) == 2
