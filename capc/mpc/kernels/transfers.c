/* Oblivious transfers in bulk: IKNP's streams and check, and Ferret's trees. See docs/pairwise.md, "Transfers".
 *
 * A block is two words. The sender's and the receiver's differ by Δ where the receiver's low bit is set. */

#include "paths.h"

enum { DEPTH = 9, LEAVES = 1 << DEPTH, PLACES = 10 };
typedef uint64_t Block __attribute__((vector_size(16), aligned(8), may_alias));
#define ALIGNED __attribute__((aligned(64)))

INLINE void count_from(uint64_t start, uint64_t nonce, size_t blocks, uint64_t *restrict counters) {
    for (size_t i = 0; i < blocks; i++) counters[2 * i] = start + i, counters[2 * i + 1] = nonce;
}

/* AES in counter mode under each key. Key k has the nonce plus k, so that one guess cannot be tried on many keys.
 * Word w of key k goes to out[k * key_step + w * word_step]. */
INLINE void stretch_on(int path, size_t count, const uint64_t *keys, uint64_t nonce, uint64_t start, size_t blocks,
                       size_t key_step, size_t word_step, uint64_t *out) {
    enum { RUN = 64, GROUP = 8 };
    ALIGNED uint64_t counters[2 * RUN], words[GROUP][2 * RUN];
    AesKey expanded[GROUP];
    for (size_t first = 0; first < count; first += GROUP) {
        size_t keys_now = count - first < GROUP ? count - first : GROUP;
        for (size_t k = 0; k < keys_now; k++) aes_expand(keys + 2 * (first + k), &expanded[k]);
        for (size_t at = 0; at < blocks; at += RUN) {
            size_t run = blocks - at < RUN ? blocks - at : RUN;
            for (size_t k = 0; k < keys_now; k++) {
                count_from(start + at, nonce + first + k, run, counters);
                aes_encrypt(&expanded[k], run, counters, words[k]);
            }
            uint64_t *to = out + first * key_step + 2 * at * word_step;
            for (size_t w = 0; w < 2 * run; w++)
                for (size_t k = 0; k < keys_now; k++) to[k * key_step + w * word_step] = words[k][w];
        }
    }
}
ON_EVERY_PATH(stretch,
              (size_t count, const uint64_t *keys, uint64_t nonce, uint64_t start, size_t blocks, size_t key_step,
               size_t word_step, uint64_t *out),
              (count, keys, nonce, start, blocks, key_step, word_step, out))

/* For each subset of the rows and each column, a word whose parity is that of the column's bits in the subset. */
INLINE void fold_subsets_on(int path, size_t blocks, const uint64_t subsets[restrict][128],
                            const uint64_t columns[restrict][128], uint64_t folded[restrict][128]) {
    enum { CACHED = 16, WIDTH = 32 };
    memset(folded, 0, 128 * 128 * sizeof(uint64_t));
    for (size_t first = 0; first < blocks; first += CACHED) {
        size_t last = first + CACHED < blocks ? first + CACHED : blocks;
        for (int k = 0; k < 128; k++)
            for (int from = 0; from < 128; from += WIDTH) {
                uint64_t sum[WIDTH];
                for (int j = 0; j < WIDTH; j++) sum[j] = folded[k][from + j];
                for (size_t b = first; b < last; b++)
                    for (int j = 0; j < WIDTH; j++) sum[j] ^= subsets[b][k] & columns[b][from + j];
                for (int j = 0; j < WIDTH; j++) folded[k][from + j] = sum[j];
            }
    }
}
ON_EVERY_PATH(fold_subsets,
              (size_t blocks, const uint64_t subsets[][128], const uint64_t columns[][128], uint64_t folded[][128]),
              (blocks, subsets, columns, folded))

/* The garbling hash π(π(x) ^ i) ^ π(x) of each block XOR `offset`, cut to `width` words of 32 bits: 1 or 4. */
INLINE void hash_leaves(const AesKey *key, const uint64_t *restrict leaves, Block offset, size_t width,
                        uint32_t *restrict pads) {
    ALIGNED uint64_t inner[2 * LEAVES], outer[2 * LEAVES];
    for (size_t i = 0; i < LEAVES; i++)
        inner[2 * i] = leaves[2 * i] ^ offset[0], inner[2 * i + 1] = leaves[2 * i + 1] ^ offset[1];
    aes_encrypt(key, LEAVES, inner, inner);
    for (size_t i = 0; i < 2 * LEAVES; i++) outer[i] = inner[i] ^ (i >> 1 & ((i & 1) - 1));
    aes_encrypt(key, LEAVES, outer, outer);
    if (width == 1) {
        for (size_t i = 0; i < LEAVES; i++) pads[i] = outer[2 * i] ^ inner[2 * i];
        return;
    }
    for (size_t i = 0; i < 2 * LEAVES; i++) outer[i] ^= inner[i];
    memcpy(pads, outer, sizeof outer);
}

/* Turn one group of blocks into pads: the sender's two, `side` apart, or the receiver's one. Width 0 keeps them. */
INLINE void give(const uint64_t *key, const uint64_t *leaves, const uint64_t *delta, size_t width, size_t side,
                 uint32_t *pads) {
    AesKey expanded;
    if (!width) {
        memcpy(pads, leaves, LEAVES * sizeof(Block));
        return;
    }
    aes_expand(key, &expanded);
    hash_leaves(&expanded, leaves, (Block){0, 0}, width, pads);
    if (delta) hash_leaves(&expanded, leaves, *(const Block *)delta, width, pads + side);
}

INLINE void hash_blocks_on(int path, size_t groups, const uint64_t *keys, const uint64_t *blocks,
                           const uint64_t *delta, uint32_t *pads) {
    for (size_t g = 0; g < groups; g++)
        give(keys + 2 * g, blocks + 2 * LEAVES * g, delta, 1, groups * LEAVES, pads + LEAVES * g);
}
ON_EVERY_PATH(hash_blocks,
              (size_t groups, const uint64_t *keys, const uint64_t *blocks, const uint64_t *delta, uint32_t *pads),
              (groups, keys, blocks, delta, pads))

/* Node i of `count` gets the children H(x) at i and x ^ H(x) at i + count, where H(x) = AES(σ(x)) ^ σ(x). */
INLINE void branch(const AesKey *key, size_t count, uint64_t *restrict left, uint64_t *restrict right) {
    ALIGNED uint64_t mixed[LEAVES], encrypted[LEAVES];
    for (size_t i = 0; i < count; i++) mixed[2 * i] = left[2 * i] ^ left[2 * i + 1], mixed[2 * i + 1] = left[2 * i];
    aes_encrypt(key, count, mixed, encrypted);
    for (size_t i = 0; i < 2 * count; i++) {
        uint64_t hashed = encrypted[i] ^ mixed[i];
        right[i] = left[i] ^ hashed, left[i] = hashed;
    }
}

INLINE Block sum_of(size_t count, const uint64_t *nodes) {
    uint64_t low = 0, high = 0;
    for (size_t i = 0; i < count; i++) low ^= nodes[2 * i], high ^= nodes[2 * i + 1];
    return (Block){low, high};
}

/* LPN: XOR into each leaf ten blocks of the stock, at public places. */
INLINE void add_stock(const uint64_t *key, const uint64_t *counters, const Block *restrict stock,
                      Block *restrict leaves) {
    ALIGNED uint64_t words[LEAVES * PLACES / 4];
    AesKey expanded;
    aes_expand(key, &expanded);
    aes_encrypt(&expanded, LEAVES * PLACES / 8, counters, words);
    typedef uint16_t __attribute__((may_alias)) Place;
    const Place *places = (const Place *)words;
    for (size_t i = 0; i < LEAVES; i++, places += PLACES) {
        Block sum = leaves[i];
#pragma GCC unroll 10
        for (int j = 0; j < PLACES; j++) sum ^= stock[places[j]];
        leaves[i] = sum;
    }
}

INLINE void clear_low_bits(uint64_t *leaves) {
    for (size_t i = 0; i < 2 * LEAVES; i++) leaves[i] &= ~(uint64_t)1 | (i & 1);
}

/* The sender's trees. Each has three public keys (nodes, places, pads), a secret first node, and spent blocks. */
INLINE void grow_on(int path, size_t trees, const uint64_t *keys, const uint64_t *firsts, const uint64_t *delta,
                    const uint64_t *spent, const uint64_t *stock, size_t width, uint64_t *sums, uint32_t *pads) {
    ALIGNED uint64_t nodes[2 * LEAVES], counters[LEAVES * PLACES / 4];
    Block *node = (Block *)nodes;
    count_from(0, 0, LEAVES * PLACES / 8, counters);
    for (size_t t = 0; t < trees; t++, keys += 6) {
        AesKey key;
        aes_expand(keys, &key);
        node[0] = ((const Block *)firsts)[t], node[1] = node[0] ^ *(const Block *)delta;
        for (size_t level = 0, count = 1; level < DEPTH; level++, count *= 2) {
            if (level) branch(&key, count, nodes, nodes + 2 * count);
            ((Block *)sums)[t * DEPTH + level] = sum_of(count, nodes) ^ ((const Block *)spent)[t * DEPTH + level];
        }
        clear_low_bits(nodes);
        add_stock(keys + 2, counters, (const Block *)stock, node);
        give(keys + 4, nodes, delta, width, trees * LEAVES * width, pads + t * LEAVES * (width ? width : 4));
    }
}
ON_EVERY_PATH(grow,
              (size_t trees, const uint64_t *keys, const uint64_t *firsts, const uint64_t *delta, const uint64_t *spent,
               const uint64_t *stock, size_t width, uint64_t *sums, uint32_t *pads),
              (trees, keys, firsts, delta, spent, stock, width, sums, pads))

/* The receiver's. Each spent block opens one side of a level, which leaves one node of it unknown. */
INLINE void regrow_on(int path, size_t trees, const uint64_t *keys, const uint64_t *sums, const uint64_t *spent,
                      const uint64_t *stock, size_t width, uint8_t *choices, uint32_t *pads) {
    ALIGNED uint64_t nodes[2 * LEAVES] = {0}, counters[LEAVES * PLACES / 4];
    Block *node = (Block *)nodes;
    count_from(0, 0, LEAVES * PLACES / 8, counters);
    for (size_t t = 0; t < trees; t++, keys += 6) {
        AesKey key;
        aes_expand(keys, &key);
        size_t unknown = 0;
        for (size_t level = 0, count = 1; level < DEPTH; level++, count *= 2) {
            Block own = ((const Block *)spent)[t * DEPTH + level];
            size_t side = (own[0] & 1) * count;
            if (level) branch(&key, count, nodes, nodes + 2 * count);
            node[unknown] = node[unknown + count] = (Block){0, 0};
            node[unknown + side] = sum_of(count, nodes + 2 * side) ^ ((const Block *)sums)[t * DEPTH + level] ^ own;
            unknown += count - side;
        }
        /* All the sender's leaves sum to Δ, so this is its leaf XOR Δ. */
        node[unknown] = sum_of(LEAVES, nodes);
        clear_low_bits(nodes);
        nodes[2 * unknown] |= 1;
        add_stock(keys + 2, counters, (const Block *)stock, node);
        for (size_t i = 0; i < LEAVES; i++) choices[t * LEAVES + i] = nodes[2 * i] & 1;
        give(keys + 4, nodes, NULL, width, 0, pads + t * LEAVES * (width ? width : 4));
    }
}
ON_EVERY_PATH(regrow,
              (size_t trees, const uint64_t *keys, const uint64_t *sums, const uint64_t *spent, const uint64_t *stock,
               size_t width, uint8_t *choices, uint32_t *pads),
              (trees, keys, sums, spent, stock, width, choices, pads))
