// A small float matrix product for operands that are already in the L1 or L2 cache.
#pragma once

#include "vector.h"

// c[rows, columns] += a[rows, depth] @ b[depth, columns], each sum in order of depth.
struct product {
    const float *a, *b;
    float *c;
    int64_t a_stride, b_stride, c_stride;
    int64_t num_rows, depth, num_vectors;  // the depth is at least 1, and columns come in whole vectors
    bool from_zero;                        // c holds nothing yet
};

INLINE void multiply_tile(const struct product *p, int64_t row, int64_t vector, const int num_rows,
                          const int num_vectors) {
    const float *a = p->a + row * p->a_stride, *b = p->b + vector * LANES;
    float *c = p->c + row * p->c_stride + vector * LANES;
    int64_t c_stride = p->c_stride;
    floats sums[TILE_ROWS][4];
    UNROLLED for (int r = 0; r < num_rows; r++)
        UNROLLED for (int v = 0; v < num_vectors; v++)
            sums[r][v] = p->from_zero ? splat(0) : load(c + r * c_stride + v * LANES);
    int64_t k = 0;
    do {  // if the loop might not run, GCC would keep the sums on the stack
        UNROLLED for (int v = 0; v < num_vectors; v++)
            UNROLLED for (int r = 0; r < num_rows; r++)
                sums[r][v] = multiply_add(splat(a[r * p->a_stride + k]), load(b + v * LANES), sums[r][v]);
        b += p->b_stride;
    } while (++k < p->depth);
    UNROLLED for (int r = 0; r < num_rows; r++)
        UNROLLED for (int v = 0; v < num_vectors; v++) store(c + r * c_stride + v * LANES, sums[r][v]);
}

INLINE void multiply_rows(const struct product *p, int64_t row, const int num_rows) {
    int64_t vector = 0;
    for (; vector + 4 <= p->num_vectors; vector += 4) multiply_tile(p, row, vector, num_rows, 4);
    for (; vector + 2 <= p->num_vectors; vector += 2) multiply_tile(p, row, vector, num_rows, 2);
    if (vector < p->num_vectors) multiply_tile(p, row, vector, num_rows, 1);
}

static void multiply(const struct product *p) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= p->num_rows; row += TILE_ROWS) multiply_rows(p, row, TILE_ROWS);
    if (TILE_ROWS > 4 && p->num_rows - row == 4) multiply_rows(p, row, 4), row += 4;
    if (TILE_ROWS > 3 && p->num_rows - row >= 3) multiply_rows(p, row, 3), row += 3;
    if (p->num_rows - row == 2) multiply_rows(p, row, 2);
    if (p->num_rows - row == 1) multiply_rows(p, row, 1);
}
