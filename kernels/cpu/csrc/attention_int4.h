// attention_direct.h for the int4 cache, where one load gives several dimensions.
#pragma once

#include "attention_direct.h"

INLINE void score_int4_keys_as(const struct cache_product *p, const struct route *route, const int num_rows) {
    const struct cache *cache = p->span->head.cache;
    const int num_vectors = TILE_ROWS > 4 ? 4 : 2;  // each takes three registers for its planes
    int64_t head_dim = cache->head_dim, block_size = cache->block_size, plane_bytes = head_dim / 4 * block_size;
    for (int64_t stop = 0; stop < route->num_stops; stop += num_vectors) {
        const uint8_t *keys[4];
        UNROLLED for (int v = 0; v < num_vectors; v++) {
            struct run run = route->runs[stop + v];
            keys[v] = cache->keys + run.first_slot * key_bytes(cache) + run.offset;
            prefetch_scale(cache->key_scales, run.first_slot + run.offset, INT4);
            prefetch_scale(cache->value_scales, run.first_slot + run.offset, INT4);
        }
        int64_t bits_ahead = stop + STOPS_AHEAD < route->num_stops ? KEY_BITS : VALUE_BITS;
        floats sums[DIRECT_ROWS][4];
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int v = 0; v < num_vectors; v++) sums[r][v] = splat(0);
        int64_t d = 0, offset = 0, fetched = 0;
        do {
            UNROLLED for (int v = 0; v < num_vectors; v++) {
                prefetch(route->stops[stop + v + STOPS_AHEAD], fetched);
                ints planes[3];
                UNROLLED for (int i = 0; i < 3; i++) planes[i] = load_int8(keys[v] + offset + i * plane_bytes);
                UNROLLED for (int i = 0; i < 4; i++) {
                    floats key = key_code(planes, i);
                    UNROLLED for (int r = 0; r < num_rows; r++)
                        sums[r][v] = multiply_add(splat(p->a[r * p->a_stride + d + i]), key, sums[r][v]);
                }
            }
            offset += block_size, fetched += bits_ahead * LANES / 2;
        } while ((d += 4) < head_dim);
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int v = 0; v < num_vectors; v++)
                store(p->c + r * p->c_stride + route->start % SPAN + (stop + v) * LANES, sums[r][v]);
    }
}

// Vectors 0 and 2 of a tile are even dimensions, and 1 and 3 the odd ones beside them.
INLINE void sum_int4_values_as(const struct cache_product *p, const struct route *route, const int num_rows) {
    const struct cached_span *span = p->span;
    const int num_vectors = num_rows < TILE_ROWS ? 4 : 2, tile_bytes = num_vectors / 2 * LANES;
    int64_t half = span->head.cache->head_dim / 2, c_stride = p->c_stride;
    const uint8_t *const *stops = route->stops + route->num_stops;
    for (int64_t first_stop = 0; first_stop < route->num_stops; first_stop += STRETCH / LANES)
        for (int64_t column = 0; column < half; column += tile_bytes) {
            floats sums[DIRECT_ROWS][4];
            float *out = p->c + column;
            UNROLLED for (int r = 0; r < num_rows; r++)
                UNROLLED for (int v = 0; v < num_vectors; v++)
                    sums[r][v] = first_stop ? load(out + r * c_stride + v % 2 * half + v / 2 * LANES) : splat(0);
            _Pragma("GCC unroll 1") for (int64_t stop = first_stop; stop < first_stop + STRETCH / LANES; stop++) {
                const uint8_t *ahead = stops[stop + STOPS_AHEAD];
                if (stop + STOPS_AHEAD < route->num_stops) fetch_bytes(ahead, column * LANES, tile_bytes * LANES);
                else fetch_bytes(ahead, column * LANES * 3 / 2, tile_bytes * LANES * 3 / 2);  // keys
                int64_t start = route->start + stop * LANES, first = max(start, span->first);
                const uint8_t *values = stops[stop] + (first - start) * half + column;
                const float *weights = p->a + first % SPAN;
                for (int64_t i = 0; i < min(start + LANES, span->end) - first; i++, values += half)
                    UNROLLED for (int v = 0; v < num_vectors; v++) {
                        floats value = value_code(load_int8(values + v / 2 * LANES), v % 2);
                        UNROLLED for (int r = 0; r < num_rows; r++)
                            sums[r][v] = multiply_add(splat(weights[r * SCORE_STRIDE + i]), value, sums[r][v]);
                    }
            }
            UNROLLED for (int r = 0; r < num_rows; r++)
                UNROLLED for (int v = 0; v < num_vectors; v++)
                    store(out + r * c_stride + v % 2 * half + v / 2 * LANES, sums[r][v]);
        }
}

#define WITH_ROWS(p, route, left, function)  \
    ((left) == 1   ? function(p, route, 1)   \
     : (left) == 2 ? function(p, route, 2)   \
     : (left) == 3 ? function(p, route, 3)   \
                   : function(p, route, DIRECT_ROWS))

static NOINLINE void score_int4_keys(const struct cache_product *whole, const struct route *route) {
    for (int64_t row = 0; row < whole->num_rows; row += DIRECT_ROWS) {
        struct cache_product rest = from_row(whole, row);
        WITH_ROWS(&rest, route, whole->num_rows - row, score_int4_keys_as);
    }
}

static NOINLINE void sum_int4_values(const struct cache_product *whole, const struct route *route) {
    for (int64_t row = 0; row < whole->num_rows; row += DIRECT_ROWS) {
        struct cache_product rest = from_row(whole, row);
        WITH_ROWS(&rest, route, whole->num_rows - row, sum_int4_values_as);
    }
}
