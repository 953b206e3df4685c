// Attention of a few queries over one span of positions, and the merging of spans.
//
// Spans start at multiples of SPAN whatever the batch. Each is summed from zero and they are merged in order, so it
// makes no difference which thread computed one, or which queries were beside it: a masked position adds exactly zero.
#pragma once

#include "activate.h"
#include "attention_direct.h"
#include "attention_int4.h"
#include "attention_latent.h"
#include "attention_staged.h"

// A row is one query head of one token. These are some consecutive tokens' rows for one KV head.
struct rows {
    struct cached_head head;
    int64_t num_tokens, group;  // `group` query heads share the KV head
    int64_t first_position, window;
    const int32_t *visible_ends;  // [num_tokens] or NULL
    const float *latent_queries;  // [rows][latent_dim] or NULL
    float scale, soft_cap;
};

// What a row has seen so far: the sum of weighted values, then a vector with the peak score and the sum of weights.
enum { PEAK, WEIGHT };
INLINE int64_t padded_dim(const struct cache *cache) { return round_up(value_dim(cache), LANES); }
INLINE int64_t partial_floats(const struct cache *cache) { return padded_dim(cache) + LANES; }
INLINE int64_t query_floats(const struct cache *cache) { return round_up(cache->head_dim, LANES); }

struct span_scratch {
    float *queries;                    // [rows][query_floats], already times the softmax scale
    float *scores, *latent_scores;     // [rows][SCORE_STRIDE]
    float *stage;                      // keys, and later values, as floats
    float *key_scales, *value_scales;  // [SCORE_STRIDE]
};

INLINE int64_t first_visible(int64_t position, int64_t window) { return window ? max(position + 1 - window, 0) : 0; }

INLINE int64_t visible_end(const struct rows *rows, int64_t token) {
    return rows->visible_ends ? rows->visible_ends[token] : rows->first_position + token + 1;
}

// For MLA and soft caps, where a score is more than a product with a key. The keys' scales are applied here, and
// replaced by ones.
static void finish_scores(const struct rows *rows, const struct span_scratch *scratch, int64_t start, int64_t end) {
    for (int64_t row = 0; row < rows->num_tokens * rows->group; row++) {
        float *scores = scratch->scores + row * SCORE_STRIDE;
        for (int64_t i = start; i < end; i += LANES) {
            floats score = load(scores + i) * load(scratch->key_scales + i);
            if (rows->latent_queries) {
                floats latent_score = load(scratch->latent_scores + row * SCORE_STRIDE + i);
                score = multiply_add(latent_score, load(scratch->value_scales + i) * rows->scale, score);
            }
            store(scores + i, rows->soft_cap ? soft_capped(score, rows->soft_cap) : score);
        }
    }
    for (int64_t i = start; i < end; i += LANES) store(scratch->key_scales + i, splat(1));
}

// Replaces scores [start, end) of the span by weights, each times its value's scale. The row sees [first, last).
INLINE void softmax_row(float *scores, const struct span_scratch *scratch, int64_t start, int64_t end, int64_t first,
                        int64_t last, float *summary) {
    const float *key_scales = scratch->key_scales, *value_scales = scratch->value_scales;
    words from_first = lane_numbers() - (uint32_t)first;
    uint32_t num_visible = (uint32_t)max(last - first, 0);
    floats peaks = splat(-INFINITY), sums = {0};
    for (int64_t i = start; i < end; i += LANES) {
        floats score = load(scores + i) * load(key_scales + i);
        score = choose(from_first + (uint32_t)i < num_visible, score, splat(-INFINITY));
        store(scores + i, score);
        peaks = larger(score, peaks);
    }
    float peak = num_visible ? largest_lane(peaks) : 0;
    for (int64_t i = start; i < end; i += LANES) {
        floats weights = exponential(load(scores + i) - peak);
        sums += weights;
        store(scores + i, weights * load(value_scales + i));
    }
    summary[PEAK] = peak;
    summary[WEIGHT] = sum_of_lanes(sums);
}

// Only positions that some row sees are read: others may be unwritten, or in a block that was released.
INLINE struct cached_span span_seen_by(const struct rows *rows, int64_t index) {
    return (struct cached_span){rows->head, max(first_visible(rows->first_position, rows->window), index * SPAN),
                                min(visible_end(rows, rows->num_tokens - 1), (index + 1) * SPAN)};
}

// `next` is what this thread is likely to read next.  partials: [rows][partial_floats]
static void attend_span(const struct rows *rows, const struct cached_span *span, const struct cached_span *next,
                        const struct span_scratch *scratch, float *partials) {
    const struct cached_head *head = &rows->head;
    const struct cache *cache = head->cache;
    int64_t num_rows = rows->num_tokens * rows->group, width = padded_dim(cache), stride = partial_floats(cache);
    int64_t first = span->first, end = span->end, base = first / SPAN * SPAN, start = (first - base) / LANES * LANES;
    bool direct = can_read_directly(cache, num_rows);
    struct route route;
    if (direct) plan_route(span, next, &route);

    float *scores = scratch->scores;
    struct cache_product keys = {span, num_rows, scratch->queries, query_floats(cache), scores, SCORE_STRIDE};
    if (direct && cache->element == INT4) score_int4_keys(&keys, &route);
    else if (direct) score_keys_directly(&keys, &route);
    else score_keys_in_stages(&keys, scratch->stage);
    if (cache->latent_dim)
        score_latents(&(struct cache_product){span, num_rows, rows->latent_queries, cache->latent_dim,
                                              scratch->latent_scores, SCORE_STRIDE}, scratch->stage);

    read_scales(head, cache->key_scales, first, end, scratch->key_scales + first - base);
    read_scales(head, cache->value_scales, first, end, scratch->value_scales + first - base);
    if (cache->latent_dim || rows->soft_cap) finish_scores(rows, scratch, start, end - base);
    for (int64_t token = 0, row = 0; token < rows->num_tokens; token++) {
        int64_t row_first = max(first_visible(rows->first_position + token, rows->window), first);
        int64_t row_end = min(visible_end(rows, token), end);
        for (int64_t i = 0; i < rows->group; i++, row++)
            softmax_row(scores + row * SCORE_STRIDE, scratch, start, end - base, row_first - base, row_end - base,
                        partials + row * stride + width);
    }

    struct cache_product values = {span, num_rows, scores, SCORE_STRIDE, partials, stride};
    if (direct && cache->element == INT4) sum_int4_values(&values, &route);
    else if (direct) sum_values_directly(&values, &route);
    else if (cache->latent_dim) sum_latents(&values, scratch->stage);
    else sum_values_in_stages(&values, next, scratch->stage);
}

// Adds a later span to a row's total. A weight of zero means that nothing was seen.
static void merge_span(float *total, const float *partial, int64_t width) {
    const float *added = partial + width;
    float *summary = total + width;
    if (added[WEIGHT] == 0) return;
    if (summary[WEIGHT] == 0) {
        memcpy(total, partial, (width + LANES) * sizeof(float));
        return;
    }
    float peak = added[PEAK] > summary[PEAK] ? added[PEAK] : summary[PEAK];
    floats old_share = exponential(splat(summary[PEAK] - peak)), new_share = exponential(splat(added[PEAK] - peak));
    for (int64_t i = 0; i < width; i += LANES)
        store(total + i, multiply_add(load(total + i), old_share, load(partial + i) * new_share));
    summary[PEAK] = peak;
    summary[WEIGHT] = summary[WEIGHT] * old_share[0] + added[WEIGHT] * new_share[0];
}
