"""The comparison of a public c with the dealer's r, on 64 values at a time.

The low 27 bits make nine octal digits. For each digit the dealer shares seven bits, "r's digit exceeds
j", and c's digit selects from them whether it is less, and whether it is equal. Two levels of three-way
nodes then combine the digits:

    less = less2 ^ equal2 & less1 ^ equal2 & equal1 & less0        equal = equal2 & equal1 & equal0

A node opens its wires under masks, in the order equal2, equal1, less1, less0, equal0, and takes the
products of those masks from the dealer. The lowest node and the root need no `equal`.
"""

import numpy as np

from capc.mpc.kernels import BITS, FLAG, PLANES, VALUES, inline, kernel

TABLE_BITS = 63
LEAF_WIRES, ROOT_WIRES = 14, 4
MASK_BITS = LEAF_WIRES + ROOT_WIRES + 1
"""The wires' masks, and one for the sign."""
DEALT_BITS = TABLE_BITS + 7 + 7 + 4 + 4

ALL = np.uint64(0xFFFFFFFFFFFFFFFF)
NONE = np.uint64(0)


@inline
def _swap(planes: np.ndarray, step: int, mask: np.uint64) -> None:
    for group in range(0, 32, 2 * step):
        for i in range(group, group + step):
            moved = (planes[i] >> np.uint64(step) ^ planes[i + step]) & mask
            planes[i + step] ^= moved
            planes[i] ^= moved << np.uint64(step)


@inline
def _slice(values: np.ndarray, planes: np.ndarray) -> None:
    """Transpose, so that bit v of plane b is bit b of value v."""
    for i in range(32):
        planes[i] = np.uint64(values[i]) | np.uint64(values[i + 32]) << np.uint64(32)
    _swap(planes, 16, np.uint64(0x0000FFFF0000FFFF))
    _swap(planes, 8, np.uint64(0x00FF00FF00FF00FF))
    _swap(planes, 4, np.uint64(0x0F0F0F0F0F0F0F0F))
    _swap(planes, 2, np.uint64(0x3333333333333333))
    _swap(planes, 1, np.uint64(0x5555555555555555))


@inline
def _pick(bit: np.uint64, if_clear: np.uint64, if_set: np.uint64) -> np.uint64:
    return if_clear ^ bit & (if_clear ^ if_set)


@inline
def _digit(planes: np.ndarray, table: np.ndarray, digit: int, one: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Shares of c < r and c = r in one digit. r equals c where it exceeds c - 1 but not c."""
    b0, b1, b2 = planes[3 * digit], planes[3 * digit + 1], planes[3 * digit + 2]
    at = 7 * digit
    # Entries 2h - 1, 2h and 2h + 1, for h = c's two high bits.
    below = _pick(b2, _pick(b1, one, table[at + 1]), _pick(b1, table[at + 3], table[at + 5]))
    even = _pick(b2, _pick(b1, table[at], table[at + 2]), _pick(b1, table[at + 4], table[at + 6]))
    odd = _pick(b2, _pick(b1, table[at + 1], table[at + 3]), _pick(b1, table[at + 5], NONE))
    less = _pick(b0, even, odd)
    return less, less ^ _pick(b0, below, even)


@inline
def _node(
    opened: tuple[np.ndarray, np.ndarray],
    masks: np.ndarray,
    dealt: np.ndarray,
    node: tuple[int, int, int],
    one: np.uint64,
) -> tuple[np.uint64, np.uint64]:
    """Shares of a node's `less`, but for less2, and of its `equal` where it has a fifth wire."""
    mine, theirs = opened
    wire, at, mask = node
    e2, e1 = mine[wire] ^ theirs[wire], mine[wire + 1] ^ theirs[wire + 1]
    l1, l0 = mine[wire + 2] ^ theirs[wire + 2], mine[wire + 3] ^ theirs[wire + 3]
    equal2 = e2 & one ^ masks[mask]
    both = e1 & equal2 ^ e2 & masks[mask + 1] ^ dealt[at]
    less = l1 & equal2 ^ e2 & masks[mask + 2]
    less ^= l0 & both ^ e2 & e1 & masks[mask + 3] ^ e1 & dealt[at + 1] ^ e2 & dealt[at + 2] ^ dealt[at + 3]
    if mask >= 10:
        return less, NONE
    e0 = mine[wire + 4] ^ theirs[wire + 4]
    return less, e0 & both ^ e2 & e1 & masks[mask + 4] ^ e1 & dealt[at + 4] ^ e2 & dealt[at + 5] ^ dealt[
        at + 6
    ]


@kernel(VALUES, PLANES, PLANES, FLAG)
def leaves(c: np.ndarray, masks: np.ndarray, dealt: np.ndarray, leads: bool) -> tuple[np.ndarray, np.ndarray]:
    """The masked wires of the three leaf nodes, highest first; and each one's less2, then c's top bit."""
    wires, kept = np.empty((len(c), LEAF_WIRES), np.uint64), np.empty((len(c), 4), np.uint64)
    planes, one = np.empty(32, np.uint64), ALL if leads else NONE
    for block in range(len(c)):
        _slice(c[block], planes)
        table, mask, out = dealt[block], masks[block], wires[block]
        for node in range(3):
            at = 5 * node
            kept[block, node], equal2 = _digit(planes, table, 8 - 3 * node, one)
            less1, equal1 = _digit(planes, table, 7 - 3 * node, one)
            less0, equal0 = _digit(planes, table, 6 - 3 * node, one)
            out[at], out[at + 1] = equal2 ^ mask[at], equal1 ^ mask[at + 1]
            out[at + 2], out[at + 3] = less1 ^ mask[at + 2], less0 ^ mask[at + 3]
            if node < 2:
                out[at + 4] = equal0 ^ mask[at + 4]
        kept[block, 3] = planes[27] & one
    return wires, kept


@kernel(PLANES, PLANES, PLANES, PLANES, PLANES, FLAG)
def root(
    mine: np.ndarray, theirs: np.ndarray, kept: np.ndarray, masks: np.ndarray, dealt: np.ndarray, leads: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The masked wires of the root; and the terms of the sign that need no product."""
    wires, rest = np.empty((len(mine), ROOT_WIRES), np.uint64), np.empty(len(mine), np.uint64)
    one = ALL if leads else NONE
    for block in range(len(mine)):
        opened, mask, products = (mine[block], theirs[block]), masks[block], dealt[block]
        less2, equal2 = _node(opened, mask, products, (0, TABLE_BITS, 0), one)
        less1, equal1 = _node(opened, mask, products, (5, TABLE_BITS + 7, 5), one)
        less0, _ = _node(opened, mask, products, (10, TABLE_BITS + 14, 10), one)
        wires[block, 0], wires[block, 1] = equal2 ^ mask[14], equal1 ^ mask[15]
        wires[block, 2], wires[block, 3] = (
            less1 ^ kept[block, 1] ^ mask[16],
            less0 ^ kept[block, 2] ^ mask[17],
        )
        rest[block] = less2 ^ kept[block, 0] ^ kept[block, 3]
    return wires, rest


@kernel(PLANES, PLANES, BITS, PLANES, PLANES, FLAG)
def sign(
    mine: np.ndarray, theirs: np.ndarray, rest: np.ndarray, masks: np.ndarray, dealt: np.ndarray, leads: bool
) -> np.ndarray:
    """A masked share of c's top bit, XOR the borrow into it."""
    out, one = np.empty(len(mine), np.uint64), ALL if leads else NONE
    for block in range(len(mine)):
        less, _ = _node(
            (mine[block], theirs[block]), masks[block], dealt[block], (0, TABLE_BITS + 18, 14), one
        )
        out[block] = less ^ rest[block] ^ masks[block, 18]
    return out


@kernel(VALUES, PLANES, PLANES)
def deal(r: np.ndarray, masks: np.ndarray, pads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The answerer's tables and products; and m, where "c - r is not negative" is the opened sign ^ m."""
    dealt, m = np.empty((len(r), DEALT_BITS), np.uint64), np.empty(len(r), np.uint64)
    planes = np.empty(32, np.uint64)
    for block in range(len(r)):
        _slice(r[block], planes)
        out, mask, pad = dealt[block], masks[block], pads[block]
        for digit in range(9):
            b0, b1, b2, at = planes[3 * digit], planes[3 * digit + 1], planes[3 * digit + 2], 7 * digit
            out[at], out[at + 1], out[at + 2], out[at + 3] = b2 | b1 | b0, b2 | b1, b2 | b1 & b0, b2
            out[at + 4], out[at + 5], out[at + 6] = b2 & (b1 | b0), b2 & b1, b2 & b1 & b0
        for wire, offset in ((0, 0), (5, 7), (10, 14), (14, 18)):
            e2, e1, l1, l0, at = (
                mask[wire],
                mask[wire + 1],
                mask[wire + 2],
                mask[wire + 3],
                TABLE_BITS + offset,
            )
            out[at], out[at + 1], out[at + 2], out[at + 3] = e2 & e1, e2 & l0, e1 & l0, e2 & (l1 ^ e1 & l0)
            if wire < 10:
                e0 = mask[wire + 4]
                out[at + 4], out[at + 5], out[at + 6] = e2 & e0, e1 & e0, e2 & e1 & e0
        for i in range(DEALT_BITS):
            out[i] ^= pad[i]
        m[block] = ~(planes[27] ^ mask[18])
    return dealt, m
