// The two products of attention for many rows or any shape: keys and values are first turned into floats, a stage at a
// time and once for all the rows.
#pragma once

#include "cache_read.h"
#include "matmul.h"

enum { STAGE = 64 };                  // positions converted at a time: their floats stay in the L1 cache
enum { KEY_STRIDE = STAGE + LANES };  // a vector may be stored from any position of a stage

INLINE bool is_near_end(const struct cache *cache, struct run run) {
    return (num_slots(cache) - run.first_slot - cache->block_size) * cache->head_dim < LANES;
}

INLINE void convert_keys(const struct cache *cache, struct run run, float *restrict out, const bool near_end,
                         const int element) {
    int64_t head_dim = cache->head_dim, block_size = cache->block_size, size = num_slots(cache) * head_dim;
    const uint8_t *keys = cache->keys;
    for (int64_t i = 0; i < run.count; i += LANES) {
        int64_t index = run.first_slot * head_dim + run.offset + i;
        _Pragma("GCC unroll 4") for (int64_t d = 0; d < head_dim; d++, index += block_size)
            store(out + d * KEY_STRIDE + i, load_within(keys, index, size, near_end, element));
    }
}

INLINE void convert_values(const struct cache *cache, struct run run, float *restrict out, const bool near_end,
                           const int element) {
    int64_t head_dim = cache->head_dim, size = num_slots(cache) * head_dim;
    int64_t first = (run.first_slot + run.offset) * head_dim;
    const uint8_t *values = cache->values;
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < run.count * head_dim; i += LANES)
        store(out + i, load_within(values, first + i, size, near_end, element));
}

static void convert_int4_keys(const struct cache *cache, struct run run, float *restrict out) {
    int64_t head_dim = cache->head_dim, block_size = cache->block_size, plane_bytes = head_dim / 4 * block_size;
    int64_t size = num_slots(cache) * key_bytes(cache);
    const uint8_t *keys = cache->keys;
    for (int64_t i = 0; i < run.count; i += LANES) {
        int64_t index = run.first_slot * key_bytes(cache) + run.offset + i;
        for (int64_t d = 0; d < head_dim; d += 4, index += block_size) {
            ints planes[3];
            UNROLLED for (int plane = 0; plane < 3; plane++) {
                int64_t at = index + plane * plane_bytes;
                planes[plane] = at + LANES > size ? load_few_bytes(keys + at, size - at) : load_int8(keys + at);
            }
            UNROLLED for (int code = 0; code < 4; code++)
                store(out + (d + code) * KEY_STRIDE + i, key_code(planes, code));
        }
    }
}

// out: [head_dim][KEY_STRIDE], pointing at the column of `first`. Later columns get whatever follows in the cache.
static void read_keys(const struct cached_head *head, int64_t first, int64_t end, float *out) {
    const struct cache *cache = head->cache;
    for (struct run run; first < end; first += run.count, out += run.count) {
        run = run_from(head, first, end);
        if (cache->element == INT4) convert_int4_keys(cache, run, out);
        else if (is_near_end(cache, run)) convert_keys(cache, run, out, true, (int)cache->element);
        else WITH_ELEMENT(cache, convert_keys, cache, run, out, false);
    }
}

// out: [end - first][head_dim], and one vector to spare.
static void read_values(const struct cached_head *head, int64_t first, int64_t end, float *out) {
    const struct cache *cache = head->cache;
    int64_t width = cache->head_dim;
    for (struct run run; first < end; first += run.count, out += run.count * width) {
        run = run_from(head, first, end);
        if (cache->element == INT4)
            convert_int4_values(value_at(cache, run), width, run.count, 0, width, out, width);
        else if (is_near_end(cache, run)) convert_values(cache, run, out, true, (int)cache->element);
        else WITH_ELEMENT(cache, convert_values, cache, run, out, false);
    }
}

static void prefetch_blocks(const struct cached_head *head, const uint8_t *codes, const void *scales,
                            int64_t slot_bytes, int64_t first, int64_t end) {
    for (struct run run; first < end; first += run.count) {
        run = run_from(head, first, end);
        int64_t slot = run.first_slot + run.offset;
        for (int64_t i = 0; i < run.count * slot_bytes; i += CACHE_LINE) prefetch(codes, slot * slot_bytes + i);
        prefetch_scale(scales, slot, (int)head->cache->element);
    }
}

INLINE void prefetch_keys(const struct cached_head *head, int64_t first, int64_t end) {
    prefetch_blocks(head, head->cache->keys, head->cache->key_scales, key_bytes(head->cache), first, end);
}

INLINE void prefetch_values(const struct cached_head *head, int64_t first, int64_t end) {
    prefetch_blocks(head, head->cache->values, head->cache->value_scales, value_bytes(head->cache), first, end);
}

// While keys are read, their values are fetched; while values are read, the keys of the span that follows.
// staged: [head_dim + 1][KEY_STRIDE], in both functions
static void score_keys_in_stages(const struct cache_product *p, float *staged) {
    const struct cache *cache = p->span->head.cache;
    for (int64_t from = p->span->first, to; from < p->span->end; from = to) {
        int64_t aligned = from / LANES * LANES;
        to = min(from / STAGE * STAGE + STAGE, p->span->end);
        if (!cache->latent_dim) prefetch_values(&p->span->head, from, to);
        read_keys(&p->span->head, from, to, staged + from % STAGE);
        multiply(&(struct product){.a = p->a, .a_stride = p->a_stride,
                                   .b = staged + aligned % STAGE, .b_stride = KEY_STRIDE,
                                   .c = p->c + aligned % SPAN, .c_stride = p->c_stride,
                                   .num_rows = p->num_rows, .depth = cache->head_dim,
                                   .num_vectors = divide_up(to - aligned, LANES), .from_zero = true});
    }
}

static void sum_values_in_stages(const struct cache_product *p, const struct cached_span *next, float *staged) {
    const struct cache *cache = p->span->head.cache;
    for (int64_t from = p->span->first, to; from < p->span->end; from = to) {
        to = min(from + STAGE, p->span->end);
        int64_t later = next->first + from - p->span->first;
        prefetch_keys(&next->head, later, min(later + STAGE, next->end));
        read_values(&p->span->head, from, to, staged);
        multiply(&(struct product){.a = p->a + from % SPAN, .a_stride = p->a_stride,
                                   .b = staged, .b_stride = cache->head_dim,
                                   .c = p->c, .c_stride = p->c_stride,
                                   .num_rows = p->num_rows, .depth = to - from,
                                   .num_vectors = divide_up(cache->head_dim, LANES),
                                   .from_zero = from == p->span->first});
    }
}
