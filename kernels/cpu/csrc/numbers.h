// Number formats and functions, over the vector layer.
#pragma once

#include "vector.h"

// Adding this to a small float rounds it to a whole number, ties to even, and leaves that in the low bits.
#define ROUNDER 0x1.8p23f
#define SMALLEST_PEAK 1e-12f  // keeps the scale of an all-zero head above zero

INLINE words round_to_words(floats x) { return (words)(x + ROUNDER) - (words)splat(ROUNDER); }

// Compared as integers, magnitudes keep their order and NaN is the largest, so a peak never hides one.
INLINE ints magnitude_bits(floats x) { return (ints)x & INT32_MAX; }

INLINE float peak_of_lanes(ints magnitudes) {
    int32_t bits = largest_int_lane(magnitudes);
    float peak;
    memcpy(&peak, &bits, sizeof peak);
    return peak;
}

// Within two units in the last place. It is 0 below -60, so that products stay normal, and stops growing at 88.
INLINE floats exponential(floats x) {
    floats bounded = smaller(splat(88), larger(splat(-60), x));
    floats shifted = multiply_add(bounded, splat(0x1.715476p0f), splat(ROUNDER)), twos = shifted - ROUNDER;
    // ln 2 in two parts, the first short enough for an exact product.
    floats rest = multiply_add(twos, splat(-0x1.7f7d1cp-20f), multiply_add(twos, splat(-0x1.62e4p-1f), bounded));
    const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    floats series = splat(1 / 5040.f);
    UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(taylor[i]));
    return choose(x < -60, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

INLINE int element_bytes(int64_t element) {
    return element == FLOAT32 ? 4 : element == FLOAT16 || element == BFLOAT16 ? 2 : 1;
}

INLINE floats load_elements(const void *from, const int element) {
    switch (element) {
    case FP8: return load_fp8(from);
    case INT8: return to_floats(load_int8(from));
    case FLOAT16: return load_float16(from);
    case BFLOAT16: return (floats)(load_uint16(from) << 16);
    default: return load(from);
    }
}

// Lanes from `count` on read as zero.
static __attribute__((noinline, cold)) floats load_few_elements(const void *from, int64_t count, int element) {
    uint8_t padded[sizeof(floats)] = {0};
    memcpy(padded, from, count * element_bytes(element));
    return load_elements(padded, element);
}

// Drops the low bits of each word, rounding to nearest with ties to even.
INLINE words drop_bits(words bits, const int count) {
    return (bits + ((1u << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

// E4M3 codes of values whose magnitude is at most 448.
INLINE words fp8_codes(floats x) {
    floats magnitude = (floats)magnitude_bits(x);
    words normal = drop_bits((words)magnitude, 20) - ((127 - 7) << 3), subnormal = round_to_words(magnitude * 0x1p9f);
    return (words)choose(magnitude < 0x1p-6f, (floats)subnormal, (floats)normal) | ((words)x >> 24 & 0x80);
}

INLINE void store_bfloat16(void *to, floats x) {
    words codes = (words)choose(x == x, (floats)drop_bits((words)x, 16), (floats)splat_word(0x7FC0));
    uint16_t narrow[LANES];
    for (int lane = 0; lane < LANES; lane++) narrow[lane] = (uint16_t)codes[lane];
    memcpy(to, narrow, sizeof narrow);
}

// FP8 and INT8 take values already scaled into their range.
INLINE void store_elements(void *to, floats x, const int element) {
    switch (element) {
    case FP8: store_low_bytes(to, fp8_codes(x)); break;
    case INT8: store_low_bytes(to, round_to_words(x)); break;
    case FLOAT16: store_float16(to, x); break;
    case BFLOAT16: store_bfloat16(to, x); break;
    default: store(to, x);
    }
}
