/* One step of a sign: a 1-of-16 transfer that gives XOR shares of the carry out of a digit of the two shares' sum.
 *
 * The querier's index is its digit, with its share of the incoming carry as the fourth bit. The lowest digit has no
 * carry, and may have four bits instead. Each value takes four transfers, `count` apart.
 * See docs/pairwise.md, "Operations". */

#include "paths.h"

INLINE uint32_t index_of(uint32_t share, int shift, int bits, uint32_t carry) {
    return (share >> shift & ((1u << bits) - 1)) | carry << 3;
}

/* The querier's indices XOR its random choices. Values i and i + count / 2 share a byte. */
INLINE void ask_carry_on(int path, size_t count, const uint32_t *restrict share, int shift, int bits,
                         const uint8_t *restrict carry, const uint8_t *restrict choices, uint8_t *restrict flips) {
    memset(flips, 0, count / 2);
    for (size_t half = 0; half < 2; half++)
        for (size_t j = 0, i = half * (count / 2); j < count / 2; j++, i++) {
            uint8_t random = choices[i] | choices[i + count] << 1 | choices[i + 2 * count] << 2 | choices[i + 3 * count] << 3;
            flips[j] |= (index_of(share[i], shift, bits, carry[i]) ^ random) << 4 * half;
        }
}
ON_EVERY_PATH(ask_carry,
              (size_t count, const uint32_t *share, int shift, int bits, const uint8_t *carry, const uint8_t *choices,
               uint8_t *flips),
              (count, share, shift, bits, carry, choices, flips))

/* What hides the 16 entries for one bit of the index. `ones` marks the entries where that bit is set. */
INLINE uint32_t cover(const uint32_t *pads, size_t side, uint32_t flip, uint32_t ones) {
    return pads[0] ^ ((pads[0] ^ pads[side]) & (ones ^ -(flip & 1)));
}

/* The answerer's tables. `fresh` is its share of the new carry. */
INLINE void answer_carry_on(int path, size_t count, const uint32_t *restrict share, int shift, int bits,
                            const uint8_t *restrict carry, const uint8_t *restrict flips, const uint32_t *restrict pads,
                            const uint8_t *restrict fresh, uint16_t *restrict tables) {
    uint32_t plain = -(uint32_t)(bits == 4);
    for (size_t half = 0; half < 2; half++)
        for (size_t j = 0, i = half * (count / 2); j < count / 2; j++, i++) {
            uint32_t digit = index_of(share[i], shift, bits, 0), flip = flips[j] >> 4 * half, low = digit & 7;
            uint32_t with_carry = (0xFF00u >> (low + carry[i]) & 0xFF) | (0xFF00u >> (low + 1 - carry[i]) & 0xFF) << 8;
            uint32_t table = (plain & 0xFFFF0000u >> digit) | (~plain & with_carry);
            tables[i] = table ^ -(uint32_t)fresh[i] ^ cover(pads + i, 4 * count, flip, 0xAAAA) ^
                        cover(pads + i + count, 4 * count, flip >> 1, 0xCCCC) ^
                        cover(pads + i + 2 * count, 4 * count, flip >> 2, 0xF0F0) ^
                        cover(pads + i + 3 * count, 4 * count, flip >> 3, 0xFF00);
        }
}
ON_EVERY_PATH(answer_carry,
              (size_t count, const uint32_t *share, int shift, int bits, const uint8_t *carry, const uint8_t *flips,
               const uint32_t *pads, const uint8_t *fresh, uint16_t *tables),
              (count, share, shift, bits, carry, flips, pads, fresh, tables))

/* The querier's share of the new carry. */
INLINE void read_carry_on(int path, size_t count, const uint32_t *restrict share, int shift, int bits,
                          const uint8_t *restrict carry, const uint32_t *restrict pads, const uint16_t *restrict tables,
                          uint8_t *restrict next) {
    for (size_t i = 0; i < count; i++) {
        uint32_t opened = tables[i] ^ pads[i] ^ pads[i + count] ^ pads[i + 2 * count] ^ pads[i + 3 * count];
        next[i] = opened >> index_of(share[i], shift, bits, carry[i]) & 1;
    }
}
ON_EVERY_PATH(read_carry,
              (size_t count, const uint32_t *share, int shift, int bits, const uint8_t *carry, const uint32_t *pads,
               const uint16_t *tables, uint8_t *next),
              (count, share, shift, bits, carry, pads, tables, next))
