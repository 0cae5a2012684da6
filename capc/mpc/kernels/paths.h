/* Each hot kernel of the pairwise vote is compiled once for each kind of processor, and chosen at run time. */

#include <string.h>

#include "common.h"

/* The plainest path is AES-NI on x86-64, and the cryptography extension on ARMv8. */
enum { NO_AES, PLAIN, AVX2, AVX2_VAES, AVX512 };
extern int current_path;

#define ARGUMENTS(...) __VA_ARGS__
#define VARIANT(name, suffix, path, features, parameters, arguments) \
    features static void name##suffix parameters { name##_on(path, ARGUMENTS arguments); }

/* Defines `name` from the inline `name_on`, whose first argument is the path, as a constant. */
#ifdef __x86_64__
#include <immintrin.h>
#define FOR_PLAIN __attribute__((target("aes,popcnt")))
#define FOR_AVX2 __attribute__((target("aes,popcnt,avx2,fma,bmi2")))
#define FOR_AVX2_VAES __attribute__((target("aes,avx2,vaes")))
#define FOR_AVX512 \
    __attribute__((target("aes,popcnt,avx2,fma,bmi2,vaes,avx512f,avx512bw,avx512dq,avx512vl,avx512ifma,avx512vpopcntdq")))
#define ON_EVERY_PATH(name, parameters, arguments)                        \
    VARIANT(name, _plain, PLAIN, FOR_PLAIN, parameters, arguments)        \
    VARIANT(name, _avx2, AVX2, FOR_AVX2, parameters, arguments)           \
    VARIANT(name, _avx512, AVX512, FOR_AVX512, parameters, arguments)     \
    void name parameters {                                                \
        (current_path == AVX512 ? name##_avx512 : current_path >= AVX2 ? name##_avx2 : name##_plain) arguments; \
    }
#else
#define ON_EVERY_PATH(name, parameters, arguments) \
    void name parameters { name##_on(PLAIN, ARGUMENTS arguments); }
#endif

/* aes.c. A block is two words. Both run in constant time, so a key may be secret. */
typedef struct { uint64_t round[11][2]; } AesKey;
void aes_expand(const uint64_t key[2], AesKey *expanded);
void aes_encrypt(const AesKey *key, size_t blocks, const uint64_t *in, uint64_t *out);
