// One strip of an integer weight times inputs rounded to int8. A chunk's dot product is exact, zero point included.
#pragma once

#include "strips.h"

struct rounded_chunk {
    uint32_t quads[QUADS];  // int8 codes
    float scale;
    int32_t negated_sum;  // of the codes
};

// An infinite or NaN input becomes the scale, and so reaches every output.
INLINE void round_chunk(const float *x, struct rounded_chunk *rounded) {
    ints magnitudes = {0};
    UNROLLED for (int i = 0; i < CHUNK; i += LANES) magnitudes = larger_ints(magnitudes, magnitude_bits(load(x + i)));
    float peak = peak_of_lanes(magnitudes), inverse = 127 / (peak > 1e-30f ? peak : 1e-30f);
    words sum = {0};
    UNROLLED for (int i = 0; i < CHUNK; i += LANES) {
        words codes = round_to_words(load(x + i) * inverse);
        store_low_bytes((uint8_t *)rounded->quads + i, codes);
        sum += codes;
    }
    rounded->scale = peak * (1.0f / 127);
    rounded->negated_sum = isfinite(peak) ? -(int32_t)sum_of_word_lanes(sum) : 0;
}

struct unpacked_chunk {
    words quads[DOT_VECTORS][QUADS];
    floats scales[DOT_VECTORS];
    ints zeros[DOT_VECTORS];
};

INLINE void add_rounded_chunk(const struct unpacked_chunk *codes, const struct rounded_chunk *x, floats (*totals)[2],
                              int first_vector, const int num_tokens, const int bits) {
    dot sums[DOT_TOKENS][DOT_VECTORS];
    UNROLLED for (int t = 0; t < num_tokens; t++)
        UNROLLED for (int v = 0; v < DOT_VECTORS; v++)
            sums[t][v] = dot_start(codes->quads[v][0], splat_word(x[t].quads[0]), bits);
    UNROLLED for (int quad = 1; quad < QUADS; quad++)
        UNROLLED for (int t = 0; t < num_tokens; t++)
            UNROLLED for (int v = 0; v < DOT_VECTORS; v++)
                sums[t][v] = dot_add(sums[t][v], codes->quads[v][quad], splat_word(x[t].quads[quad]), bits);
    UNROLLED for (int t = 0; t < num_tokens; t++)
        UNROLLED for (int v = 0; v < DOT_VECTORS; v++) {
            floats *total = &totals[t][first_vector + v];
            ints exact = dot_finish(sums[t][v], codes->zeros[v], x[t].negated_sum, bits);
            *total = multiply_add(to_floats(exact), codes->scales[v] * x[t].scale, *total);
        }
}

// x: [chunks][num_tokens]. A chunk of codes is unpacked once, and stays in registers while all the tokens pass.
INLINE void walk_rounded(const struct weight *weight, int64_t strip, const struct rounded_chunk *x, int64_t num_tokens,
                         floats (*restrict totals)[2], const int bits) {
    struct cursor at = start_of_strip(weight, strip);
    for (int64_t left = weight->num_columns; left > 0; left -= CHUNK, x += num_tokens) {
        prefetch_ahead(&at, INTEGER, bits);
        UNROLLED for (int first = 0; first < 2; first += DOT_VECTORS) {
            struct unpacked_chunk codes;
            UNROLLED for (int v = 0; v < DOT_VECTORS; v++) {
                UNROLLED for (int q = 0; q < QUADS; q++) codes.quads[v][q] = unpack_quad(at.chunk, first + v, q, bits);
                codes.scales[v] = group_scales(&at, first + v);
                codes.zeros[v] = group_zeros(&at, first + v);
            }
            int64_t t = 0;
            for (; t + DOT_TOKENS <= num_tokens; t += DOT_TOKENS)
                add_rounded_chunk(&codes, x + t, totals + t, first, DOT_TOKENS, bits);
            for (; DOT_TOKENS > 2 && t + 2 <= num_tokens; t += 2)
                add_rounded_chunk(&codes, x + t, totals + t, first, 2, bits);
            if (t < num_tokens) add_rounded_chunk(&codes, x + t, totals + t, first, 1, bits);
        }
        at.chunk += chunk_bytes(bits);
        pass_columns(&at, CHUNK);
    }
}

INLINE void multiply_rounded_as(const struct weight *weight, int64_t strip, const struct rounded_chunk *x,
                                int64_t num_tokens, floats (*totals)[2], const int bits) {
    if (num_tokens == 1) walk_rounded(weight, strip, x, 1, totals, bits);
    else walk_rounded(weight, strip, x, num_tokens, totals, bits);
}

static void multiply_rounded(const struct weight *weight, int64_t strip, const struct rounded_chunk *x,
                             int64_t num_tokens, floats (*totals)[2]) {
    switch (weight->bits) {
    case 2: multiply_rounded_as(weight, strip, x, num_tokens, totals, 2); break;
    case 3: multiply_rounded_as(weight, strip, x, num_tokens, totals, 3); break;
    case 4: multiply_rounded_as(weight, strip, x, num_tokens, totals, 4); break;
    default: multiply_rounded_as(weight, strip, x, num_tokens, totals, 8);
    }
}
