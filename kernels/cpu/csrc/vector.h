// The vector layer. Arithmetic uses the compiler's vector operators; what those cannot say well is declared here,
// and defined by each isa_*.c, which first sets:
//
//   LANES          floats in a vector
//   TILE_ROWS      rows of a float tile four vectors wide that fit in registers
//   DOT_VECTORS    vectors of outputs, 1 or 2, whose unpacked chunk of codes fits in registers
//   DOT_TOKENS     tokens multiplied with those codes side by side, at most 4
//
//   BYTE_CODES_LOWERED_BY   what `dot` takes off each 8-bit code: 128 where it multiplies only signed bytes, else 0
//   BYTE_CODES_LIMIT_PAIRS  whether, with 8-bit codes, inputs 2i and 2i + 1 must add up to at most 128
#pragma once

#include "indices.h"
#include "isa.h"

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

// load_fp8 returns each value divided by this: that is what E4M3's bits mean when moved into a float16.
#define FP8_DIVISOR 256.0f

INLINE floats multiply_add(floats a, floats b, floats c);
INLINE floats larger(floats a, floats b);   // b if either is NaN
INLINE floats smaller(floats a, floats b);  // b if either is NaN
INLINE ints larger_ints(ints a, ints b);
INLINE float sum_of_lanes(floats v);
INLINE float largest_lane(floats v);
INLINE uint32_t sum_of_word_lanes(words v);
INLINE int32_t largest_int_lane(ints v);

INLINE words in_register(words v);  // keeps the compiler from loading it again for each use

// These move LANES elements, at any alignment.
INLINE ints load_uint8(const void *from);
INLINE ints load_int8(const void *from);
INLINE words load_uint16(const void *from);
INLINE floats load_fp8(const void *from);
INLINE floats load_float16(const void *from);
INLINE void store_low_bytes(void *to, words v);
INLINE void store_float16(void *to, floats v);

// A quad holds four columns: one code in each byte of each lane. `look_up` maps codes below 16 through a codebook.
typedef struct lookup lookup;
INLINE lookup load_lookup(const float *codebook);
INLINE void look_up(const lookup *codebook, words quad, floats columns[4]);
INLINE words look_up_bytes(words codebook, words quad);  // the codebook's 16 bytes are repeated to fill the vector
// Among 16 << num_planes bytes. An index has four bits in `quad`, then that `bit` of its byte in each plane.
INLINE words look_up_wide(const uint8_t *table, words quad, const words *planes, const int bit, const int num_planes);

INLINE words high_products(words v, uint32_t by);  // the upper halves of the 64-bit products

// A whole number, in the forms that instruction sets multiply by. Only with 8-bit codes may it pass MAX_MULTIPLIER.
enum { MAX_MULTIPLIER = INT16_MAX };
struct multiplier {
    float as_float;
    uint32_t in_both_halves;
};

// Each lane's dot product of up to eight quads of unsigned codes with signed bytes, the same four in every lane.
// Until it is finished a sum is in the instruction set's own form, and may wrap around.
INLINE words dot_start(words quad, words inputs, const int bits);
INLINE words dot_add(words sum, words quad, words inputs, const int bits);
// Gives sum * by * scales + total.
INLINE floats dot_finish(words sum, const struct multiplier *by, floats scales, floats total, const int bits);

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE words splat_word(uint32_t x) { return x + (words){0}; }
INLINE floats to_floats(ints v) { return __builtin_convertvector(v, floats); }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

INLINE words lane_numbers(void) {
    words numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// The whole indices of `look_up_wide`.
INLINE words with_planes(words quad, const words planes[2], const int bit, const int num_planes) {
    UNROLLED for (int plane = 0; plane < num_planes; plane++) {
        const int place = 4 + plane;
        quad |= (bit < place ? planes[plane] << (place - bit) : planes[plane] >> (bit - place)) & 0x01010101u << place;
    }
    return quad;
}

INLINE floats load(const void *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, floats v) { memcpy(to, &v, sizeof v); }

// The end of a row: lanes from `count` on read as zero, and are not written.
INLINE floats load_first(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    floats v = {0};
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store_first(float *to, floats v, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) store(to, v);
    else memcpy(to, &v, count * sizeof(float));
}

// By address, since it may lie past the end of an array, where C allows no pointer.
INLINE void prefetch(const void *base, int64_t offset) { __builtin_prefetch((void *)((uintptr_t)base + offset), 0); }
INLINE void prefetch_to_write(void *base, int64_t offset) { __builtin_prefetch((void *)((uintptr_t)base + offset), 1); }
