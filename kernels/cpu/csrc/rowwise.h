// The ops that take one pass or two over each token's row.
#pragma once

#include "numbers.h"

enum { ROWWISE_TOKENS = 4 };  // to a task: less would not repay waking another thread

// `out` may be `x`.
static void rms_norm(const float *x, const float *gain, float eps, int64_t width, float *out) {
    floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        floats v = load_first(x + i, width - i);
        squares = multiply_add(v, v, squares);
    }
    float inverse = 1 / sqrtf(sum_of_lanes(squares) / width + eps);
    for (int64_t i = 0; i < width; i += LANES)
        store_first(out + i, load_first(x + i, width - i) * inverse * load_first(gain + i, width - i), width - i);
}

static void add_norm_tokens(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const struct add_norm_call *call = job;
    int64_t width = call->width, first = task * ROWWISE_TOKENS;
    for (int64_t token = first; token < min(first + ROWWISE_TOKENS, call->num_tokens); token++) {
        const float *x = call->x + token * call->x_stride;
        float *residual = call->residual + token * call->residual_stride;
        if (call->first) memcpy(residual, x, width * sizeof(float));
        else for (int64_t i = 0; i < width; i++) residual[i] += x[i];
        rms_norm(residual, call->gain, (float)call->eps, width, call->out + token * width);
    }
}

static enum status add_norm(struct pool *pool, const void *arguments) {
    const struct add_norm_call *call = arguments;
    pool_run(pool, add_norm_tokens, call, divide_up(call->num_tokens, ROWWISE_TOKENS));
    return DONE;
}

static void gated_silu_tokens(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const struct gated_silu_call *call = job;
    int64_t width = call->width, first = task * ROWWISE_TOKENS;
    for (int64_t token = first; token < min(first + ROWWISE_TOKENS, call->num_tokens); token++) {
        const float *row = call->gate_up + token * call->gate_up_stride;
        float *out = call->out + token * width;
        for (int64_t i = 0; i < width; i += LANES) {
            floats gate = load_first(row + i, width - i), up = load_first(row + width + i, width - i);
            store_first(out + i, gate / (1 + exponential(-gate)) * up, width - i);
        }
    }
}

static enum status gated_silu(struct pool *pool, const void *arguments) {
    const struct gated_silu_call *call = arguments;
    pool_run(pool, gated_silu_tokens, call, divide_up(call->num_tokens, ROWWISE_TOKENS));
    return DONE;
}
