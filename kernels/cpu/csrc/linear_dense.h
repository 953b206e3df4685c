// Dense weights, read where they lie: each output is a dot product along a row.
#pragma once

#include "numbers.h"

enum { DENSE_ROWS = 4 };                                // of the weight, in registers at once
enum { DENSE_TASK_ROWS = 32, DENSE_TASK_TOKENS = 96 };  // a task's weights and inputs stay in the L2 cache

INLINE void multiply_dense_tile(const struct linear_call *call, int64_t first_row, int64_t first_token,
                                const int num_tokens, const int element) {
    const struct weight *weight = &call->weight;
    int64_t width = weight->in_features, row_bytes = width * element_bytes(element), k = 0;
    int64_t num_rows = min(DENSE_ROWS, weight->out_features - first_row);
    const float *x = call->x + first_token * call->x_stride;
    const uint8_t *rows[DENSE_ROWS];  // past the end, the last row stands in
    UNROLLED for (int r = 0; r < DENSE_ROWS; r++)
        rows[r] = weight->codes + (first_row + min(r, num_rows - 1)) * row_bytes;

    floats sums[TILE_ROWS][DENSE_ROWS];
    UNROLLED for (int t = 0; t < num_tokens; t++) UNROLLED for (int r = 0; r < DENSE_ROWS; r++) sums[t][r] = splat(0);
    for (; k + LANES <= width; k += LANES) {
        // The next tile's rows, in order, as fast as this tile's are used.
        UNROLLED for (int line = 0; line < DENSE_ROWS * LANES * element_bytes(element); line += CACHE_LINE)
            prefetch(rows[0], DENSE_ROWS * (row_bytes + k * element_bytes(element)) + line);
        UNROLLED for (int r = 0; r < DENSE_ROWS; r++) {
            floats values = load_elements(rows[r] + k * element_bytes(element), element);
            UNROLLED for (int t = 0; t < num_tokens; t++)
                sums[t][r] = multiply_add(values, load(x + t * call->x_stride + k), sums[t][r]);
        }
    }
    float totals[TILE_ROWS][DENSE_ROWS];
    UNROLLED for (int t = 0; t < num_tokens; t++)
        UNROLLED for (int r = 0; r < DENSE_ROWS; r++) totals[t][r] = sum_of_lanes(sums[t][r]);
    for (int r = 0; r < num_rows && k < width; r++) {
        floats values = load_few_elements(rows[r] + k * element_bytes(element), width - k, element);
        for (int t = 0; t < num_tokens; t++)
            totals[t][r] += sum_of_lanes(values * load_few_elements(x + t * call->x_stride + k, width - k, FLOAT32));
    }
    for (int t = 0; t < num_tokens; t++) {
        float *out = call->out + (first_token + t) * call->out_stride + first_row;
        for (int r = 0; r < num_rows; r++) out[r] = totals[t][r] + (weight->bias ? weight->bias[first_row + r] : 0);
    }
}

INLINE void multiply_dense_as(const struct linear_call *call, int64_t task, const int element) {
    int64_t tasks_per_tile = divide_up(call->weight.out_features, DENSE_TASK_ROWS);
    int64_t first_row = task % tasks_per_tile * DENSE_TASK_ROWS, token = task / tasks_per_tile * DENSE_TASK_TOKENS;
    int64_t end_row = min(first_row + DENSE_TASK_ROWS, call->weight.out_features);
    for (int64_t end = min(token + DENSE_TASK_TOKENS, call->num_tokens), count; token < end; token += count) {
        count = end - token >= TILE_ROWS ? TILE_ROWS : min(end - token, 2);
        for (int64_t row = first_row; row < end_row; row += DENSE_ROWS) {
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
    int64_t tasks_per_tile = divide_up(call->weight.out_features, DENSE_TASK_ROWS);
    pool_run(pool, multiply_dense, call, tasks_per_tile * divide_up(call->num_tokens, DENSE_TASK_TOKENS));
    return DONE;
}
