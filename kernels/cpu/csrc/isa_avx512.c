// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
#include "isa.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,prfchw,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

enum { LANES = 16, TILE_ROWS = 6, DOT_VECTORS = 2, DOT_TOKENS = 4 };
enum { BYTE_CODES_LOWERED_BY = 0, BYTE_CODES_LIMIT_PAIRS = false };
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE ints larger_ints(ints a, ints b) { return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE float sum_of_lanes(floats v) { return _mm512_reduce_add_ps(v); }
INLINE float largest_lane(floats v) { return _mm512_reduce_max_ps(v); }
INLINE int32_t largest_int_lane(ints v) { return _mm512_reduce_max_epi32((__m512i)v); }

// A checksum wraps, and GCC's _mm512_reduce_add_epi32 adds signed numbers.
INLINE uint32_t sum_of_word_lanes(words v) {
    __m256i eight = _mm256_add_epi32(_mm512_castsi512_si256((__m512i)v), _mm512_extracti64x4_epi64((__m512i)v, 1));
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    __m128i two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
    return (uint32_t)_mm_cvtsi128_si32(two) + (uint32_t)_mm_extract_epi32(two, 1);
}

INLINE words in_register(words v) { return v; }

INLINE ints load_uint8(const void *from) { return (ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE ints load_int8(const void *from) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE words load_uint16(const void *from) { return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE floats load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_low_bytes(void *to, words v) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v)); }

INLINE void store_float16(void *to, floats v) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE floats load_fp8(const void *from) {
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    return _mm512_cvtph_ps(shifted & _mm256_set1_epi16(~0x4000));
}

struct lookup {
    floats values;
};

INLINE lookup load_lookup(const float *codebook) { return (lookup){load(codebook)}; }

INLINE void look_up(const lookup *codebook, words quad, floats columns[4]) {
    UNROLLED for (int i = 0; i < 4; i++) columns[i] = _mm512_permutexvar_ps((__m512i)(quad >> 8 * i), codebook->values);
}

INLINE words look_up_bytes(words codebook, words quad) {
    return (words)_mm512_shuffle_epi8((__m512i)codebook, (__m512i)quad);
}

INLINE words look_up_wide(const uint8_t *table, words quad, const words *planes, const int bit, const int num_planes) {
    const int num_parts = 1 << num_planes;
    __m512i found[4];
    UNROLLED for (int i = 0; i < num_parts; i++) {
        __m512i part = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)(table + 16 * i)));
        found[i] = _mm512_shuffle_epi8(part, (__m512i)quad);
    }
    UNROLLED for (int plane = 0; plane < num_planes; plane++) {
        uint64_t is_set = _mm512_test_epi8_mask((__m512i)planes[plane], (__m512i)splat_word(0x01010101u << bit));
        const int num_left = num_parts >> (plane + 1);
        UNROLLED for (int i = 0; i < num_left; i++)
            found[i] = _mm512_mask_mov_epi8(found[2 * i], is_set, found[2 * i + 1]);
    }
    return (words)found[0];
}

INLINE words high_products(words v, uint32_t by) {
    __m512i even = _mm512_mul_epu32((__m512i)v, (__m512i)splat_word(by));
    __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64((__m512i)v, 32), (__m512i)splat_word(by));
    return (words)_mm512_mask_mov_epi32(_mm512_srli_epi64(even, 32), 0xAAAA, odd);
}

INLINE words dot_add(words sum, words quad, words inputs, const int bits) {
    (void)bits;
    return (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)quad, (__m512i)inputs);
}

INLINE words dot_start(words quad, words inputs, const int bits) { return dot_add((words){0}, quad, inputs, bits); }

INLINE floats dot_finish(words sum, const struct multiplier *by, floats scales, floats total, const int bits) {
    (void)bits;
    return multiply_add(to_floats((ints)sum), scales * by->as_float, total);
}

#include "ops.h"

END_TARGET

const struct isa isa_avx512 = ALL_OPS;
#endif
