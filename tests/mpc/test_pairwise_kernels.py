"""Each kernel of the pairwise vote against a plain oracle, on every path that this processor has."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from capc.mpc.kernels import pairwise as kernels
from capc.mpc.kernels.pairwise import DEGREE, DEPTH, LEAVES, STOCK

LARGE = np.uint64(2**52 - 1)


@pytest.fixture(autouse=True, params=kernels.PATHS)
def path(request):
    kernels.use_path(request.param)
    yield
    kernels.use_path(kernels.PATHS[-1])


def words(rng, *shape):
    return rng.integers(0, 2**64, shape, np.uint64)


def aes(key, blocks):
    encrypted = Cipher(algorithms.AES(key.tobytes()), modes.ECB()).encryptor().update(blocks.tobytes())
    return np.frombuffer(encrypted, np.uint64).reshape(-1, 2)


def counters(start, count, nonce=0):
    return np.array([[start + i, nonce] for i in range(count)], np.uint64)


def tweaked_hash(key, blocks):
    inner = aes(key, blocks)
    return aes(key, inner ^ counters(0, len(blocks))) ^ inner


@pytest.mark.parametrize("length", [1, 2, 9, 64, 333])
def test_streams_are_aes_in_counter_mode(rng, length):
    keys = words(rng, 128, 2)
    streams = np.array([aes(key, counters(77, length, 3 + k)).ravel() for k, key in enumerate(keys)])
    assert np.array_equal(kernels.stretch(keys[:11], 3, 77, length), streams[:11, :length])
    assert np.array_equal(kernels.columns(keys, 3, 77, length).T, streams)


def test_subset_parities(rng):
    subsets, matrix = words(rng, 2, 37, 128)
    bits = [np.unpackbits(each.T.copy().view(np.uint8), axis=1).astype(int) for each in (subsets, matrix)]
    assert np.array_equal(kernels.subset_parities(subsets, matrix), bits[0] @ bits[1].T % 2)


def test_pads_are_the_garbling_hash(rng):
    keys, blocks, delta = words(rng, 2, 2), words(rng, 2, LEAVES, 2), words(rng, 2)
    expected = [
        np.concatenate(
            [tweaked_hash(key, group ^ offset)[:, 0] for key, group in zip(keys, blocks, strict=True)]
        )
        for offset in (0 * delta, delta)
    ]
    assert np.array_equal(
        kernels.hash_blocks(keys, blocks.reshape(-1, 2), delta), np.array(expected).astype(np.uint32)
    )


def plain_tree(keys, first, delta, stock):
    """Each level's sum of left nodes, and the leaves after LPN."""
    nodes, sums = np.array([first, first ^ delta]), [first]
    for _ in range(DEPTH - 1):
        mixed = np.column_stack([nodes[:, 0] ^ nodes[:, 1], nodes[:, 0]])
        left = aes(keys[:2], mixed) ^ mixed
        sums.append(np.bitwise_xor.reduce(left))
        nodes = np.concatenate([left, nodes ^ left])
    nodes[:, 0] &= ~np.uint64(1)
    places = aes(keys[2:4], counters(0, LEAVES * 10 // 8)).view(np.uint16).reshape(LEAVES, 10)
    return np.array(sums), nodes ^ np.bitwise_xor.reduce(stock[places], 1)


@pytest.mark.parametrize("width", [0, 1, 4])
def test_trees_give_correlated_transfers(rng, width):
    trees, delta = 3, words(rng, 2) | np.array([1, 0], np.uint64)
    keys, firsts = words(rng, trees, 6), words(rng, trees, 2)
    sender = words(rng, STOCK + trees * DEPTH, 2) & ~np.array([1, 0], np.uint64)
    receiver = sender ^ delta * rng.integers(0, 2, (len(sender), 1), np.uint64)
    sums, pads = kernels.grow(keys, firsts, delta, sender[STOCK:], sender[:STOCK], width)
    choices, chosen = kernels.regrow(keys, sums, receiver[STOCK:], receiver[:STOCK], width)

    levels, leaves = zip(
        *(plain_tree(*each, delta, sender[:STOCK]) for each in zip(keys, firsts, strict=True)), strict=True
    )
    assert np.array_equal(sums, np.concatenate(levels) ^ sender[STOCK:])
    both = np.array([leaves, np.array(leaves) ^ delta])
    if width:
        both = np.array(
            [[tweaked_hash(key[4:], own) for key, own in zip(keys, side, strict=True)] for side in both]
        )
    both = both.reshape(2, -1, 2).view(np.uint32)[:, :, : width or 4]
    assert np.array_equal(pads, both[: len(pads)])
    assert np.array_equal(chosen[0], both[choices, np.arange(len(choices))])
    assert 0.4 < choices.mean() < 0.6


@pytest.mark.parametrize(("shift", "bits"), [(0, 3), (14, 4), (24, 3)])
def test_a_carry(rng, shift, bits):
    count = 2000
    querier, answerer = rng.integers(0, 2**32, (2, count), np.uint32)
    own, other = rng.integers(0, 2, (2, count), np.uint8) * np.uint8(bits == 3)
    choices, fresh = rng.integers(0, 2, 4 * count, np.uint8), rng.integers(0, 2, count, np.uint8)
    pads = rng.integers(0, 2**32, (2, 4 * count), np.uint32)
    flips = kernels.ask_carry(querier, shift, bits, own, choices)
    tables = kernels.answer_carry(answerer, shift, bits, other, flips, pads, fresh)
    read = kernels.read_carry(querier, shift, bits, own, pads[choices, np.arange(4 * count)], tables)
    digits = sum((share >> shift) % 2**bits for share in (querier, answerer))
    assert np.array_equal(read ^ fresh, digits + (own ^ other) >= 2**bits)

    # Each of the other 15 entries depends on a pad that the querier lacks, by a bit of its own.
    index = (querier >> shift) % 2**bits | own.astype(np.uint32) << 3
    hidden = np.zeros(count, np.uint16)
    for transfer in range(4):
        changed, at = pads.copy(), np.arange(count) + transfer * count
        changed[1 - choices[at], at] ^= np.uint32(0xFFFF)
        hidden |= tables ^ kernels.answer_carry(answerer, shift, bits, other, flips, changed, fresh)
    assert np.array_equal(hidden, 0xFFFF ^ 1 << index)


def ring_product(large, small):
    """Modulo X^2048 + 1 and 2^64, by the schoolbook."""
    whole = np.convolve(large, small.astype(np.int64).view(np.uint64))
    return whole[:DEGREE] - np.append(whole[DEGREE:], np.uint64(0))


def test_small_coefficients(rng):
    random = words(rng, 1001)
    assert kernels.small_from(random).tolist() == [
        bin(word >> 22).count("1") - 21 for word in random.tolist()
    ]


@pytest.mark.parametrize("used", [1, 49, DEGREE])
def test_ring_products_are_exact_even_at_the_extremes(rng, used):
    small = np.stack([kernels.small_from(words(rng, DEGREE)), np.full(DEGREE, 21, np.int8)])
    public = np.stack([words(rng, DEGREE), np.full(DEGREE, 2**51 + 2**25, np.uint64)])
    sums = words(rng, 2, 2, used)
    expected = sums + np.array([[ring_product(a, r)[:used] for a in public] for r in small])
    kernels.add_ring_products(sums, small, public)
    assert np.array_equal(sums & LARGE, expected & LARGE)


def test_the_last_step_of_a_layer(rng):
    large, small = words(rng, 2, 3, DEGREE), kernels.small_from(words(rng, 2, 3, DEGREE))
    sums = words(rng, 2, 3, 100)
    answerers = [[ring_product(large[b, 0], row)[:100] for row in small[b]] for b in range(2)]
    queriers = [[ring_product(row, small[b, 0])[:100] for row in large[b]] for b in range(2)]
    for found, exact in [
        (kernels.finish_rows(large[:, 0].copy(), small, 100, sums), sums + (np.array(answerers) << 12)),
        (kernels.finish_rows(large, small[:, 0].copy(), 100), -(np.array(queriers) << 12)),
    ]:
        # With one limb, the product may be off by a unit, which is 2^-12 of a last place.
        error = (found - ((exact + 2**23) >> 24) + 1) % 2**28
        assert error.max() <= 2 and (error == 1).mean() > 0.99


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 7, 130, 33), (1, 12, 256, 64)])
def test_matrix_products(rng, shape):
    batch, rows, inner, columns = shape
    weights, x, sums = (
        words(rng, batch, rows, inner),
        words(rng, batch, inner, columns),
        words(rng, batch, rows, columns),
    )
    expected = sums + weights @ x
    kernels.add_products(sums, weights, x)
    assert np.array_equal(sums & LARGE, expected & LARGE)


@pytest.mark.parametrize("bits", [20, 40, 52])
def test_packing(rng, bits):
    values = words(rng, 101)
    number = sum(value % 2**bits << bits * at for at, value in enumerate(values.tolist()))
    packed = kernels.pack_bits(values, bits)
    assert int.from_bytes(packed.tobytes(), "little") == number
    assert np.array_equal(kernels.unpack_bits(packed, bits, (101,)), values % 2**bits)


def test_a_wrong_array_never_reaches_c(rng):
    for call in (
        lambda: kernels.stretch(words(rng, 4, 1), 0, 0, 2),
        lambda: kernels.add_products(words(rng, 1, 2, 3), words(rng, 1, 2, 4), words(rng, 1, 3, 3)),
        lambda: kernels.unpack_bits(np.zeros(5, np.uint8), 40, (1,)),
        lambda: kernels.small_from(words(rng, 4, 4).T[::2]),
    ):
        with pytest.raises(ValueError, match="wrong type"):
            call()
