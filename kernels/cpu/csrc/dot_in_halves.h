// The vector layer's `dot`, for instruction sets that multiply bytes into 16-bit lanes, two products to a lane.
// Sixteen products of a 4-bit code and an int8 fit in such a lane, so a whole chunk is summed before it is widened.
// Two products of an 8-bit code fit only if the two inputs add up to at most 128, and are widened at once.
#pragma once

#include "vector.h"

enum { BYTE_CODES_LOWERED_BY = 0, BYTE_CODES_LIMIT_PAIRS = true };

typedef uint16_t halves __attribute__((vector_size(4 * LANES)));

INLINE halves byte_products(words codes, words inputs);  // unsigned by signed
INLINE ints widen_pairs(halves v);                       // the signed sum of each lane's halves
INLINE halves add_byte_products(halves sum, words codes, words inputs);
INLINE ints add_wide_products(ints sum, words codes, words inputs);

struct dot {
    words lanes;  // of halves, or of whole sums for 8-bit codes
};

INLINE dot dot_start(words quad, words inputs, const int bits) {
    halves products = byte_products(quad, inputs);
    return (dot){bits == 8 ? (words)widen_pairs(products) : (words)products};
}

INLINE dot dot_add(dot sum, words quad, words inputs, const int bits) {
    if (bits == 8) return (dot){(words)add_wide_products((ints)sum.lanes, quad, inputs)};
    return (dot){(words)add_byte_products((halves)sum.lanes, quad, inputs)};
}

INLINE ints dot_finish(dot sum, const int bits) { return bits == 8 ? (ints)sum.lanes : widen_pairs((halves)sum.lanes); }
