/* What follows a comparison: its bit as a ring element, the ReLU, and the way back to the wide ring. */

#include "common.h"

/* Runs over the values of every block, with I as its place and BIT as its bit of `bits`. Half a word at a time,
 * so that the shifts fit 32-bit vector lanes. */
#define EACH_LANE(bits)                          \
    for (size_t half = 0; half < 64; half += 32) \
        for (uint32_t word = (bits)[b] >> half, lane = 0; lane < 32; lane++)
#define EACH_VALUE(bits) EACH_BLOCK EACH_LANE(bits)
#define I (half + lane)
#define BIT (word >> lane & 1)

KERNEL deal_bit(size_t blocks, const uint64_t *restrict m, const uint32_t pads[restrict][64],
                uint32_t dealt[restrict][64]) {
    EACH_VALUE(m) dealt[b][I] = BIT - pads[b][I];
}

KERNEL deal_product(size_t blocks, const uint64_t *restrict m, const uint32_t r[restrict][64],
                    const uint32_t pads[restrict][64], uint32_t dealt[restrict][64]) {
    EACH_VALUE(m) dealt[b][I] = (-BIT & r[b][I]) - pads[b][I];
}

/* From a share of m · v and a share of v, a share of (bit XOR m) · v. */
INLINE uint32_t flip(uint32_t bit, uint32_t times_m, uint32_t whole) {
    return times_m + (-bit & (whole - 2 * times_m));
}

/* A share of opened XOR m. The two shares sum to a bit, whatever was opened. */
KERNEL convert(size_t blocks, const uint64_t *restrict opened, const uint32_t m[restrict][64], bool leads,
               uint32_t share[restrict][64]) {
    EACH_VALUE(opened) share[b][I] = flip(BIT, m[b][I], leads);
}

/* A share of (opened XOR m) · (c - r). */
KERNEL rectify(size_t blocks, const uint64_t *restrict opened, const uint32_t c[restrict][64],
               const uint32_t m[restrict][64], const uint32_t r[restrict][64], const uint32_t mr[restrict][64],
               bool leads, uint32_t share[restrict][64]) {
    uint32_t one = -(uint32_t)leads;
    EACH_VALUE(opened) share[b][I] = flip(BIT, m[b][I] * c[b][I] - mr[b][I], (one & c[b][I]) - r[b][I]);
}

/* 64 values of 20 bits in 40 words: the last 24 travel in the spare top 12 bits of the others. */
INLINE void pack_high(const uint32_t *restrict v, uint32_t *restrict packed) {
    const uint32_t *rest = v + 40;
    uint32_t spare[40];
    for (int i = 0; i < 24; i++) spare[i] = rest[i];
#pragma GCC unroll 1
    for (int i = 0; i < 8; i++) {
        spare[24 + i] = (rest[i] >> 12 & 0xFF) | rest[16 + i] >> 12 << 8;
        spare[32 + i] = (rest[8 + i] >> 12 & 0xFF) | rest[16 + i] >> 16 << 8;
    }
    for (int i = 0; i < 40; i++) packed[i] = (v[i] & 0xFFFFF) | spare[i] << 20;
}

/* The bits above the twentieth are left as they fall. */
INLINE void unpack_high(const uint32_t *restrict packed, uint32_t *restrict v) {
    for (int i = 0; i < 40; i++) v[i] = packed[i];
    for (int i = 0; i < 16; i++) v[40 + i] = packed[i] >> 20 | packed[24 + i] >> 20 << 12;
#pragma GCC unroll 1
    for (int i = 0; i < 8; i++) v[56 + i] = packed[16 + i] >> 20 | packed[24 + i] >> 28 << 12 | packed[32 + i] >> 28 << 16;
}

/* The answerer's share of s times bit 27 of the mask. */
KERNEL deal_wrap(size_t blocks, const uint64_t *restrict s, const uint64_t mask[restrict][64],
                 const uint32_t pads[restrict][40], uint32_t dealt[restrict][40]) {
    uint32_t v[64];
    EACH_BLOCK {
        unpack_high(pads[b], v);
        EACH_LANE(s) v[I] = (BIT & (uint32_t)mask[b][I] >> 27) - v[I];
        pack_high(v, dealt[b]);
    }
}

/* Whether bit 27 is clear, XOR s. */
KERNEL top_clear(size_t blocks, const uint32_t low[restrict][64], const uint64_t *restrict s, uint64_t *restrict opened) {
    EACH_BLOCK {
        uint32_t first = 0, second = 0;
        for (uint32_t i = 0; i < 32; i++) first |= (low[b][i] >> 27 & 1) << i, second |= (low[b][i + 32] >> 27 & 1) << i;
        opened[b] = ~(first | (uint64_t)second << 32) ^ s[b];
    }
}

/* The querier's share of the wrap, plus the mask's high 20 bits. */
KERNEL wrap_share(size_t blocks, const uint64_t *restrict opened, const uint64_t mask[restrict][64],
                  const uint32_t dealt[restrict][40], uint32_t share[restrict][40]) {
    uint32_t v[64];
    EACH_BLOCK {
        unpack_high(dealt[b], v);
        EACH_LANE(opened) {
            uint32_t top = mask[b][I] >> 27;
            v[I] = flip(BIT, v[I], top & 1) + (top >> 1);
        }
        pack_high(v, share[b]);
    }
}

/* The answerer's masked value in the wide ring. */
KERNEL widen(size_t blocks, const uint64_t *restrict opened, const uint32_t low[restrict][64],
             const uint32_t theirs[restrict][40], const uint32_t dealt[restrict][40], uint64_t masked[restrict][64]) {
    uint32_t high[64], v[64];
    EACH_BLOCK {
        unpack_high(theirs[b], high), unpack_high(dealt[b], v);
        EACH_LANE(opened) masked[b][I] = (low[b][I] & NARROW) | (uint64_t)(high[I] + flip(BIT, v[I], 0)) << 28;
    }
}
