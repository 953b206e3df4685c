// The AVX-512 code, compiled for an AVX2 CPU: SIMDe defines its instructions, and this file those that SIMDe 0.7 lacks.
#include "isa.h"

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#undef BEGIN_TARGET
#undef END_TARGET
#define BEGIN_TARGET(features)
#define END_TARGET

#define SIXTEEN(type) type __attribute__((vector_size(16 * sizeof(type))))
#define CONVERT(v, from, to) __builtin_convertvector((SIXTEEN(from))(v), SIXTEEN(to))

#define _mm512_cvtepi32_epi8(v) ((__m128i)CONVERT(v, uint32_t, uint8_t))
#define _mm512_cvtepi8_epi32(v) ((__m512i)CONVERT(v, int8_t, int32_t))
#define _mm512_cvtepu8_epi32(v) ((__m512i)CONVERT(v, uint8_t, uint32_t))
#define _mm512_cvtepu16_epi32(v) ((__m512i)CONVERT(v, uint16_t, uint32_t))

typedef union {
    __m512 whole;
    __m256 halves[2];
} in_halves;

static inline __m512 widen(__m256i v) {
    return (in_halves){.halves = {_mm256_cvtph_ps(_mm256_castsi256_si128(v)),
                                  _mm256_cvtph_ps(_mm256_extracti128_si256(v, 1))}}.whole;
}

#define NARROW_HALF(v, half, rounding) _mm256_cvtps_ph((in_halves){v}.halves[half], rounding)
#define _mm512_cvtph_ps(v) widen(v)
#define _mm512_cvtps_ph(v, rounding) _mm256_set_m128i(NARROW_HALF(v, 1, rounding), NARROW_HALF(v, 0, rounding))

#define SUM(a, b) ((a) + (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define REDUCE(v, type, join)                                                               \
    ({                                                                                      \
        SIXTEEN(type) lanes = (SIXTEEN(type))(v);                                           \
        for (int width = 8; width; width /= 2)                                              \
            for (int i = 0; i < width; i++) lanes[i] = join(lanes[i], lanes[i + width]);    \
        lanes[0];                                                                           \
    })
#define _mm512_reduce_add_ps(v) REDUCE(v, float, SUM)
#define _mm512_reduce_max_ps(v) REDUCE(v, float, LARGER)
#define _mm512_reduce_max_epi32(v) REDUCE(v, int32_t, LARGER)

#include "isa_avx512.c"
