// Finds one head's keys, values and scales in the paged cache.
#pragma once

#include "int4_codes.h"
#include "numbers.h"

enum { SPAN = 256 };                   // positions that one softmax covers
enum { SCORE_STRIDE = SPAN + LANES };  // not a power of two, which would put every row in one set of the cache

// One KV head of one sequence.
struct cached_head {
    const struct cache *cache;
    const int32_t *block_table;
    int64_t kv_head;
};

// Its positions [first, end), which lie in one span.
struct cached_span {
    struct cached_head head;
    int64_t first, end;
};

// c = a @ keys.T, or c = a @ values. The positions of `a` or `c` count from the start of the span, and scores outside
// its range get anything.
struct cache_product {
    const struct cached_span *span;
    int64_t num_rows;
    const float *a;
    int64_t a_stride;
    float *c;
    int64_t c_stride;
};

// Positions that lie in one block.
struct run {
    int64_t first_slot;  // of this block and head, counting every head's slots
    int64_t offset, count;
};

INLINE struct run run_from(const struct cached_head *head, int64_t position, int64_t end) {
    uint32_t block_size = (uint32_t)head->cache->block_size, offset = (uint32_t)position % block_size;
    int64_t block = head->block_table[(uint32_t)position / block_size];
    return (struct run){(block * head->cache->num_kv_heads + head->kv_head) * block_size, offset,
                        min(block_size - offset, end - position)};
}

INLINE int64_t value_dim(const struct cache *cache) { return cache->latent_dim ? cache->latent_dim : cache->head_dim; }

INLINE int64_t key_bytes(const struct cache *cache) {
    return cache->element == INT4 ? cache->head_dim * KEY_BITS / 8 : cache->head_dim * element_bytes(cache->element);
}

INLINE int64_t value_bytes(const struct cache *cache) {
    return cache->element == INT4 ? value_dim(cache) / 2 : value_dim(cache) * element_bytes(cache->element);
}

INLINE const uint8_t *value_at(const struct cache *cache, struct run run) {
    return cache->values + (run.first_slot + run.offset) * value_bytes(cache);
}

INLINE void prefetch_scale(const void *scales, int64_t slot, const int element) {
    if (scales) prefetch(scales, slot * (element == INT4 ? 2 : 4));
}

INLINE int64_t num_slots(const struct cache *cache) {
    return cache->num_blocks * cache->num_kv_heads * cache->block_size;
}

// A whole vector is read even where fewer elements are wanted, except at the very end of the tensor.
INLINE floats load_within(const void *tensor, int64_t index, int64_t size, const bool near_end, const int element) {
    const uint8_t *from = (const uint8_t *)tensor + index * element_bytes(element);
    if (near_end && index + LANES > size) return load_few_elements(from, size - index, element);
    return load_elements(from, element);
}

// For all but INT4, whose codes are not whole bytes.
#define WITH_ELEMENT(cache, function, ...)                              \
    ((cache)->element == FP8        ? function(__VA_ARGS__, FP8)        \
     : (cache)->element == INT8     ? function(__VA_ARGS__, INT8)       \
     : (cache)->element == FLOAT16  ? function(__VA_ARGS__, FLOAT16)    \
     : (cache)->element == BFLOAT16 ? function(__VA_ARGS__, BFLOAT16)   \
                                    : function(__VA_ARGS__, FLOAT32))

// What the floats of each position must be multiplied by. out: [end - first], and one vector to spare.
static void read_scales(const struct cached_head *head, const void *scales, int64_t first, int64_t end, float *out) {
    const struct cache *cache = head->cache;
    float factor = cache->element == FP8 ? FP8_DIVISOR : 1;
    int64_t size = num_slots(cache);
    for (struct run run; first < end; first += run.count, out += run.count) {
        run = run_from(head, first, end);
        for (int64_t i = 0, index = run.first_slot + run.offset; i < run.count; i += LANES)
            if (cache->element == INT4) store(out + i, load_within(scales, index + i, size, true, BFLOAT16));
            else store(out + i, scales ? load_within(scales, index + i, size, true, FLOAT32) * factor : splat(1));
    }
}
