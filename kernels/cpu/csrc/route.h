// MoE routers: each token's experts, and their shares.
#pragma once

#include "activate.h"

// NaN is best, so that it reaches the token's output.
INLINE bool is_better(float a, float b) { return a > b || (a != a && b == b); }

// The best first, and of equal ones the first. Whatever the merits hold, the choices are distinct and in range.
static void choose_best(const float *merits, int64_t count, int64_t top_k, int32_t *chosen) {
    for (int64_t index = 0; index < count; index++) {
        int64_t rank = min(index, top_k);
        for (; rank > 0 && is_better(merits[index], merits[chosen[rank - 1]]); rank--)
            if (rank < top_k) chosen[rank] = chosen[rank - 1];
        if (rank < top_k) chosen[rank] = (int32_t)index;
    }
}

// scratch: two words for each group
static void keep_best_groups(const struct route_call *call, float *merits, float *scratch) {
    int64_t num_groups = call->num_groups, size = call->num_experts / num_groups;
    float *group_merits = scratch;
    int32_t *order = (int32_t *)(scratch + num_groups);
    for (int64_t group = 0; group < num_groups; group++) {
        const float *members = merits + group * size;
        int32_t best[2] = {0, 0};
        choose_best(members, size, 2, best);
        group_merits[group] = members[best[0]] + members[best[1]];
    }
    choose_best(group_merits, num_groups, num_groups, order);
    for (int64_t rank = call->top_groups; rank < num_groups; rank++)
        for (int64_t i = 0; i < size; i++) merits[order[rank] * size + i] = -INFINITY;
}

static void route_by_sigmoid(const struct route_call *call, const float *scores, int32_t *chosen, float *shares,
                             float *scratch) {
    int64_t count = call->num_experts;
    float *sigmoids = scratch, *merits = scratch + count, total = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        floats sigmoid = times_sigmoid(splat(1), load_first(scores + i, count - i));
        store_first(sigmoids + i, sigmoid, count - i);
        store_first(merits + i, call->bias ? sigmoid + load_first(call->bias + i, count - i) : sigmoid, count - i);
    }
    if (call->num_groups > 1) keep_best_groups(call, merits, merits + count);
    choose_best(merits, count, call->top_k, chosen);
    for (int64_t rank = 0; rank < call->top_k; rank++) total += shares[rank] = sigmoids[chosen[rank]];
    if (call->normalizes)
        for (int64_t rank = 0; rank < call->top_k; rank++) shares[rank] /= total + (float)call->eps;
}

static void route_by_softmax(const struct route_call *call, const float *scores, int32_t *chosen, float *shares) {
    choose_best(scores, call->num_experts, call->top_k, chosen);
    float peak = scores[chosen[0]], total = 0;
    for (int64_t i = 0; i < (call->normalizes ? call->top_k : call->num_experts); i++)
        total += expf(scores[call->normalizes ? chosen[i] : i] - peak);
    for (int64_t rank = 0; rank < call->top_k; rank++) shares[rank] = expf(scores[chosen[rank]] - peak) / total;
}

static void route_token(const void *job, int64_t token, void *scratch) {
    const struct route_call *call = job;
    const float *scores = call->scores + token * call->num_experts;
    int32_t *chosen = call->chosen + token * call->top_k;
    float *shares = call->shares + token * call->top_k;
    if (call->is_sigmoid) route_by_sigmoid(call, scores, chosen, shares, scratch);
    else route_by_softmax(call, scores, chosen, shares);
    if (call->scales)
        for (int64_t rank = 0; rank < call->top_k; rank++) shares[rank] *= call->scales[chosen[rank]];
}

static enum status route(struct pool *pool, const void *arguments) {
    const struct route_call *call = arguments;
    int64_t scratch_bytes = 2 * (call->num_experts + call->num_groups) * sizeof(float);
    if (!pool_reserve_worker_scratch(pool, scratch_bytes)) return OUT_OF_MEMORY;
    pool_run(pool, route_token, call, call->num_tokens);
    return DONE;
}
