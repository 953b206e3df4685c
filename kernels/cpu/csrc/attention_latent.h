// MLA's two products with the latents. Each latent is converted for all the rows at once, and so for all heads. The
// first product brings a span's latents from memory, and the second finds them in the L2 cache.
#pragma once

#include "attention_staged.h"
#include "linear_dense.h"

// What is converted at a time stays in the L1 cache: a few whole latents to score, or a few columns of a stage to sum.
enum { SCORED_LATENTS = 8, SUMMED_COLUMNS = 64 };

INLINE int64_t latent_stage_floats(const struct cache *cache) {
    return max(SCORED_LATENTS * round_up(cache->latent_dim, LANES), STAGE * SUMMED_COLUMNS);
}

INLINE void convert_latents(const uint8_t *codes, int64_t latent_dim, int64_t count, int64_t num_columns,
                            float *restrict out, const int element) {
    const int size = element_bytes(element);
    int64_t whole = num_columns / LANES * LANES;
    for (int64_t i = 0; i < count; i++, codes += latent_dim * size, out += round_up(num_columns, LANES)) {
        _Pragma("GCC unroll 4") for (int64_t column = 0; column < whole; column += LANES)
            store(out + column, load_elements(codes + column * size, element));
        if (whole < num_columns)
            store(out + whole, load_few_elements(codes + whole * size, num_columns - whole, element));
    }
}

// out: [end - first][num_columns, in whole vectors]
static void read_latents(const struct cached_head *head, int64_t first, int64_t end, int64_t first_column,
                         int64_t num_columns, float *out) {
    const struct cache *cache = head->cache;
    int64_t width = cache->latent_dim, stride = round_up(num_columns, LANES);
    for (struct run run; first < end; first += run.count, out += run.count * stride) {
        run = run_from(head, first, end);
        const uint8_t *codes = value_at(cache, run);
        if (cache->element == INT4)
            convert_int4_values(codes, width, run.count, first_column, first_column + num_columns, out, stride);
        else
            WITH_ELEMENT(cache, convert_latents, codes + first_column * element_bytes(cache->element), width, run.count,
                         num_columns, out);
    }
}

// c = a @ latents.T. A latent lies as a dense weight's row does, so this is a small linear layer.
static void score_latents(const struct cache_product *p, float *staged) {
    const struct cached_head *head = &p->span->head;
    const struct cache *cache = head->cache;
    int64_t width = cache->latent_dim, end = p->span->end;
    struct linear_call call = {.weight = {.element = FLOAT32, .in_features = width, .codes = (uint8_t *)staged},
                               .num_tokens = p->num_rows, .x = p->a, .x_stride = p->a_stride,
                               .out_stride = p->c_stride};
    for (int64_t from = p->span->first, to; from < end; from = to) {
        to = min(from + SCORED_LATENTS, end);
        read_latents(head, from, to, 0, width, staged);
        for (int64_t i = 1; i < to - from && width % LANES; i++)  // a weight's rows have no padding
            memmove(staged + i * width, staged + i * round_up(width, LANES), width * sizeof(float));
        prefetch_values(head, to, min(to + SCORED_LATENTS, end));
        call.weight.out_features = to - from, call.out = p->c + from % SPAN;
        dense_linear(NULL, &call);
    }
}

static void sum_latents(const struct cache_product *p, float *staged) {
    int64_t width = p->span->head.cache->latent_dim;
    for (int64_t column = 0; column < width; column += SUMMED_COLUMNS) {
        int64_t num_columns = min(SUMMED_COLUMNS, width - column);
        for (int64_t from = p->span->first, to; from < p->span->end; from = to) {
            to = min(from + STAGE, p->span->end);
            read_latents(&p->span->head, from, to, column, num_columns, staged);
            multiply(&(struct product){.a = p->a + from % SPAN, .a_stride = p->a_stride,
                                       .b = staged, .b_stride = round_up(num_columns, LANES),
                                       .c = p->c + column, .c_stride = p->c_stride,
                                       .num_rows = p->num_rows, .depth = to - from,
                                       .num_vectors = divide_up(num_columns, LANES),
                                       .from_zero = from == p->span->first});
        }
    }
}
