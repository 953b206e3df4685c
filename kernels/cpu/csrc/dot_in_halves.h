// The vector layer's `dot`, for instruction sets that multiply bytes into 16-bit lanes.
// Sixteen products of a 4-bit code and an int8 fit in such a lane, so a whole chunk is summed before it is widened.
// An 8-bit code counts as two 4-bit codes.
#pragma once

#include "vector.h"

typedef uint16_t halves __attribute__((vector_size(4 * LANES)));

INLINE halves byte_products(words codes, words inputs);  // unsigned by signed, two to a lane
INLINE halves add_byte_products(halves sum, words codes, words inputs);
INLINE ints add_half_pairs(halves v, const int factor);  // signed, times the factor
INLINE ints multiply_low_halves(ints small, int32_t factor);

struct dot {
    halves low, high;
};

INLINE dot dot_start(words quad, words inputs, const int bits) {
    if (bits < 8) return (dot){byte_products(quad, inputs), {0}};
    return (dot){byte_products(quad & 0x0F0F0F0F, inputs), byte_products(quad >> 4 & 0x0F0F0F0F, inputs)};
}

INLINE dot dot_add(dot sum, words quad, words inputs, const int bits) {
    sum.low = add_byte_products(sum.low, bits == 8 ? quad & 0x0F0F0F0F : quad, inputs);
    if (bits == 8) sum.high = add_byte_products(sum.high, quad >> 4 & 0x0F0F0F0F, inputs);
    return sum;
}

INLINE ints dot_finish(dot sum, ints zeros, int32_t negated_sum, const int bits) {
    ints total = multiply_low_halves(zeros, negated_sum) + add_half_pairs(sum.low, 1);
    return bits == 8 ? total + add_half_pairs(sum.high, 16) : total;
}
