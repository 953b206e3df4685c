// MLA's counterpart of rope_write.h.
#pragma once

#include "rope_write.h"

static void turn_head(const struct latent_write_call *call, int64_t token, const float *head, float *out) {
    int64_t width = call->cache.head_dim, half = width / 2;
    if (call->is_interleaved)
        for (int64_t i = 0; i < half; i++) out[i] = head[2 * i], out[half + i] = head[2 * i + 1];
    else memcpy(out, head, width * sizeof(float));
    rotate(out, call->rope_table + call->positions[token] * width, half);
    if (call->cache.element == INT4) spread_head(out, width);
}

INLINE int64_t latent_part_floats(const struct cache *cache) {
    return round_up(max(cache->head_dim, cache->latent_dim), LANES);
}

// scratch: a part each for the key, the latent, and the codes of either
static void latent_write_tokens(const void *job, int64_t task, void *scratch) {
    const struct latent_write_call *call = job;
    const struct cache *cache = &call->cache;
    float *key = scratch, *latent = key + latent_part_floats(cache);
    uint8_t *codes = (uint8_t *)(latent + latent_part_floats(cache));
    for (int64_t token = task * ROPE_TOKENS; token < min((task + 1) * ROPE_TOKENS, call->num_tokens); token++) {
        for (int64_t head = 0; head < call->num_heads; head++)
            turn_head(call, token, call->queries + token * call->queries_stride + head * call->head_stride,
                      call->out + (token * call->num_heads + head) * cache->head_dim);
        const float *kv = call->kv + token * call->kv_stride;
        rms_norm(kv, call->norm, (float)call->eps, cache->latent_dim, latent);
        turn_head(call, token, kv + cache->latent_dim, key);
        store_head(cache, call->slots[token], 0, key, latent, codes);
    }
}

static enum status latent_write(struct pool *pool, const void *arguments) {
    const struct latent_write_call *call = arguments;
    const struct cache *cache = &call->cache;
    if (!all_below(call->slots, call->num_tokens, cache->num_blocks * cache->block_size)) return OUT_OF_RANGE;
    if (!all_below(call->positions, call->num_tokens, call->num_positions)) return OUT_OF_RANGE;
    if (!pool_reserve_worker_scratch(pool, 3 * latent_part_floats(cache) * sizeof(float))) return OUT_OF_MEMORY;
    pool_run(pool, latent_write_tokens, call, divide_up(call->num_tokens, ROPE_TOKENS));
    return DONE;
}
