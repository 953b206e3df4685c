// The two products of attention for a few rows, as in decoding. Each cached element is used so few times that it goes
// from the cache to a register and no further. The sums are those of attention_staged.h, in the same order.
#pragma once

#include "cache_read.h"

enum { DIRECT_ROWS = 4 };  // in registers at once

// Whole vectors must fit in a block, and whole tiles in a head.
INLINE bool can_read_directly(const struct cache *cache, int64_t num_rows) {
    return num_rows <= 2 * DIRECT_ROWS && cache->block_size % LANES == 0 && cache->head_dim % (4 * LANES) == 0;
}

INLINE void score_keys_as(const struct cache_product *p, const int num_rows, const int element) {
    const struct cache *cache = p->head->cache;
    const int num_vectors = num_rows <= TILE_ROWS ? 4 : 2, size = element_bytes(element), tile = num_vectors * LANES;
    int64_t head_dim = cache->head_dim, key_stride = cache->block_size * size;
    for (int64_t start = p->first / tile * tile; start < p->end; start += tile) {
        const uint8_t *keys[4], *values[4];
        UNROLLED for (int v = 0; v < num_vectors; v++) {
            int64_t position = min(max(start + v * LANES, p->first), p->end - 1) / LANES * LANES;
            struct run run = run_from(p->head, position, p->end);
            keys[v] = cache->keys + (run.first_slot * head_dim + run.offset) * size;
            values[v] = cache->values + (run.first_slot + run.offset) * head_dim * size;
            if (cache->value_scales) prefetch(cache->value_scales + run.first_slot + run.offset, 0);
        }
        floats sums[DIRECT_ROWS][4];
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int v = 0; v < num_vectors; v++) sums[r][v] = splat(0);
        for (int64_t four = 0; four < head_dim; four += 4) {
            UNROLLED for (int v = 0; v < num_vectors; v++)
                UNROLLED for (int line = 0; line < 4 * LANES * size; line += CACHE_LINE)
                    prefetch(values[v], four * LANES * size + line);
            _Pragma("GCC unroll 1") for (int64_t d = four; d < four + 4; d++)
                UNROLLED for (int v = 0; v < num_vectors; v++) {
                    floats key = load_elements(keys[v] + d * key_stride, element);
                    UNROLLED for (int r = 0; r < num_rows; r++)
                        sums[r][v] = multiply_add(splat(p->a[r * p->a_stride + d]), key, sums[r][v]);
                }
        }
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int v = 0; v < num_vectors; v++)
                store(p->c + r * p->c_stride + start % SPAN + v * LANES, sums[r][v]);
    }
}

INLINE void sum_values_as(const struct cache_product *p, const int num_rows, const int element) {
    const struct cache *cache = p->head->cache;
    const int num_vectors = num_rows <= TILE_ROWS ? 4 : 2, size = element_bytes(element), tile = num_vectors * LANES;
    int64_t slot_bytes = cache->head_dim * size, a_stride = p->a_stride;
    for (int64_t column = 0; column < cache->head_dim; column += tile) {
        floats sums[DIRECT_ROWS][4];
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int v = 0; v < num_vectors; v++) sums[r][v] = splat(0);
        const float *weights = p->a + p->first % SPAN;
        struct run run;
        for (int64_t position = p->first; position < p->end; position += run.count) {
            run = run_from(p->head, position, p->end);
            struct run later = position + SPAN < p->length ? run_from(p->head, position + SPAN, p->length) : run;
            if (cache->key_scales) prefetch(cache->key_scales + later.first_slot + later.offset, 0);
            const uint8_t *values = cache->values + (run.first_slot + run.offset) * slot_bytes + column * size;
            const uint8_t *keys = cache->keys + (later.first_slot + later.offset) * slot_bytes + column * size;
            for (int64_t i = 0; i < run.count; i++, weights++) {
                UNROLLED for (int line = 0; line < tile * size; line += CACHE_LINE)
                    prefetch(keys, i * slot_bytes + line);
                UNROLLED for (int v = 0; v < num_vectors; v++) {
                    floats value = load_elements(values + i * slot_bytes + v * LANES * size, element);
                    UNROLLED for (int r = 0; r < num_rows; r++)
                        sums[r][v] = multiply_add(splat(weights[r * a_stride]), value, sums[r][v]);
                }
            }
        }
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int v = 0; v < num_vectors; v++)
                store(p->c + r * p->c_stride + column + v * LANES, sums[r][v]);
    }
}

// Calls a function with the number of rows in a tile, and the cache's element, as constants.
#define WITH_ROWS_AND_ELEMENT(p, left, function)                        \
    ((left) == 1   ? WITH_ELEMENT((p)->head->cache, function, p, 1)     \
     : (left) == 2 ? WITH_ELEMENT((p)->head->cache, function, p, 2)     \
     : (left) == 3 ? WITH_ELEMENT((p)->head->cache, function, p, 3)     \
                   : WITH_ELEMENT((p)->head->cache, function, p, DIRECT_ROWS))

INLINE struct cache_product from_row(const struct cache_product *whole, int64_t row) {
    struct cache_product rest = *whole;
    rest.a += row * rest.a_stride;
    rest.c += row * rest.c_stride;
    return rest;
}

static void score_keys_directly(const struct cache_product *whole) {
    for (int64_t row = 0; row < whole->num_rows; row += DIRECT_ROWS) {
        struct cache_product rest = from_row(whole, row);
        WITH_ROWS_AND_ELEMENT(&rest, whole->num_rows - row, score_keys_as);
    }
}

static void sum_values_directly(const struct cache_product *whole) {
    for (int64_t row = 0; row < whole->num_rows; row += DIRECT_ROWS) {
        struct cache_product rest = from_row(whole, row);
        WITH_ROWS_AND_ELEMENT(&rest, whole->num_rows - row, sum_values_as);
    }
}
