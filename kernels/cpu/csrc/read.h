// Only adds up a buffer, to measure how fast memory can be read.
#pragma once

#include "vector.h"

static void read_row(const void *job, int64_t row, void *scratch) {
    (void)scratch;
    const struct read_call *call = job;
    const int64_t line = CACHE_LINE / sizeof(uint32_t), run_width = call->width / call->num_runs;
    const uint32_t *first = call->rows + row * call->width;
    words sum = {0};
    for (int64_t column = 0; column < run_width; column += line)
        for (int64_t run = 0; run < call->num_runs; run++)
            UNROLLED for (int i = 0; i < line; i += LANES) sum += (words)load(first + run * run_width + column + i);
    call->sums[row] = sum_of_word_lanes(sum);
}

static enum status read_rows(struct pool *pool, const void *arguments) {
    pool_run(pool, read_row, arguments, ((const struct read_call *)arguments)->num_rows);
    return DONE;
}
