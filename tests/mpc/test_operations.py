"""The secure operations against numpy, and what each party sees of them."""

import numpy as np
import pytest
from harness import share_out, three_parties

from capc.mpc import kernels
from capc.mpc.correlations import FromDealer
from capc.mpc.dealer import Dealer
from capc.mpc.ring import signed

OPERATIONS = {
    "positive": lambda party, x: party.positive(x),
    "relu": lambda party, x: party.relu(x),
    "rectify": lambda party, x: party.rectify(x),
    "mask": lambda party, x: party.mask(x),
    "one_hot": lambda party, x: party.one_hot(x, 1),
    "multiply": lambda party, x: party.multiply(x, x),
}


def values_up_to(bits, rng):
    """Every power of two and its neighbours, many times over, and values of every size."""
    edges = (2 ** np.arange(bits)[:, None] + [-1, 0, 1]).ravel()
    spread = rng.integers(0, 2**bits, 50_001) >> rng.integers(0, bits, 50_001)
    sizes = np.concatenate([np.tile([*edges, 2**bits - 1], 100), spread])
    return np.concatenate([sizes, -sizes])


def test_positive(rng):
    x = values_up_to(27, rng)
    run = three_parties(OPERATIONS["positive"], share_out(x, rng))
    assert np.array_equal(signed(run.querier + run.answerer), x > 0)
    assert not run.dealer.any()


def test_rectify(rng):
    x = values_up_to(27, rng)
    run = three_parties(OPERATIONS["rectify"], share_out(x, rng))
    assert np.array_equal(signed(run.querier + run.answerer + run.dealer), x.clip(0))


@pytest.mark.parametrize(
    ("name", "bits", "oracle"), [("relu", 27, lambda x: x.clip(0)), ("mask", 26, np.copy)]
)
def test_masked_results(name, bits, oracle, rng):
    x = values_up_to(bits, rng)
    run = three_parties(OPERATIONS[name], share_out(x, rng))
    assert np.array_equal(signed(run.answerer - run.querier, 48), oracle(x))
    assert np.array_equal(run.querier, run.dealer)


@pytest.mark.parametrize(
    ("name", "bits", "round_trips"), [("relu", 332, 3), ("rectify", 263, 2), ("positive", 207, 2)]
)
def test_the_documented_cost(name, bits, round_trips, rng):
    run = three_parties(OPERATIONS[name], share_out(np.zeros(6400), rng))
    assert (8 * run.bytes / 6400, run.link.round_trips) == (bits, round_trips)


def test_truncation_is_within_one_last_place(rng):
    product = rng.integers(-(2**46), 2**46, (1, 1, 1_000_000))
    first, second = rng.integers(0, 2**63, (2, *product.shape), np.uint64)
    one = np.ones((1, 1, 1), np.uint64)
    total = sum(
        kernels.product(one, share) for share in (first, second, product.view(np.uint64) - first - second)
    )
    assert set(np.unique(signed(total) - (product + 2**19 >> 20))) == {-1, 0, 1}


def bits_of_each_value(array):
    """(bits, values), from any of the layouts in which masks and messages come."""
    if array.shape[1:] == (56,):
        return bits_of_each_value(kernels.unpack(array))[:28]
    bits = np.unpackbits(array.view(np.uint8), bitorder="little").reshape(len(array), -1)
    if array.shape[1:] == (40,):
        words = bits.reshape(-1, 5, 8, 32).transpose(1, 0, 2, 3)
        spare = words[..., 20:]
        rest = [
            (spare[0], spare[3][..., :8]),
            (spare[1], spare[4][..., :8]),
            (spare[2], spare[3][..., 8:], spare[4][..., 8:]),
        ]
        return np.stack([*words[..., :20], *(np.concatenate(v, -1) for v in rest)], 1).reshape(-1, 20).T
    if array.shape[1:] == (64,):
        return bits.reshape(64 * len(array), -1).T
    return bits.reshape(len(array), -1, 64).transpose(1, 0, 2).reshape(-1, 64 * len(array))


def affine_relations(view):
    """How many XORs of the bits that a party sees of one value are the same for all values."""
    rows = np.concatenate([bits_of_each_value(array) for array in view])
    assert rows.shape[1] > len(rows) + 100  # so uniform bits have a relation once in 2^100
    basis, relations = [], 0
    for row in [np.ones(rows.shape[1], np.uint8), *rows]:
        vector = int.from_bytes(np.packbits(row).tobytes())
        for other in basis:
            vector = min(vector, vector ^ other)
        basis += [vector] * bool(vector)
        relations += not vector
    return relations


def constant_shares(secret):
    return [np.full(2048, share % 2**32, np.uint32) for share in (77, secret - 77 - 1234, 1234)]


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("secret", [-5, 0, 2**20])
def test_nothing_that_a_party_sees_is_tied_to_the_secret(name, secret):
    """With one secret for every value, a dropped or reused mask shows as a relation, own masks included."""
    run = three_parties(OPERATIONS[name], constant_shares(secret))
    assert affine_relations(run.querier_view) == affine_relations(run.answerer_view) == 0
    assert not run.dealer_view


def test_that_check_catches_a_dropped_mask(monkeypatch):
    monkeypatch.setattr(FromDealer, "wrap_mask", lambda self, blocks: np.zeros(blocks, np.uint64))
    assert affine_relations(three_parties(OPERATIONS["relu"], constant_shares(0)).querier_view) > 0


def test_that_check_catches_an_unpadded_correction(monkeypatch):
    monkeypatch.setattr(Dealer, "_pads", lambda self, blocks: np.zeros((blocks, 64), np.uint32))
    assert affine_relations(three_parties(OPERATIONS["relu"], constant_shares(0)).answerer_view) > 0
