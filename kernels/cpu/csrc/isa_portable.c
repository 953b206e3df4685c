// Any little-endian CPU: the compiler turns 16-byte vectors into whatever its baseline has.
#include "isa.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the layouts number a word's bytes from its low end");

enum { LANES = 4, TILE_ROWS = 3, DOT_VECTORS = 1, DOT_TOKENS = 1 };
#include "dot_in_halves.h"
#include "numbers.h"
#include "vector.h"

typedef int16_t signed_halves __attribute__((vector_size(4 * LANES)));

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
INLINE ints larger_ints(ints a, ints b) { return (ints)choose(a > b, (floats)a, (floats)b); }
INLINE float sum_of_lanes(floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE uint32_t sum_of_word_lanes(words v) { return v[0] + v[1] + v[2] + v[3]; }
INLINE int32_t largest_int_lane(ints v) { return (int32_t)max(max(v[0], v[1]), max(v[2], v[3])); }

INLINE float largest_lane(floats v) {
    v = larger(v, (floats){v[2], v[3], v[0], v[1]});
    return v[0] > v[1] ? v[0] : v[1];
}

INLINE words in_register(words v) { return v; }

INLINE ints load_uint8(const void *from) {
    const uint8_t *bytes = from;
    return (ints){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE ints load_int8(const void *from) { return (ints)((words)load_uint8(from) << 24) >> 24; }

INLINE words load_uint16(const void *from) {
    uint16_t narrow[LANES];
    memcpy(narrow, from, sizeof narrow);
    return (words){narrow[0], narrow[1], narrow[2], narrow[3]};
}

INLINE floats from_float16(words bits) {
    ints magnitude = (ints)(bits & 0x7FFF);
    ints normal = (magnitude << 13) + ((127 - 15) << 23);
    normal |= (magnitude >= 0x7C00) & 0x7F800000;  // infinity and NaN
    floats value = choose(magnitude < 0x400, to_floats(magnitude) * 0x1p-24f, (floats)normal);
    return (floats)((words)value | (bits & 0x8000) << 16);
}

INLINE floats load_float16(const void *from) { return from_float16(load_uint16(from)); }
INLINE floats load_fp8(const void *from) { return from_float16((words)load_int8(from) << 7 & 0xBF80); }

INLINE void store_low_bytes(void *to, words v) {
    for (int lane = 0; lane < LANES; lane++) ((uint8_t *)to)[lane] = (uint8_t)v[lane];
}

INLINE void store_float16(void *to, floats v) {
    floats magnitude = smaller(splat(0x1p16f), (floats)magnitude_bits(v));  // 2^16 gets the code of infinity
    words normal = drop_bits((words)magnitude, 13) - ((127 - 15) << 10);
    floats finite = choose(magnitude < 0x1p-14f, (floats)round_to_words(magnitude * 0x1p24f), (floats)normal);
    words codes = (words)choose(v == v, finite, (floats)splat_word(0x7E00)) | ((words)v >> 16 & 0x8000);
    uint16_t narrow[LANES] = {codes[0], codes[1], codes[2], codes[3]};
    memcpy(to, narrow, sizeof narrow);
}

struct lookup {
    const float *values;
};

INLINE lookup load_lookup(const float *codebook) { return (lookup){codebook}; }

INLINE void look_up(const lookup *codebook, words quad, floats columns[4]) {
    const float *values = codebook->values;
    UNROLLED for (int i = 0; i < 4; i++) {
        words codes = quad >> 8 * i & 15;
        columns[i] = (floats){values[codes[0]], values[codes[1]], values[codes[2]], values[codes[3]]};
    }
}

// Inlined into every kernel, this would take most of the time that the library takes to compile.
static NOINLINE words look_up_each_byte(const uint8_t *levels, words quad) {
    uint8_t codes[sizeof quad];
    memcpy(codes, &quad, sizeof codes);
    // Whole words, since a vector that is written byte by byte goes through memory each time.
    uint32_t found[LANES] = {0};
    UNROLLED for (int i = 0; i < 4 * LANES; i++) found[i / 4] |= (uint32_t)levels[codes[i]] << 8 * (i % 4);
    return (words){found[0], found[1], found[2], found[3]};
}

INLINE words look_up_bytes(words codebook, words quad) { return look_up_each_byte((const uint8_t *)&codebook, quad); }

INLINE words look_up_wide(const uint8_t *table, words quad, const words *planes, const int bit, const int num_planes) {
    return look_up_each_byte(table, with_planes(quad, planes, bit, num_planes));
}

INLINE words high_products(words v, uint32_t by) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) v[lane] = (uint32_t)((uint64_t)v[lane] * by >> 32);
    return v;
}

INLINE halves byte_products(words codes, words inputs) {
    halves even = (halves)((signed_halves)((halves)inputs << 8) >> 8), odd = (halves)((signed_halves)inputs >> 8);
    return ((halves)codes & 0xFF) * even + ((halves)codes >> 8) * odd;
}

INLINE halves add_byte_products(halves sum, words codes, words inputs) { return sum + byte_products(codes, inputs); }
INLINE ints widen_pairs(halves v) { return ((ints)((words)v << 16) >> 16) + ((ints)v >> 16); }

INLINE floats multiply_pairs(halves v, const struct multiplier *by) {
    return to_floats(widen_pairs(v)) * by->as_float;
}

INLINE ints add_wide_products(ints sum, words codes, words inputs) {
    return sum + widen_pairs(byte_products(codes, inputs));
}

#include "ops.h"

const struct isa isa_portable = ALL_OPS;
