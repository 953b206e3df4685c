// Attention of a few queries over one span of positions, and the merging of spans.
//
// Spans start at multiples of SPAN whatever the batch. Each is summed from zero and they are merged in order, so it
// makes no difference which thread computed one, or which queries were beside it: a masked position adds exactly zero.
#pragma once

#include "attention_direct.h"
#include "attention_staged.h"

// A row is one query head of one token. These are some consecutive tokens' rows for one KV head.
struct rows {
    struct cached_head head;
    int64_t num_tokens, group;  // `group` query heads share the KV head
    int64_t first_position, window;
};

// What a row has seen so far: the sum of weighted values, then a vector with the peak score and the sum of weights.
enum { PEAK, WEIGHT };
INLINE int64_t padded_dim(const struct cache *cache) { return round_up(cache->head_dim, LANES); }
INLINE int64_t partial_floats(const struct cache *cache) { return padded_dim(cache) + LANES; }

struct span_scratch {
    float *queries;  // [rows][padded_dim], already times the softmax scale
    float *scores;   // [rows][SCORE_STRIDE]
    float *stage;    // [head_dim + 1][KEY_STRIDE]: keys, and later values
    float *key_scales, *value_scales;  // [SCORE_STRIDE]
};

INLINE int64_t first_visible(int64_t position, int64_t window) { return window ? max(position + 1 - window, 0) : 0; }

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
                                min(rows->first_position + rows->num_tokens, (index + 1) * SPAN)};
}

// `next` is what this thread is likely to read next.  partials: [rows][partial_floats]
static void attend_span(const struct rows *rows, const struct cached_span *span, const struct cached_span *next,
                        const struct span_scratch *scratch, float *partials) {
    const struct cached_head *head = &rows->head;
    const struct cache *cache = head->cache;
    int64_t num_rows = rows->num_tokens * rows->group, width = padded_dim(cache), stride = partial_floats(cache);
    int64_t first = span->first, end = span->end, base = first / SPAN * SPAN;
    bool direct = can_read_directly(cache, num_rows);
    struct route route;
    if (direct) plan_route(span, next, &route);

    float *scores = scratch->scores;
    struct cache_product keys = {span, num_rows, scratch->queries, width, scores, SCORE_STRIDE};
    if (direct) score_keys_directly(&keys, &route);
    else score_keys_in_stages(&keys, scratch->stage);

    read_scales(head, cache->key_scales, first, end, scratch->key_scales + first - base);
    read_scales(head, cache->value_scales, first, end, scratch->value_scales + first - base);
    for (int64_t token = 0, row = 0; token < rows->num_tokens; token++) {
        int64_t position = rows->first_position + token;
        int64_t row_first = max(first_visible(position, rows->window), first), row_end = min(position + 1, end);
        for (int64_t i = 0; i < rows->group; i++, row++)
            softmax_row(scores + row * SCORE_STRIDE, scratch, (first - base) / LANES * LANES, end - base,
                        row_first - base, row_end - base, partials + row * stride + width);
    }

    struct cache_product values = {span, num_rows, scores, SCORE_STRIDE, partials, stride};
    if (direct) sum_values_directly(&values, &route);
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
