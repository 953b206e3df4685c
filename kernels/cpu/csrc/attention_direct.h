// The two products of attention for a few rows, as in decoding. Each cached element is used so few times that it goes
// from the cache to a register and no further. The sums are those of attention_staged.h, in the same order.
#pragma once

#include "cache_read.h"

enum { DIRECT_ROWS = 4 };           // in registers at once
enum { STRETCH = 4 * LANES };       // positions that are read together
enum { STOPS_AHEAD = 64 / LANES };  // how far fetching runs before reading

// Whole vectors must fit in a block, and whole tiles in a head.
INLINE bool can_read_directly(const struct cache *cache, int64_t num_rows) {
    bool fits = cache->block_size % LANES == 0 && cache->head_dim % STRETCH == 0;
    return num_rows <= 2 * DIRECT_ROWS && fits && !cache->latent_dim;
}

// The memory that a span reads, in order. A stop is LANES positions' worth of keys or of values.
// Blocks are scattered, so the hardware cannot guess the next.
struct route {
    int64_t start, num_stops;       // the first position, and the stops of the keys; the values have as many
    struct run runs[SPAN / LANES];  // of each stop
    const uint8_t *stops[2 * SPAN / LANES + STOPS_AHEAD];  // keys, values, and the start of the span that follows
};

// Positions outside the span borrow the place of one inside.
INLINE struct run run_of_stop(const struct cached_span *span, int64_t position) {
    return run_from(&span->head, min(max(position, span->first), span->end - 1) / LANES * LANES, span->end);
}

static void plan_route(const struct cached_span *span, const struct cached_span *next, struct route *route) {
    const struct cache *cache = span->head.cache;
    int64_t key_size = key_bytes(cache), value_size = value_bytes(cache), start = span->first / STRETCH * STRETCH;
    int64_t count = (round_up(span->end, STRETCH) - start) / LANES;
    route->start = start, route->num_stops = count;
    for (int64_t i = 0; i < count; i++) {
        struct run run = route->runs[i] = run_of_stop(span, start + i * LANES);
        route->stops[i] = cache->keys + (run.first_slot + run.offset) * key_size;
        route->stops[count + i] = cache->values + (run.first_slot + run.offset) * value_size;
    }
    for (int64_t i = 0; i < STOPS_AHEAD; i++) {
        struct run run = run_of_stop(next, next->first + i * LANES);
        route->stops[2 * count + i] = cache->keys + (run.first_slot + run.offset) * key_size;
    }
}

INLINE void fetch_bytes(const uint8_t *stop, int64_t offset, const int count) {
    UNROLLED for (int line = 0; line < count; line += CACHE_LINE) prefetch(stop, offset + line);
}

INLINE void score_keys_as(const struct cache_product *p, const struct route *route, const int num_rows,
                          const int element) {
    const struct cache *cache = p->span->head.cache;
    const int num_vectors = num_rows <= TILE_ROWS ? 4 : 2, size = element_bytes(element);
    const int steps_per_line = (int)max(CACHE_LINE / (LANES * size), 1);
    int64_t head_dim = cache->head_dim, key_stride = cache->block_size * size;
    for (int64_t stop = 0; stop < route->num_stops; stop += num_vectors) {
        const uint8_t *keys[4];
        UNROLLED for (int v = 0; v < num_vectors; v++) {
            struct run run = route->runs[stop + v];
            keys[v] = cache->keys + (run.first_slot * head_dim + run.offset) * size;
            prefetch_scale(cache->key_scales, run.first_slot + run.offset, element);
            prefetch_scale(cache->value_scales, run.first_slot + run.offset, element);
        }
        floats sums[DIRECT_ROWS][4];
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int v = 0; v < num_vectors; v++) sums[r][v] = splat(0);
        for (int64_t d = 0; d < head_dim;) {
            UNROLLED for (int v = 0; v < num_vectors; v++)
                prefetch(route->stops[stop + v + STOPS_AHEAD], d * LANES * size);
            _Pragma("GCC unroll 1") for (int64_t end = d + steps_per_line; d < end; d++)
                UNROLLED for (int v = 0; v < num_vectors; v++) {
                    floats key = load_elements(keys[v] + d * key_stride, element);
                    UNROLLED for (int r = 0; r < num_rows; r++)
                        sums[r][v] = multiply_add(splat(p->a[r * p->a_stride + d]), key, sums[r][v]);
                }
        }
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int v = 0; v < num_vectors; v++)
                store(p->c + r * p->c_stride + route->start % SPAN + (stop + v) * LANES, sums[r][v]);
    }
}

INLINE void sum_values_as(const struct cache_product *p, const struct route *route, const int num_rows,
                          const int element) {
    const struct cached_span *span = p->span;
    const int num_vectors = num_rows <= TILE_ROWS ? 4 : 2, size = element_bytes(element), tile = num_vectors * LANES;
    int64_t head_dim = span->head.cache->head_dim, slot_bytes = head_dim * size, c_stride = p->c_stride;
    const uint8_t *const *stops = route->stops + route->num_stops;
    for (int64_t first_stop = 0; first_stop < route->num_stops; first_stop += STRETCH / LANES)
        for (int64_t column = 0; column < head_dim; column += tile) {
            floats sums[DIRECT_ROWS][4];
            float *out = p->c + column;
            UNROLLED for (int r = 0; r < num_rows; r++)
                UNROLLED for (int v = 0; v < num_vectors; v++)
                    sums[r][v] = first_stop ? load(out + r * c_stride + v * LANES) : splat(0);
            _Pragma("GCC unroll 1") for (int64_t stop = first_stop; stop < first_stop + STRETCH / LANES; stop++) {
                fetch_bytes(stops[stop + STOPS_AHEAD], column * LANES * size, tile * LANES * size);
                int64_t start = route->start + stop * LANES, first = max(start, span->first);
                const uint8_t *values = stops[stop] + (first - start) * slot_bytes + column * size;
                const float *weights = p->a + first % SPAN;
                for (int64_t i = 0; i < min(start + LANES, span->end) - first; i++, values += slot_bytes)
                    UNROLLED for (int v = 0; v < num_vectors; v++) {
                        floats value = load_elements(values + v * LANES * size, element);
                        UNROLLED for (int r = 0; r < num_rows; r++)
                            sums[r][v] = multiply_add(splat(weights[r * SCORE_STRIDE + i]), value, sums[r][v]);
                    }
            }
            UNROLLED for (int r = 0; r < num_rows; r++)
                UNROLLED for (int v = 0; v < num_vectors; v++) store(out + r * c_stride + v * LANES, sums[r][v]);
        }
}

// Calls a function with the number of rows in a tile, and the cache's element, as constants.
#define WITH_ROWS_AND_ELEMENT(p, route, left, function)                           \
    ((left) == 1   ? WITH_ELEMENT((p)->span->head.cache, function, p, route, 1)   \
     : (left) == 2 ? WITH_ELEMENT((p)->span->head.cache, function, p, route, 2)   \
     : (left) == 3 ? WITH_ELEMENT((p)->span->head.cache, function, p, route, 3)   \
                   : WITH_ELEMENT((p)->span->head.cache, function, p, route, DIRECT_ROWS))

INLINE struct cache_product from_row(const struct cache_product *whole, int64_t row) {
    struct cache_product rest = *whole;
    rest.a += row * rest.a_stride;
    rest.c += row * rest.c_stride;
    return rest;
}

static NOINLINE void score_keys_directly(const struct cache_product *whole, const struct route *route) {
    for (int64_t row = 0; row < whole->num_rows; row += DIRECT_ROWS) {
        struct cache_product rest = from_row(whole, row);
        WITH_ROWS_AND_ELEMENT(&rest, route, whole->num_rows - row, score_keys_as);
    }
}

static NOINLINE void sum_values_directly(const struct cache_product *whole, const struct route *route) {
    for (int64_t row = 0; row < whole->num_rows; row += DIRECT_ROWS) {
        struct cache_product rest = from_row(whole, row);
        WITH_ROWS_AND_ELEMENT(&rest, route, whole->num_rows - row, sum_values_as);
    }
}
