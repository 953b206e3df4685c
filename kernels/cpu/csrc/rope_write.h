// Transforms queries and keys, and stores keys and values in the cache.
#pragma once

#include "cache_read.h"
#include "rowwise.h"

enum { ROPE_TOKENS = 8 };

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

static void store_int4_head(const struct cache *cache, int64_t first_slot, int64_t offset, const float *key,
                            float *value, uint8_t *codes) {
    uint16_t *key_scales = cache->key_scales, *value_scales = cache->value_scales;
    key_scales[first_slot + offset] = round_to_codes(key, cache->head_dim, KEY_BITS, codes);
    pack_key(codes, cache->head_dim, cache->keys + first_slot * key_bytes(cache) + offset, cache->block_size);
    spread_head(value, value_dim(cache));
    value_scales[first_slot + offset] = round_to_codes(value, value_dim(cache), VALUE_BITS, codes);
    pack_value(codes, value_dim(cache), cache->values + (first_slot + offset) * value_bytes(cache));
}

// It may overwrite the value.
static void store_head(const struct cache *cache, int64_t slot, int64_t kv_head, const float *key, float *value,
                       uint8_t *codes) {
    int64_t block_size = cache->block_size, head_dim = cache->head_dim, offset = slot % block_size;
    int64_t first_slot = (slot / block_size * cache->num_kv_heads + kv_head) * block_size;
    int element = (int)cache->element, size = element_bytes(element);
    if (element == INT4) {
        store_int4_head(cache, first_slot, offset, key, value, codes);
        return;
    }

    float *key_scales = cache->key_scales, *value_scales = cache->value_scales;
    float scale = encode_head(key, head_dim, element, codes);
    if (key_scales) key_scales[first_slot + offset] = scale;
    uint8_t *column = cache->keys + (first_slot * head_dim + offset) * size;
    if (size == 1) scatter(column, block_size, codes, head_dim, 1);
    else if (size == 2) scatter(column, block_size, codes, head_dim, 2);
    else scatter(column, block_size, codes, head_dim, 4);

    scale = encode_head(value, value_dim(cache), element, codes);
    if (value_scales) value_scales[first_slot + offset] = scale;
    memcpy(cache->values + (first_slot + offset) * value_dim(cache) * size, codes, value_dim(cache) * size);
}

// scratch: two heads of floats and one of codes
static void rope_write_tokens(const void *job, int64_t task, void *scratch) {
    const struct rope_write_call *call = job;
    int64_t head_dim = call->cache.head_dim, num_kv_heads = call->cache.num_kv_heads, first = task * ROPE_TOKENS;
    float *key = scratch, *value = key + round_up(head_dim, LANES);
    uint8_t *codes = (uint8_t *)(value + round_up(head_dim, LANES));
    bool spreads = call->cache.element == INT8 || call->cache.element == INT4;
    for (int64_t token = first; token < min(first + ROPE_TOKENS, call->num_tokens); token++) {
        const float *head = call->qkv + token * call->qkv_stride;
        float *query = call->queries + token * call->num_heads * head_dim;
        for (int64_t i = 0; i < call->num_heads; i++, head += head_dim, query += head_dim) {
            transform_head(call, token, head, call->query_norm, query);
            if (call->query_scales)
                for (int64_t d = 0; d < head_dim; d++) query[d] *= call->query_scales[call->positions[token]];
            if (spreads) spread_head(query, head_dim);
        }
        for (int64_t i = 0; i < num_kv_heads && !call->only_queries; i++, head += head_dim) {
            const float *given = head + num_kv_heads * head_dim;
            if (call->value_norm) rms_norm(given, call->value_norm, (float)call->eps, head_dim, value);
            else memcpy(value, given, head_dim * sizeof(float));
            transform_head(call, token, head, call->key_norm, key);
            if (spreads) spread_head(key, head_dim);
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
