/* Reading a table of cubics at a secret place. pieces.py explains the slots, offsets and marks. */

#include <string.h>

#include "common.h"

#define EACH_VALUE for (int i = 0; i < 64; i++)

INLINE uint32_t slot_of(uint32_t word, int shift) { return word >> shift & 63; }

INLINE double offset_of(uint32_t word, int shift) {
    return (int32_t)(word & ((1u << shift) - 1)) * (1.0 / (1 << shift)) - 0.5;
}

/* The low 48 bits are those of the nearest whole number. */
INLINE uint64_t rounded(double x) {
    uint64_t word;
    x += 0x1.8p52;
    memcpy(&word, &x, sizeof word);
    return word;
}

/* Every cubic is read for every value, since a look-up would show the marks to whoever shares the cache. */
INLINE void sum_marked(const int32_t cubics[restrict][4], const uint64_t *restrict marks, int32_t sums[restrict][64]) {
    typedef uint32_t Lanes __attribute__((vector_size(32)));
    typedef int32_t Signed __attribute__((vector_size(32)));
    uint32_t halves[2][64];
    EACH_VALUE halves[0][i] = marks[i], halves[1][i] = marks[i] >> 32;
    for (int at = 0; at < 64; at += 16) {
        Signed total[4][2] = {0};
        for (int half = 0; half < 2; half++) {
            Lanes first, second;
            memcpy(&first, halves[half] + at, sizeof first), memcpy(&second, halves[half] + at + 8, sizeof second);
            for (int slot = 32 * half + 31; slot >= 32 * half; slot--, first += first, second += second)
#pragma GCC unroll 4
                for (int power = 0; power < 4; power++) {
                    total[power][0] += (Signed)first >> 31 & cubics[slot][power];
                    total[power][1] += (Signed)second >> 31 & cubics[slot][power];
                }
        }
#pragma GCC unroll 4
        for (int power = 0; power < 4; power++) memcpy(sums[power] + at, total[power], sizeof total[power]);
    }
}

KERNEL sum_cubics(size_t blocks, const int32_t cubics[restrict][4], const uint64_t marks[restrict][64],
                  int32_t sums[restrict][4][64]) {
    EACH_BLOCK sum_marked(cubics, marks[b], sums[b]);
}

/* Add a party's sum of cubics, as a quadratic in the dealer's offset v, to its masks. The querier's unit is negative. */
KERNEL read_terms(size_t blocks, int shift, double unit, const int32_t cubics[restrict][4], const uint32_t c[restrict][64],
                  const uint64_t marks[restrict][64], uint32_t constant[restrict][64], uint64_t higher[restrict][128]) {
    uint64_t turned[64];
    int32_t a[4][64];
    EACH_BLOCK {
        EACH_VALUE {
            uint64_t by = slot_of(c[b][i], shift);
            turned[i] = marks[b][i] << by | marks[b][i] >> 1 >> (63 - by);
        }
        sum_marked(cubics, turned, a);
        EACH_VALUE {
            double u = offset_of(c[b][i], shift), top = u * a[3][i];
            constant[b][i] += rounded(unit * (a[0][i] + u * (a[1][i] + u * (a[2][i] + top))));
            /* 3v/16 is within 1/32 of v³, which saves dealing a third power. */
            higher[b][i] += rounded(unit * (a[1][i] + u * (2.0 * a[2][i] + 3 * top) + 3.0 / 16 * a[3][i]));
            higher[b][64 + i] += rounded(unit * (a[2][i] + 3 * top));
        }
    }
}

/* Turn the querier's marks into the answerer's. The sign says whose sum is the greater, and the powers have it too. */
KERNEL deal_reading(size_t blocks, int shift, const uint32_t v[restrict][64], uint64_t marks[restrict][64],
                    uint32_t sign[restrict][64], uint64_t powers[restrict][128]) {
    EACH_BLOCK EACH_VALUE {
        uint64_t slot = slot_of(v[b][i], shift), marked = marks[b][i] >> slot & 1;
        int32_t side = 1 - 2 * (int32_t)marked;
        double offset = offset_of(v[b][i], shift), first = side * offset * 0x1p20;
        marks[b][i] ^= (uint64_t)1 << slot;
        sign[b][i] = side, powers[b][i] = rounded(first), powers[b][64 + i] = rounded(first * offset);
    }
}

/* The sums of two parties' terms, times shares of the sign and the powers. */
KERNEL read_share(size_t blocks, const uint32_t constant[restrict][64], const uint32_t other_constant[restrict][64],
                  const uint64_t higher[restrict][128], const uint64_t other_higher[restrict][128],
                  const uint32_t sign[restrict][64], const uint64_t powers[restrict][128], uint32_t share[restrict][64]) {
    EACH_BLOCK EACH_VALUE {
        uint64_t wide = (higher[b][i] + other_higher[b][i]) * powers[b][i] +
                        (higher[b][64 + i] + other_higher[b][64 + i]) * powers[b][64 + i];
        share[b][i] = (constant[b][i] + other_constant[b][i]) * sign[b][i] + (uint32_t)((wide + (1 << 19)) >> 20);
    }
}
