/* Ring words in no more bits than the wire needs, and the transposition of OT extension. */

#include "common.h"

/* 64 values in 56 words: the last eight travel in the spare top nibbles of the others. */
KERNEL pack(size_t blocks, const uint32_t values[restrict][64], uint32_t packed[restrict][56]) {
    EACH_BLOCK for (int nibble = 0; nibble < 7; nibble++)
#pragma GCC unroll 1
        for (int i = 0; i < 8; i++)
            packed[b][8 * nibble + i] = (values[b][8 * nibble + i] & NARROW) | values[b][56 + i] >> 4 * nibble << 28;
}

KERNEL unpack(size_t blocks, const uint32_t packed[restrict][56], uint32_t values[restrict][64]) {
    EACH_BLOCK {
        for (int i = 0; i < 56; i++) values[b][i] = packed[b][i] & NARROW;
#pragma GCC unroll 1
        for (int i = 0; i < 8; i++) {
            uint32_t value = 0;
            for (int nibble = 0; nibble < 7; nibble++) value |= packed[b][8 * nibble + i] >> 28 << 4 * nibble;
            values[b][56 + i] = value;
        }
    }
}

KERNEL split(size_t count, const uint64_t *restrict words, uint32_t *restrict low, uint16_t *restrict high) {
    for (size_t i = 0; i < count; i++) low[i] = words[i], high[i] = words[i] >> 32;
}

KERNEL join(size_t count, const uint32_t *restrict low, const uint16_t *restrict high, uint64_t *restrict words) {
    for (size_t i = 0; i < count; i++) words[i] = low[i] | (uint64_t)high[i] << 32;
}

/* 128 columns of 64 bits become 64 labels of two words. */
KERNEL transpose(size_t blocks, const uint64_t columns[restrict][128], uint64_t labels[restrict][128]) {
    EACH_BLOCK {
        uint64_t rows[128];
        for (int i = 0; i < 128; i++) rows[i] = columns[b][i];
        swap_squares(rows, 128, 32, 0xFFFFFFFF);
        transpose_squares(rows, 128);
        for (int i = 0; i < 64; i++) labels[b][2 * i] = rows[i], labels[b][2 * i + 1] = rows[64 + i];
    }
}
