"""What follows a comparison: its bit as a ring element, the ReLU, and the way back to the wide ring."""

import numpy as np

from capc.mpc.kernels import BITS, FLAG, VALUES, inline, kernel, reads

WIDE = reads("uint64", 2)
SHORTS = reads("uint16", 2)
u32, u64 = np.uint32, np.uint64


@inline
def _bit(bits: np.uint64, lane: int) -> np.uint32:
    return u32(bits >> u64(lane) & u64(1))


@kernel(BITS, VALUES)
def deal_bit(m: np.ndarray, pads: np.ndarray) -> np.ndarray:
    out = np.empty_like(pads)
    for block in range(len(m)):
        bits = m[block]
        for i in range(64):
            out[block, i] = _bit(bits, i) - pads[block, i]
    return out


@kernel(BITS, VALUES, VALUES)
def deal_product(m: np.ndarray, r: np.ndarray, pads: np.ndarray) -> np.ndarray:
    out = np.empty_like(pads)
    for block in range(len(m)):
        bits = m[block]
        for i in range(64):
            out[block, i] = u32(_bit(bits, i) * r[block, i]) - pads[block, i]
    return out


@kernel(BITS, VALUES, FLAG)
def convert(opened: np.ndarray, m: np.ndarray, leads: bool) -> np.ndarray:
    """A share of opened ^ m. The two shares sum to a bit, whatever was opened."""
    out, one = np.empty_like(m), u32(leads)
    for block in range(len(m)):
        bits = opened[block]
        for i in range(64):
            share = m[block, i]
            out[block, i] = u32(one - share) if _bit(bits, i) else share
    return out


@kernel(BITS, VALUES, VALUES, VALUES, VALUES, FLAG)
def select(
    opened: np.ndarray, c: np.ndarray, m: np.ndarray, r: np.ndarray, mr: np.ndarray, leads: bool
) -> np.ndarray:
    """A share of (opened ^ m) · (c - r)."""
    out, one = np.empty_like(c), u32(leads)
    for block in range(len(c)):
        bits = opened[block]
        for i in range(64):
            times_m = u32(m[block, i] * c[block, i] - mr[block, i])
            whole = u32(one * c[block, i] - r[block, i])
            out[block, i] = u32(whole - times_m) if _bit(bits, i) else times_m
    return out


@kernel(BITS, WIDE, SHORTS)
def deal_wrap(s: np.ndarray, mask: np.ndarray, pads: np.ndarray) -> np.ndarray:
    """The answerer's share of s times bit 27 of the mask."""
    out = np.empty_like(pads)
    for block in range(len(s)):
        bits = s[block]
        for i in range(64):
            out[block, i] = (_bit(bits, i) & u32(mask[block, i] >> u64(27))) - pads[block, i]
    return out


@kernel(VALUES, BITS)
def top_clear(low: np.ndarray, s: np.ndarray) -> np.ndarray:
    """Whether bit 27 is clear, XOR s."""
    out = np.empty_like(s)
    for block in range(len(s)):
        bits = u64(0)
        for i in range(64):
            bits |= (u64(low[block, i]) >> u64(27) & u64(1)) << u64(i)
        out[block] = ~bits ^ s[block]
    return out


@kernel(BITS, WIDE, SHORTS)
def wrap_share(opened: np.ndarray, mask: np.ndarray, dealt: np.ndarray) -> np.ndarray:
    """The querier's share of the wrap, plus the mask's high 16 bits."""
    out = np.empty_like(dealt)
    for block in range(len(opened)):
        bits = opened[block]
        for i in range(64):
            word, share = mask[block, i], u64(dealt[block, i])
            wrap = (word >> u64(27) & u64(1)) - share if _bit(bits, i) else share
            out[block, i] = wrap + (word >> u64(28))
    return out


@kernel(BITS, VALUES, SHORTS, SHORTS)
def widen(opened: np.ndarray, low: np.ndarray, theirs: np.ndarray, dealt: np.ndarray) -> np.ndarray:
    """The answerer's masked value in the wide ring."""
    out = np.empty(low.shape, np.uint64)
    for block in range(len(opened)):
        bits = opened[block]
        for i in range(64):
            share = u64(dealt[block, i])
            high = u64(theirs[block, i]) + (u64(0) - share if _bit(bits, i) else share)
            out[block, i] = u64(low[block, i]) & u64(0xFFFFFFF) | high << u64(28)
    return out
