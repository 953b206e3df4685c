// Dense weights, read where they lie: each output is a dot product along a row. A tile takes one row from each quarter
// of the weight, so that a thread reads four long runs of memory.
#pragma once

#include "numbers.h"

enum { DENSE_ROWS = 4 };                                // of the weight, in registers at once
enum { DENSE_TASK_TILES = 8, DENSE_TASK_TOKENS = 96 };  // a task's weights and inputs stay in the L2 cache
enum { DENSE_PREFETCH_BYTES = 512 };

INLINE int64_t dense_tiles(const struct weight *weight) { return divide_up(weight->out_features, DENSE_ROWS); }

INLINE void multiply_dense_tile(const struct linear_call *call, int64_t first_row, int64_t first_token,
                                const int num_tokens, const int element) {
    const struct weight *weight = &call->weight;
    int64_t width = weight->in_features, row_bytes = width * element_bytes(element), k = 0;
    int64_t rows_apart = dense_tiles(weight), last_row = weight->out_features - 1;
    const float *x = call->x + first_token * call->x_stride;
    const uint8_t *rows[DENSE_ROWS];  // past the end, the last row stands in
    UNROLLED for (int r = 0; r < DENSE_ROWS; r++)
        rows[r] = weight->codes + min(first_row + r * rows_apart, last_row) * row_bytes;

    floats sums[TILE_ROWS][DENSE_ROWS];
    UNROLLED for (int t = 0; t < num_tokens; t++) UNROLLED for (int r = 0; r < DENSE_ROWS; r++) sums[t][r] = splat(0);
    for (; k + LANES <= width; k += LANES) {
        UNROLLED for (int r = 0; r < DENSE_ROWS; r++) {
            prefetch(rows[r], k * element_bytes(element) + DENSE_PREFETCH_BYTES);
            floats values = load_elements(rows[r] + k * element_bytes(element), element);
            UNROLLED for (int t = 0; t < num_tokens; t++)
                sums[t][r] = multiply_add(values, load(x + t * call->x_stride + k), sums[t][r]);
        }
    }
    float totals[TILE_ROWS][DENSE_ROWS];
    UNROLLED for (int t = 0; t < num_tokens; t++)
        UNROLLED for (int r = 0; r < DENSE_ROWS; r++) totals[t][r] = sum_of_lanes(sums[t][r]);
    for (int r = 0; r < DENSE_ROWS && k < width; r++) {
        floats values = load_few_elements(rows[r] + k * element_bytes(element), width - k, element);
        for (int t = 0; t < num_tokens; t++)
            totals[t][r] += sum_of_lanes(values * load_few_elements(x + t * call->x_stride + k, width - k, FLOAT32));
    }
    for (int t = 0; t < num_tokens; t++) {
        float *out = call->out + (first_token + t) * call->out_stride;
        for (int64_t r = 0, row = first_row; r < DENSE_ROWS && row <= last_row; r++, row += rows_apart)
            out[row] = totals[t][r] + (weight->bias ? weight->bias[row] : 0);
    }
}

INLINE void multiply_dense_as(const struct linear_call *call, int64_t task, const int element) {
    int64_t num_tiles = dense_tiles(&call->weight), tasks_per_token = divide_up(num_tiles, DENSE_TASK_TILES);
    int64_t first_row = task % tasks_per_token * DENSE_TASK_TILES, token = task / tasks_per_token * DENSE_TASK_TOKENS;
    int64_t end_row = min(first_row + DENSE_TASK_TILES, num_tiles);
    for (int64_t end = min(token + DENSE_TASK_TOKENS, call->num_tokens), count; token < end; token += count) {
        count = end - token >= TILE_ROWS ? TILE_ROWS : min(end - token, 2);
        for (int64_t row = first_row; row < end_row; row++) {
            if (count == TILE_ROWS) multiply_dense_tile(call, row, token, TILE_ROWS, element);
            else if (count == 2) multiply_dense_tile(call, row, token, 2, element);
            else multiply_dense_tile(call, row, token, 1, element);
        }
    }
}

static void multiply_dense(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const struct linear_call *call = job;
    if (call->weight.element == FLOAT16) multiply_dense_as(call, task, FLOAT16);
    else if (call->weight.element == BFLOAT16) multiply_dense_as(call, task, BFLOAT16);
    else multiply_dense_as(call, task, FLOAT32);
}

static enum status dense_linear(struct pool *pool, const struct linear_call *call) {
    int64_t tasks_per_token = divide_up(dense_tiles(&call->weight), DENSE_TASK_TILES);
    pool_run(pool, multiply_dense, call, tasks_per_token * divide_up(call->num_tokens, DENSE_TASK_TOKENS));
    return DONE;
}
