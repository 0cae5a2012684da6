/* Polynomials modulo X^2048 + 1, and matrix products modulo 2^52. See docs/pairwise.md, "Weighted layers".
 *
 * Modulo X^1024 - i, a real polynomial is the complex one with x[k] + i · x[k + 1024]. The transform splits that
 * modulus in two again and again. Its last three levels run on the transpose, so every loop is a whole vector. */

#include "paths.h"

enum { N = 2048, M = N / 2, GROUPS = M / 8, LIMB = 26 };
#define ALIGNED __attribute__((aligned(64)))

/* Adding this to a double below 2^51 leaves its nearest integer in the low bits. */
static const double ROUNDER = 0x1.8p52;
static const uint64_t ROUNDER_BITS = 0x4338000000000000;

INLINE double to_double(uint64_t value) {
    double sum;
    value += ROUNDER_BITS, memcpy(&sum, &value, 8);
    return sum - ROUNDER;
}

INLINE uint64_t to_word(double value) {
    uint64_t bits;
    value += ROUNDER, memcpy(&bits, &value, 8);
    return bits - ROUNDER_BITS;
}

/* The low `bits` of a word, as a signed number. */
INLINE uint64_t centred(uint64_t word, int bits) {
    uint64_t half = (uint64_t)1 << (bits - 1);
    return ((word + half) & (2 * half - 1)) - half;
}

/* Eight butterflies. `step` is 0 where they share a root, and 1 where each has its own. */
INLINE void butterflies(bool forward, double *restrict low, double *restrict high, const double *restrict root, int step) {
#pragma GCC unroll 1
    for (int j = 0; j < 8; j++) {
        double wr = root[j * step], wi = root[M + j * step], ar = low[j], ai = low[M + j], br = high[j], bi = high[M + j];
        if (forward) {
            double tr = br * wr - bi * wi, ti = br * wi + bi * wr;
            low[j] = ar + tr, low[M + j] = ai + ti, high[j] = ar - tr, high[M + j] = ai - ti;
        } else {
            double dr = ar - br, di = ai - bi;
            low[j] = ar + br, low[M + j] = ai + bi, high[j] = dr * wr + di * wi, high[M + j] = di * wr - dr * wi;
        }
    }
}

INLINE void long_level(bool forward, int nodes, double *x, const double *roots) {
    for (int node = 0, half = M / 2 / nodes; node < nodes; node++)
        for (int at = 2 * half * node; at < 2 * half * node + half; at += 8)
            butterflies(forward, x + at, x + at + half, roots + nodes + node, 0);
}

INLINE void short_level(bool forward, int nodes, double *x, const double *roots) {
    for (int node = 0, half = 4 / nodes; node < nodes; node++)
        for (int row = 2 * half * node; row < 2 * half * node + half; row++)
            for (int g = 0; g < GROUPS; g += 8)
                butterflies(forward, x + row * GROUPS + g, x + (row + half) * GROUPS + g, roots + (nodes + node) * GROUPS + g, 1);
}

/* Spoils x. */
INLINE void transform(double *restrict x, const double *roots, double *restrict spectrum) {
    for (int nodes = 1; nodes < GROUPS; nodes *= 2) long_level(true, nodes, x, roots);
    for (int part = 0; part < N; part += M)
        for (int g = 0; g < GROUPS; g++)
            for (int row = 0; row < 8; row++) spectrum[part + row * GROUPS + g] = x[part + 8 * g + row];
    for (int nodes = 1; nodes < 8; nodes *= 2) short_level(true, nodes, spectrum, roots);
}

/* The polynomial whose spectrum is the product of these two. */
INLINE void multiply(const double *restrict a, const double *restrict b, const double *roots, double *restrict x) {
    ALIGNED double spectrum[N];
    for (int i = 0; i < M; i++) {
        spectrum[i] = (a[i] * b[i] - a[M + i] * b[M + i]) * (1.0 / M);
        spectrum[M + i] = (a[i] * b[M + i] + a[M + i] * b[i]) * (1.0 / M);
    }
    for (int nodes = 4; nodes; nodes /= 2) short_level(false, nodes, spectrum, roots);
    for (int part = 0; part < N; part += M)
        for (int g = 0; g < GROUPS; g++)
            for (int row = 0; row < 8; row++) x[part + 8 * g + row] = spectrum[part + row * GROUPS + g];
    for (int nodes = GROUPS / 2; nodes; nodes /= 2) long_level(false, nodes, x, roots);
}

INLINE void transform_small(const int8_t *restrict small, const double *roots, double *restrict spectrum) {
    ALIGNED double x[N];
    for (int i = 0; i < N; i++) x[i] = small[i];
    transform(x, roots, spectrum);
}

INLINE void transform_words(const uint64_t *restrict words, int bits, const double *roots, double *restrict spectrum) {
    ALIGNED double x[N];
    for (int i = 0; i < N; i++) x[i] = to_double(centred(words[i], bits));
    transform(x, roots, spectrum);
}

/* The ones among 42 random bits, less 21. */
INLINE void small_from_on(int path, size_t count, const uint64_t *restrict random, int8_t *restrict small) {
    for (size_t i = 0; i < count; i++) small[i] = __builtin_popcountll(random[i] >> 22) - 21;
}
ON_EVERY_PATH(small_from, (size_t count, const uint64_t *random, int8_t *small), (count, random, small))

/* Add public[i] · small[t], exactly modulo 2^52, to the first `used` coefficients in sums[t][i].
 * Two limbs keep every value below 2^41, far from where a double's rounding could reach a unit. */
INLINE void add_ring_products_on(int path, size_t secrets, size_t publics, size_t used, const int8_t *small,
                                 const uint64_t *public, const double *roots, double *spectra, uint64_t *sums) {
    ALIGNED double low[N], high[N], x[N], y[N];
    ALIGNED uint64_t rest[N];
    for (size_t t = 0; t < secrets; t++) transform_small(small + t * N, roots, spectra + t * N);
    for (size_t i = 0; i < publics; i++, public += N) {
        for (int k = 0; k < N; k++) rest[k] = (public[k] - centred(public[k], LIMB)) >> LIMB;
        transform_words(public, LIMB, roots, low), transform_words(rest, LIMB, roots, high);
        for (size_t t = 0; t < secrets; t++) {
            uint64_t *restrict sum = sums + (t * publics + i) * used;
            multiply(low, spectra + t * N, roots, x), multiply(high, spectra + t * N, roots, y);
            for (size_t k = 0; k < used; k++) sum[k] += to_word(x[k]) + (to_word(y[k]) << LIMB);
        }
    }
}
ON_EVERY_PATH(add_ring_products,
              (size_t secrets, size_t publics, size_t used, const int8_t *small, const uint64_t *public,
               const double *roots, double *spectra, uint64_t *sums),
              (secrets, publics, used, small, public, roots, spectra, sums))

/* The last step of a layer, for each row of each batch: sums ± 2^12 · large · small, with 24 bits rounded away.
 * The answerer has `sums` and a small polynomial for each row; the querier a large one for each row, and the minus. */
INLINE void finish_rows_on(int path, size_t batch, size_t rows, size_t used, const uint64_t *large, const int8_t *small,
                           const uint64_t *sums, const double *roots, uint32_t *shares) {
    ALIGNED double common[N], own[N], x[N];
    for (size_t b = 0; b < batch; b++) {
        if (sums) transform_words(large + b * N, 40, roots, common);
        else transform_small(small + b * N, roots, common);
        for (size_t row = b * rows; row < (b + 1) * rows; row++) {
            if (sums) transform_small(small + row * N, roots, own);
            else transform_words(large + row * N, 40, roots, own);
            multiply(common, own, roots, x);
            uint32_t *restrict share = shares + row * used;
            if (sums) for (size_t k = 0; k < used; k++) share[k] = (sums[row * used + k] + (to_word(x[k]) << 12) + (1 << 23)) >> 24;
            else for (size_t k = 0; k < used; k++) share[k] = ((1 << 23) - (to_word(x[k]) << 12)) >> 24;
        }
    }
}
ON_EVERY_PATH(finish_rows,
              (size_t batch, size_t rows, size_t used, const uint64_t *large, const int8_t *small, const uint64_t *sums,
               const double *roots, uint32_t *shares),
              (batch, rows, used, large, small, sums, roots, shares))

enum { ROWS = 6, COLUMNS = 32, INNER = 128 };

#ifdef __x86_64__
FOR_AVX512 static void tile_by_ifma(size_t inner, const uint64_t *w[ROWS], const uint64_t (*x)[COLUMNS], uint64_t (*tile)[COLUMNS]) {
    __m512i sums[ROWS][4] = {0};
    for (size_t k = 0; k < inner; k++)
#pragma GCC unroll 6
        for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++)
                sums[row][j] = _mm512_madd52lo_epu64(sums[row][j], _mm512_set1_epi64(w[row][k]), _mm512_load_si512(x[k] + 8 * j));
    memcpy(tile, sums, sizeof sums);
}
#endif

/* Add weights (batch, rows, inner) times x (batch, inner, columns) to sums, modulo 2^52. */
INLINE void add_products_on(int path, size_t batch, size_t rows, size_t inner, size_t columns, const uint64_t *weights,
                            const uint64_t *x, uint64_t *sums) {
    ALIGNED uint64_t panel[INNER][COLUMNS] = {0}, tile[ROWS][COLUMNS];
    for (size_t b = 0; b < batch; b++, weights += rows * inner, x += inner * columns, sums += rows * columns)
        for (size_t from = 0; from < inner; from += INNER)
            for (size_t left = 0; left < columns; left += COLUMNS) {
                size_t depth = inner - from < INNER ? inner - from : INNER, width = columns - left < COLUMNS ? columns - left : COLUMNS;
                for (size_t k = 0; k < depth; k++) memcpy(panel[k], x + (from + k) * columns + left, width * 8);
                for (size_t top = 0; top < rows; top += ROWS) {
                    size_t height = rows - top < ROWS ? rows - top : ROWS;
                    const uint64_t *w[ROWS];
                    for (size_t row = 0; row < ROWS; row++) w[row] = weights + (top + (row < height ? row : 0)) * inner + from;
#ifdef __x86_64__
                    if (path == AVX512) tile_by_ifma(depth, w, panel, tile);
                    else
#endif
                        for (size_t row = 0; row < height; row++) {
                            uint64_t sum[COLUMNS] = {0};
                            for (size_t k = 0; k < depth; k++)
                                for (int j = 0; j < COLUMNS; j++) sum[j] += w[row][k] * panel[k][j];
                            memcpy(tile[row], sum, sizeof sum);
                        }
                    for (size_t row = 0; row < height; row++)
                        for (size_t j = 0; j < width; j++) sums[(top + row) * columns + left + j] += tile[row][j];
                }
            }
}
ON_EVERY_PATH(add_products,
              (size_t batch, size_t rows, size_t inner, size_t columns, const uint64_t *weights, const uint64_t *x,
               uint64_t *sums),
              (batch, rows, inner, columns, weights, x, sums))

/* The low `bits` (8 to 56) of each word, end to end. Both need eight spare bytes after the packed ones. */
void pack_bits(size_t count, int bits, const uint64_t *words, uint8_t *packed) {
    uint64_t pending = 0, mask = ((uint64_t)1 << bits) - 1;
    for (size_t i = 0, filled = 0; i < count; i++) {
        pending |= (words[i] & mask) << filled, filled += bits;
        memcpy(packed, &pending, 8);
        packed += filled / 8, pending >>= filled & 56, filled %= 8;
    }
}

void unpack_bits(size_t count, int bits, const uint8_t *packed, uint64_t *words) {
    for (size_t i = 0; i < count; i++) {
        uint64_t word;
        memcpy(&word, packed + i * bits / 8, 8);
        words[i] = word >> i * bits % 8 & (((uint64_t)1 << bits) - 1);
    }
}
