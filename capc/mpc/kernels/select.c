/* What follows a comparison: its bit as a ring element, the ReLU, and the way back to the wide ring. */

#include "common.h"

/* Runs over the values of every block, with I as its place and BIT as its bit of `bits`. Half a word at a time,
 * so that the shifts fit 32-bit vector lanes. */
#define EACH_VALUE(bits)                                                                 \
    EACH_BLOCK for (size_t half = 0; half < 64; half += 32)                              \
        for (uint32_t word = (bits)[b] >> half, lane = 0; lane < 32; lane++)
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

/* The answerer's share of s times bit 27 of the mask. */
KERNEL deal_wrap(size_t blocks, const uint64_t *restrict s, const uint64_t mask[restrict][64],
                 const uint16_t pads[restrict][64], uint16_t dealt[restrict][64]) {
    EACH_VALUE(s) dealt[b][I] = (BIT & (uint32_t)mask[b][I] >> 27) - pads[b][I];
}

/* Whether bit 27 is clear, XOR s. */
KERNEL top_clear(size_t blocks, const uint32_t low[restrict][64], const uint64_t *restrict s, uint64_t *restrict opened) {
    EACH_BLOCK {
        uint32_t first = 0, second = 0;
        for (uint32_t i = 0; i < 32; i++) first |= (low[b][i] >> 27 & 1) << i, second |= (low[b][i + 32] >> 27 & 1) << i;
        opened[b] = ~(first | (uint64_t)second << 32) ^ s[b];
    }
}

/* The querier's share of the wrap, plus the mask's high 16 bits. */
KERNEL wrap_share(size_t blocks, const uint64_t *restrict opened, const uint64_t mask[restrict][64],
                  const uint16_t dealt[restrict][64], uint16_t share[restrict][64]) {
    EACH_VALUE(opened) {
        uint32_t top = mask[b][I] >> 27;
        share[b][I] = flip(BIT, dealt[b][I], top & 1) + (top >> 1);
    }
}

/* The answerer's masked value in the wide ring. */
KERNEL widen(size_t blocks, const uint64_t *restrict opened, const uint32_t low[restrict][64],
             const uint16_t theirs[restrict][64], const uint16_t dealt[restrict][64], uint64_t masked[restrict][64]) {
    EACH_VALUE(opened) masked[b][I] = (low[b][I] & NARROW) | (uint64_t)(theirs[b][I] + flip(BIT, dealt[b][I], 0)) << 28;
}
