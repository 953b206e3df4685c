// The rotation of integer caches (see `CacheSpec.hadamard_size`) and of trellis weights.
#pragma once

#include "vector.h"

// Multiplies each run of values by a Hadamard matrix over the root of its size. Doing so twice changes nothing.
static void spread_head(float *head, int64_t head_dim) {
    int64_t size = head_dim & -head_dim;
    float unit = 1 / __builtin_sqrtf((float)size);
    int64_t half = size < LANES ? 1 : LANES;
    if (size < LANES)
        for (int64_t i = 0; i < head_dim; i++) head[i] *= unit;
    else
        for (int64_t i = 0; i < head_dim; i += LANES) {  // the butterflies within a vector, as one small matrix
            floats sum = {0};
            UNROLLED for (int row = 0; row < LANES; row++) {
                floats signs = {0};
                UNROLLED for (int lane = 0; lane < LANES; lane++) signs[lane] = __builtin_parity(row & lane) ? -1 : 1;
                sum = multiply_add(splat(head[i + row]), signs, sum);
            }
            store(head + i, sum * unit);
        }
    for (; half < size; half *= 2)
        for (float *run = head; run < head + head_dim; run += 2 * half)
            for (int64_t i = 0; i < half; i += LANES) {
                floats first = load_first(run + i, half - i), second = load_first(run + half + i, half - i);
                store_first(run + i, first + second, half - i);
                store_first(run + half + i, first - second, half - i);
            }
}
