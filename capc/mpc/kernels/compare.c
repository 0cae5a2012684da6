/* The comparison of a public c with the dealer's r, on XOR shares, with no branch on any of them.
 *
 * The low 27 bits make nine octal digits. For each digit the dealer shares seven bits, "r's digit
 * exceeds j", and c's digit selects from them whether it is less, and whether it is equal. Two levels
 * of three-way nodes then combine the digits:
 *
 *     less = less2 ^ (equal2 & less1) ^ (equal2 & equal1 & less0)      equal = equal2 & equal1 & equal0
 *
 * A node opens its wires under masks, and takes the products of those masks from the dealer. The
 * lowest leaf and the root need no `equal`, so they lack the last wire and the last three products. */

#include "common.h"

enum { EQUAL2, EQUAL1, LESS1, LESS0, EQUAL0 };
enum { E2_E1, E2_L0, E1_L0, REST_OF_LESS, E2_E0, E1_E0, E2_E1_E0 };

/* The three leaves, highest first, and the root: where each one's masks and products start. */
enum { ROOT = 3, SIGN_MASK = 18 };
static const int MASKS[] = {0, 5, 10, 14}, PRODUCTS[] = {63, 70, 77, 81};
#define HAS_EQUAL(node) ((node) < 2)

typedef struct { uint64_t less, equal; } Order;

/* Bit v of plane p becomes bit p of value v. */
INLINE void slice(const uint32_t *values, uint64_t *planes) {
    for (int i = 0; i < 32; i++) planes[i] = values[i] | (uint64_t)values[i + 32] << 32;
    transpose_squares(planes, 32);
}

INLINE uint64_t pick(uint64_t bit, uint64_t if_clear, uint64_t if_set) {
    return if_clear ^ (bit & (if_clear ^ if_set));
}

/* r's digit equals c's where it exceeds c - 1 but not c. `one` is this party's share of all ones. */
INLINE Order digit(const uint64_t *planes, const uint64_t *dealt, int place, uint64_t one) {
    const uint64_t *c = planes + 3 * place, *exceeds = dealt + 7 * place;
    /* Entries 2h - 1, 2h and 2h + 1, where h is c's two high bits. */
    uint64_t below = pick(c[2], pick(c[1], one, exceeds[1]), pick(c[1], exceeds[3], exceeds[5]));
    uint64_t even = pick(c[2], pick(c[1], exceeds[0], exceeds[2]), pick(c[1], exceeds[4], exceeds[6]));
    uint64_t odd = pick(c[2], pick(c[1], exceeds[1], exceeds[3]), pick(c[1], exceeds[5], 0));
    uint64_t less = pick(c[0], even, odd);
    return (Order){less, less ^ pick(c[0], below, even)};
}

/* A node's result but for less2, by expanding each wire as its opened value XOR its mask. */
INLINE Order combine(int node, const uint64_t *opened, const uint64_t *masks, const uint64_t *dealt, uint64_t one) {
    const uint64_t *mask = masks + MASKS[node], *product = dealt + PRODUCTS[node];
    uint64_t e2 = opened[EQUAL2], e1 = opened[EQUAL1];
    uint64_t equal2 = (e2 & one) ^ mask[EQUAL2];
    uint64_t both = (e1 & equal2) ^ (e2 & mask[EQUAL1]) ^ product[E2_E1];
    Order order = {0, 0};
    order.less = (opened[LESS1] & equal2) ^ (e2 & mask[LESS1]) ^ (opened[LESS0] & both) ^ (e2 & e1 & mask[LESS0]) ^
                 (e1 & product[E2_L0]) ^ (e2 & product[E1_L0]) ^ product[REST_OF_LESS];
    if (HAS_EQUAL(node))
        order.equal = (opened[EQUAL0] & both) ^ (e2 & e1 & mask[EQUAL0]) ^ (e1 & product[E2_E0]) ^
                      (e2 & product[E1_E0]) ^ product[E2_E1_E0];
    return order;
}

INLINE void mask_wires(int node, const Order in[3], const uint64_t *masks, uint64_t *wires) {
    const uint64_t *mask = masks + MASKS[node];
    wires[EQUAL2] = in[0].equal ^ mask[EQUAL2], wires[EQUAL1] = in[1].equal ^ mask[EQUAL1];
    wires[LESS1] = in[1].less ^ mask[LESS1], wires[LESS0] = in[2].less ^ mask[LESS0];
    if (HAS_EQUAL(node)) wires[EQUAL0] = in[2].equal ^ mask[EQUAL0];
}

/* The leaves' masked wires. `kept` has each leaf's less2, and then c's top bit. */
KERNEL leaves(size_t blocks, const uint32_t c[restrict][64], const uint64_t masks[restrict][19],
              const uint64_t dealt[restrict][85], bool leads, uint64_t wires[restrict][14], uint64_t kept[restrict][4]) {
    uint64_t one = -(uint64_t)leads, planes[32];
    EACH_BLOCK {
        slice(c[b], planes);
        for (int node = 0; node < 3; node++) {
            Order in[3];
            for (int i = 0; i < 3; i++) in[i] = digit(planes, dealt[b], 8 - 3 * node - i, one);
            mask_wires(node, in, masks[b], wires[b] + MASKS[node]);
            kept[b][node] = in[0].less;
        }
        kept[b][3] = planes[27] & one;
    }
}

/* The root's masked wires, and the terms of the sign that need no product. */
KERNEL root(size_t blocks, const uint64_t opened[restrict][14], const uint64_t kept[restrict][4],
            const uint64_t masks[restrict][19], const uint64_t dealt[restrict][85], bool leads,
            uint64_t wires[restrict][4], uint64_t *restrict rest) {
    EACH_BLOCK {
        Order in[3];
        for (int node = 0; node < 3; node++) {
            in[node] = combine(node, opened[b] + MASKS[node], masks[b], dealt[b], -(uint64_t)leads);
            in[node].less ^= kept[b][node];
        }
        mask_wires(ROOT, in, masks[b], wires[b]);
        rest[b] = in[0].less ^ kept[b][3];
    }
}

/* A masked share of c's top bit XOR the borrow into it. */
KERNEL sign(size_t blocks, const uint64_t opened[restrict][4], const uint64_t *restrict rest,
            const uint64_t masks[restrict][19], const uint64_t dealt[restrict][85], bool leads, uint64_t *restrict share) {
    EACH_BLOCK share[b] = combine(ROOT, opened[b], masks[b], dealt[b], -(uint64_t)leads).less ^ rest[b] ^ masks[b][SIGN_MASK];
}

/* The answerer's tables and products; and m, where "c - r is not negative" is the opened sign XOR m. */
KERNEL deal_comparison(size_t blocks, const uint32_t r[restrict][64], const uint64_t masks[restrict][19],
                       const uint64_t pads[restrict][85], uint64_t dealt[restrict][85], uint64_t *restrict m) {
    uint64_t planes[32];
    EACH_BLOCK {
        slice(r[b], planes);
        for (int place = 0; place < 9; place++) {
            uint64_t r0 = planes[3 * place], r1 = planes[3 * place + 1], r2 = planes[3 * place + 2];
            uint64_t *exceeds = dealt[b] + 7 * place;
            exceeds[0] = r2 | r1 | r0, exceeds[1] = r2 | r1, exceeds[2] = r2 | (r1 & r0), exceeds[3] = r2;
            exceeds[4] = r2 & (r1 | r0), exceeds[5] = r2 & r1, exceeds[6] = r2 & r1 & r0;
        }
        for (int node = 0; node <= ROOT; node++) {
            const uint64_t *mask = masks[b] + MASKS[node];
            uint64_t *product = dealt[b] + PRODUCTS[node], e2 = mask[EQUAL2], e1 = mask[EQUAL1], l0 = mask[LESS0];
            product[E2_E1] = e2 & e1, product[E2_L0] = e2 & l0, product[E1_L0] = e1 & l0;
            product[REST_OF_LESS] = e2 & (mask[LESS1] ^ (e1 & l0));
            if (HAS_EQUAL(node)) {
                uint64_t e0 = mask[EQUAL0];
                product[E2_E0] = e2 & e0, product[E1_E0] = e1 & e0, product[E2_E1_E0] = e2 & e1 & e0;
            }
        }
        for (int i = 0; i < 85; i++) dealt[b][i] ^= pads[b][i];
        m[b] = ~(planes[27] ^ masks[b][SIGN_MASK]);
    }
}
