// AVX2 with FMA and F16C: Haswell, Zen and later.
#include "isa.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")

enum { LANES = 8, TILE_ROWS = 3, DOT_VECTORS = 1, DOT_TOKENS = 4 };
#include "dot_in_halves.h"
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE ints larger_ints(ints a, ints b) { return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }

// Three exchanges bring every lane together with every other.
INLINE floats exchange(floats v, const int step) {
    if (step == 0) return _mm256_permute2f128_ps(v, v, 1);
    return step == 1 ? _mm256_permute_ps(v, 0x4E) : _mm256_permute_ps(v, 0xB1);
}

INLINE float sum_of_lanes(floats v) {
    UNROLLED for (int step = 0; step < 3; step++) v += exchange(v, step);
    return v[0];
}

INLINE float largest_lane(floats v) {
    UNROLLED for (int step = 0; step < 3; step++) v = larger(v, exchange(v, step));
    return v[0];
}

INLINE uint32_t sum_of_word_lanes(words v) {
    UNROLLED for (int step = 0; step < 3; step++) v += (words)exchange((floats)v, step);
    return v[0];
}

INLINE int32_t largest_int_lane(ints v) {
    UNROLLED for (int step = 0; step < 3; step++) v = larger_ints(v, (ints)exchange((floats)v, step));
    return v[0];
}

INLINE words in_register(words v) {
    __asm__("" : "+x"(v));
    return v;
}

INLINE ints load_uint8(const void *from) { return (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE ints load_int8(const void *from) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE words load_uint16(const void *from) { return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE floats load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_float16(void *to, floats v) { _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

INLINE floats load_fp8(const void *from) {
    __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    // Attention's sums need every register, so the mask must stay in memory.
    static const __m128i mask = {~0x4000400040004000, ~0x4000400040004000};
    __asm__("vpand %1, %0, %0" : "+x"(shifted) : "m"(mask));
    return _mm256_cvtph_ps(shifted);
}

INLINE void store_low_bytes(void *to, words v) {
    __m256i fours = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0C080400));
    _mm_storel_epi64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

// A byte shuffle has 16 entries where a float shuffle has 8, so each of a value's four bytes is looked up apart.
struct lookup {
    __m256i planes[4];
};

INLINE lookup load_lookup(const float *codebook) {
    lookup result;
    for (int plane = 0; plane < 4; plane++) {
        uint8_t bytes[16];
        store_low_bytes(bytes, (words)load(codebook) >> 8 * plane);
        store_low_bytes(bytes + 8, (words)load(codebook + 8) >> 8 * plane);
        result.planes[plane] = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)bytes));
    }
    return result;
}

INLINE void look_up(const lookup *codebook, words quad, floats columns[4]) {
    __m128i by_column = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m256i codes = _mm256_shuffle_epi8((__m256i)quad, _mm256_broadcastsi128_si256(by_column)), bytes[4];
    UNROLLED for (int plane = 0; plane < 4; plane++) bytes[plane] = _mm256_shuffle_epi8(codebook->planes[plane], codes);
    __m256i low = _mm256_unpacklo_epi8(bytes[0], bytes[1]), high = _mm256_unpacklo_epi8(bytes[2], bytes[3]);
    columns[0] = (floats)_mm256_unpacklo_epi16(low, high);
    columns[1] = (floats)_mm256_unpackhi_epi16(low, high);
    low = _mm256_unpackhi_epi8(bytes[0], bytes[1]), high = _mm256_unpackhi_epi8(bytes[2], bytes[3]);
    columns[2] = (floats)_mm256_unpacklo_epi16(low, high);
    columns[3] = (floats)_mm256_unpackhi_epi16(low, high);
}

INLINE words look_up_bytes(words codebook, words quad) {
    return (words)_mm256_shuffle_epi8((__m256i)codebook, (__m256i)quad);
}

INLINE words look_up_wide(const uint8_t *table, words quad, const words *planes, const int bit, const int num_planes) {
    const int num_parts = 1 << num_planes;
    __m256i found[4];
    UNROLLED for (int i = 0; i < num_parts; i++) {
        __m256i part = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(table + 16 * i)));
        found[i] = _mm256_shuffle_epi8(part, (__m256i)quad);
    }
    // Given the intrinsic, GCC adds a comparison wherever one mask serves twice.
    UNROLLED for (int plane = 0; plane < num_planes; plane++) {
        const int num_left = num_parts >> (plane + 1);
        UNROLLED for (int i = 0; i < num_left; i++)
            __asm__("vpblendvb %3, %2, %1, %0"
                    : "=x"(found[i]) : "x"(found[2 * i]), "x"(found[2 * i + 1]), "x"(planes[plane] << (7 - bit)));
    }
    return (words)found[0];
}

INLINE words high_products(words v, uint32_t by) {
    __m256i even = _mm256_mul_epu32((__m256i)v, (__m256i)splat_word(by));
    __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64((__m256i)v, 32), (__m256i)splat_word(by));
    return (words)_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA);
}

INLINE halves byte_products(words codes, words inputs) {
    return (halves)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}

INLINE ints widen_pairs(halves v) { return (ints)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1)); }

INLINE floats multiply_pairs(halves v, const struct multiplier *by) {
    return to_floats((ints)_mm256_madd_epi16((__m256i)v, (__m256i)splat_word(by->in_both_halves)));
}

// Left to itself, GCC does all the products first, and runs out of registers.
INLINE halves add_byte_products(halves sum, words codes, words inputs) {
    __m256i products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(codes), "x"(inputs));
    return sum;
}

INLINE ints add_wide_products(ints sum, words codes, words inputs) {
    __m256i products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(products) : "x"(codes), "x"(inputs), "x"(_mm256_set1_epi16(1)));
    return sum;
}

#include "ops.h"

END_TARGET

const struct isa isa_avx2 = ALL_OPS;
#endif
