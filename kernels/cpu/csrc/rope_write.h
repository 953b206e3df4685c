// Transforms queries and keys, and stores keys and values in the cache.
#pragma once

#include "cache_read.h"
#include "rowwise.h"

enum { ROPE_TOKENS = 8 };
#define SMALLEST_PEAK 1e-12f  // keeps the scale of an all-zero head above zero

// cosines: a row of the rope table
INLINE void rotate(float *head, const float *cosines, int64_t half) {
    for (int64_t i = 0; i < half; i += LANES) {
        floats cosine = load_first(cosines + i, half - i), sine = load_first(cosines + half + i, half - i);
        floats first = load_first(head + i, half - i), second = load_first(head + half + i, half - i);
        store_first(head + i, first * cosine - second * sine, half - i);
        store_first(head + half + i, second * cosine + first * sine, half - i);
    }
}

static void transform_head(const struct rope_write_call *call, int64_t token, const float *head,
                           const float *norm_weight, float *out) {
    int64_t head_dim = call->cache.head_dim, rotary_dim = call->rotary_dim;
    if (norm_weight) rms_norm(head, norm_weight, (float)call->eps, head_dim, out);
    else memcpy(out, head, head_dim * sizeof(float));
    if (call->rope_table) rotate(out, call->rope_table + call->positions[token] * rotary_dim, rotary_dim / 2);
}

// Multiplies each run of `size` values by a Hadamard matrix over the root of `size`. See `CacheSpec.hadamard_size`.
static void spread_head(float *head, int64_t head_dim, int64_t size) {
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

// Writes whole vectors of codes, and returns their scale.
static float encode_head(const float *head, int64_t head_dim, int element, uint8_t *codes) {
    bool scaled = element == FP8 || element == INT8;
    float limit = element == FP8 ? 448 : 127, scale = 1;
    if (scaled) {
        ints magnitudes = (ints)splat(SMALLEST_PEAK);
        for (int64_t i = 0; i < head_dim; i += LANES)
            magnitudes = larger_ints(magnitudes, magnitude_bits(load_first(head + i, head_dim - i)));
        scale = peak_of_lanes(magnitudes) / limit;
    }
    // Over its scale a value passes the limit by a rounding error at most, and rounds back to it.
    for (int64_t i = 0; i < head_dim; i += LANES) {
        floats values = load_first(head + i, head_dim - i);
        store_elements(codes + i * element_bytes(element), scaled ? values / scale : values, element);
    }
    return scale;
}

INLINE void scatter(uint8_t *to, int64_t stride, const uint8_t *from, int64_t count, const int size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * stride * size, from + i * size, size);
}

static void store_head(const struct cache *cache, int64_t slot, int64_t kv_head, const float *key, const float *value,
                       uint8_t *codes) {
    int64_t block_size = cache->block_size, head_dim = cache->head_dim, offset = slot % block_size;
    int64_t first_slot = (slot / block_size * cache->num_kv_heads + kv_head) * block_size;
    int element = (int)cache->element, size = element_bytes(element);

    float scale = encode_head(key, head_dim, element, codes);
    if (cache->key_scales) cache->key_scales[first_slot + offset] = scale;
    uint8_t *column = cache->keys + (first_slot * head_dim + offset) * size;
    if (size == 1) scatter(column, block_size, codes, head_dim, 1);
    else if (size == 2) scatter(column, block_size, codes, head_dim, 2);
    else scatter(column, block_size, codes, head_dim, 4);

    scale = encode_head(value, value_dim(cache), element, codes);
    if (cache->value_scales) cache->value_scales[first_slot + offset] = scale;
    memcpy(cache->values + (first_slot + offset) * value_dim(cache) * size, codes, value_dim(cache) * size);
}

// scratch: two heads of floats and one of codes
static void rope_write_tokens(const void *job, int64_t task, void *scratch) {
    const struct rope_write_call *call = job;
    int64_t head_dim = call->cache.head_dim, num_kv_heads = call->cache.num_kv_heads, first = task * ROPE_TOKENS;
    float *key = scratch, *normed = key + round_up(head_dim, LANES);
    uint8_t *codes = (uint8_t *)(normed + round_up(head_dim, LANES));
    int64_t hadamard_size = call->cache.element == INT8 ? head_dim & -head_dim : 1;
    for (int64_t token = first; token < min(first + ROPE_TOKENS, call->num_tokens); token++) {
        const float *head = call->qkv + token * call->qkv_stride;
        float *query = call->queries + token * call->num_heads * head_dim;
        for (int64_t i = 0; i < call->num_heads; i++, head += head_dim, query += head_dim) {
            transform_head(call, token, head, call->query_norm, query);
            if (call->query_scales)
                for (int64_t d = 0; d < head_dim; d++) query[d] *= call->query_scales[call->positions[token]];
            if (hadamard_size > 1) spread_head(query, head_dim, hadamard_size);
        }
        for (int64_t i = 0; i < num_kv_heads && !call->only_queries; i++, head += head_dim) {
            const float *value = head + num_kv_heads * head_dim;
            if (call->value_norm) rms_norm(value, call->value_norm, (float)call->eps, head_dim, normed), value = normed;
            transform_head(call, token, head, call->key_norm, key);
            if (hadamard_size > 1) spread_head(key, head_dim, hadamard_size);
            store_head(&call->cache, call->slots[token], i, key, value, codes);
        }
    }
}

static enum status rope_write(struct pool *pool, const void *arguments) {
    const struct rope_write_call *call = arguments;
    const struct cache *cache = &call->cache;
    if (!all_below(call->slots, call->num_tokens, cache->num_blocks * cache->block_size)) return OUT_OF_RANGE;
    if (call->rope_table && !all_below(call->positions, call->num_tokens, call->num_positions)) return OUT_OF_RANGE;
    if (call->query_scales && !all_below(call->positions, call->num_tokens, call->num_query_scales))
        return OUT_OF_RANGE;
    if (!pool_reserve_worker_scratch(pool, 3 * round_up(cache->head_dim, LANES) * sizeof(float))) return OUT_OF_MEMORY;
    pool_run(pool, rope_write_tokens, call, divide_up(call->num_tokens, ROPE_TOKENS));
    return DONE;
}
