/* The kernels' declarations, read by the C compiler and by cffi. Each takes values in blocks of 64:
 * a row of 64 words holds one value in each word, and a 64-bit word holds one bit of each value.
 * Results come last. */

/* packing.c */
void pack(size_t blocks, const uint32_t values[][64], uint32_t packed[][56]);
void unpack(size_t blocks, const uint32_t packed[][56], uint32_t values[][64]);
void split(size_t count, const uint64_t *words, uint32_t *low, uint16_t *high);
void join(size_t count, const uint32_t *low, const uint16_t *high, uint64_t *words);
void transpose(size_t blocks, const uint64_t columns[][128], uint64_t labels[][128]);

/* compare.c */
void leaves(size_t blocks, const uint32_t c[][64], const uint64_t masks[][19], const uint64_t dealt[][85],
            bool leads, uint64_t wires[][14], uint64_t kept[][4]);
void root(size_t blocks, const uint64_t opened[][14], const uint64_t kept[][4], const uint64_t masks[][19],
          const uint64_t dealt[][85], bool leads, uint64_t wires[][4], uint64_t *rest);
void sign(size_t blocks, const uint64_t opened[][4], const uint64_t *rest, const uint64_t masks[][19],
          const uint64_t dealt[][85], bool leads, uint64_t *share);
void deal_comparison(size_t blocks, const uint32_t r[][64], const uint64_t masks[][19],
                     const uint64_t pads[][85], uint64_t dealt[][85], uint64_t *m);

/* select.c */
void deal_bit(size_t blocks, const uint64_t *m, const uint32_t pads[][64], uint32_t dealt[][64]);
void deal_product(size_t blocks, const uint64_t *m, const uint32_t r[][64], const uint32_t pads[][64],
                  uint32_t dealt[][64]);
void convert(size_t blocks, const uint64_t *opened, const uint32_t m[][64], bool leads, uint32_t share[][64]);
void rectify(size_t blocks, const uint64_t *opened, const uint32_t c[][64], const uint32_t m[][64],
             const uint32_t r[][64], const uint32_t mr[][64], bool leads, uint32_t share[][64]);
void deal_wrap(size_t blocks, const uint64_t *s, const uint64_t mask[][64], const uint32_t pads[][40],
               uint32_t dealt[][40]);
void top_clear(size_t blocks, const uint32_t low[][64], const uint64_t *s, uint64_t *opened);
void wrap_share(size_t blocks, const uint64_t *opened, const uint64_t mask[][64], const uint32_t dealt[][40],
                uint32_t share[][40]);
void widen(size_t blocks, const uint64_t *opened, const uint32_t low[][64], const uint32_t theirs[][40],
           const uint32_t dealt[][40], uint64_t masked[][64]);

/* product.c. False if memory ran out. */
bool product(size_t batch, size_t rows, size_t inner, size_t columns, size_t size, const uint64_t *weights,
             const uint64_t *x, const uint64_t *taps, const uint64_t *places, bool portable, uint32_t *out);
