// The codes of the int4 cache: 6 bits for a key's and 4 for a value's. `CacheSpec` has their layout.
//
// A byte holds two neighbours of a value, so a vector of bytes gives the even dimensions or the odd ones. Attention
// therefore sums values in *split order*, the even dimensions and then the odd ones, and sorts only its result.
#pragma once

#include "hadamard.h"
#include "numbers.h"

enum { KEY_BITS = 6, VALUE_BITS = 4 };

// Code `index` of the four that a byte from each of a key's three planes holds.
INLINE floats key_code(const ints planes[3], const int index) {
    if (index < 3) return to_floats(planes[index] >> 2);
    return to_floats((ints)((words)planes[2] << 30) >> 26 | (planes[1] & 3) << 2 | (planes[0] & 3));
}

INLINE floats value_code(ints bytes, const bool is_odd) {
    return to_floats(is_odd ? bytes >> 4 : (ints)((words)bytes << 28) >> 28);
}

// Lanes from `count` on read as zero.
static __attribute__((noinline, cold)) ints load_few_bytes(const uint8_t *from, int64_t count) {
    uint8_t padded[LANES] = {0};
    memcpy(padded, from, count);
    return load_int8(padded);
}

INLINE void convert_nibbles(const uint8_t *bytes, int64_t count, float *restrict out, const bool is_odd) {
    if (count >= LANES) {
        for (int64_t i = 0; i < count - LANES; i += LANES) store(out + i, value_code(load_int8(bytes + i), is_odd));
        store(out + count - LANES, value_code(load_int8(bytes + count - LANES), is_odd));
    } else if (count > 0) {
        store_first(out, value_code(load_few_bytes(bytes, count), is_odd), count);
    }
}

// Columns [first, end) of consecutive values, in split order.
static void convert_int4_values(const uint8_t *codes, int64_t width, int64_t count, int64_t first, int64_t end,
                                float *restrict out, int64_t out_stride) {
    int64_t half = width / 2, first_odd = min(max(first, half), end);
    for (int64_t i = 0; i < count; i++, codes += half, out += out_stride) {
        if (first < first_odd) convert_nibbles(codes + first, first_odd - first, out, false);
        if (first_odd < end) convert_nibbles(codes + first_odd - half, end - first_odd, out + first_odd - first, true);
    }
}

// Makes a query fit the cached latents. spare: [width]
static void spread_and_split(const float *query, int64_t width, float *spare, float *out) {
    spread_head(memcpy(spare, query, width * sizeof(float)), width);
    for (int64_t i = 0; i < width / 2; i++) out[i] = spare[2 * i], out[width / 2 + i] = spare[2 * i + 1];
}

// The reverse, for a weighted sum of cached values.
static void join_and_spread(const float *sums, int64_t width, float weight, float *restrict out) {
    for (int64_t i = 0; i < width / 2; i++)
        out[2 * i] = sums[i] / weight, out[2 * i + 1] = sums[width / 2 + i] / weight;
    spread_head(out, width);
}

// Writes whole vectors of codes, a byte each. Returns their bfloat16 scale.
static uint16_t round_to_codes(const float *head, int64_t width, int bits, uint8_t *codes) {
    ints magnitudes = (ints)splat(SMALLEST_PEAK);
    floats highest = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        magnitudes = larger_ints(magnitudes, magnitude_bits(load_first(head + i, width - i)));
        highest = larger(load_first(head + i, width - i), highest);
    }
    float peak = peak_of_lanes(magnitudes), limit = (float)(1 << (bits - 1));
    uint16_t rounded[LANES];
    store_bfloat16(rounded, splat((largest_lane(highest) == peak ? -peak : peak) / limit));
    floats scale = load_elements(rounded, BFLOAT16);
    for (int64_t i = 0; i < width; i += LANES) {
        floats levels = load_first(head + i, width - i) / scale;
        store_low_bytes(codes + i, round_to_words(smaller(splat(limit - 1), larger(splat(-limit), levels))));
    }
    return rounded[0];
}

// A key's bytes lie `stride` apart.
static void pack_key(const uint8_t *codes, int64_t width, uint8_t *restrict to, int64_t stride) {
    for (int64_t plane = 0; plane < 3; plane++)
        for (int64_t i = 0; i < width; i += 4, to += stride)
            *to = (uint8_t)(codes[i + plane] << 2 | (codes[i + 3] >> 2 * plane & 3));
}

static void pack_value(const uint8_t *codes, int64_t width, uint8_t *restrict to) {
    for (int64_t i = 0; i < width / 2; i++) to[i] = (uint8_t)(codes[2 * i + 1] << 4 | (codes[2 * i] & 15));
}
