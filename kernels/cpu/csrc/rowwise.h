// The ops that take one pass or two over each token's row.
#pragma once

#include "numbers.h"

enum { ROWWISE_TOKENS = 4 };  // to a task: less would not repay waking another thread

// `out` may be `x`.
static void rms_norm(const float *x, const float *weight, float eps, int64_t width, float *out) {
    floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        floats v = load_first(x + i, width - i);
        squares = multiply_add(v, v, squares);
    }
    float inverse = 1 / sqrtf(sum_of_lanes(squares) / width + eps);
    for (int64_t i = 0; i < width; i += LANES)
        store_first(out + i, load_first(x + i, width - i) * inverse * load_first(weight + i, width - i), width - i);
}

static void layer_norm(const float *x, const float *weight, const float *bias, float eps, int64_t width, float *out) {
    floats sums = {0};
    for (int64_t i = 0; i < width; i += LANES) sums += load_first(x + i, width - i);
    float mean = sum_of_lanes(sums) / width;
    for (int64_t i = 0; i < width; i++) out[i] = x[i] - mean;
    rms_norm(out, weight, eps, width, out);
    for (int64_t i = 0; i < width; i++) out[i] += bias[i];
}

static void add_norm_tokens(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const struct add_norm_call *call = job;
    int64_t width = call->width, first = task * ROWWISE_TOKENS;
    float eps = (float)call->eps, scale = (float)call->scale;
    for (int64_t token = first; token < min(first + ROWWISE_TOKENS, call->num_tokens); token++) {
        const float *x = call->x + token * call->x_stride;
        const float *weight = call->norm_weight + token % call->num_groups * width;
        float *residual = call->residual + token * call->residual_stride, *out = call->out + token * width;
        if (call->post_norm) rms_norm(x, call->post_norm, (float)call->post_eps, width, out), x = out;
        if (call->first) for (int64_t i = 0; i < width; i++) residual[i] = x[i] * scale;
        else for (int64_t i = 0; i < width; i++) residual[i] = (residual[i] + x[i]) * scale;
        if (call->bias) layer_norm(residual, weight, call->bias, eps, width, out);
        else rms_norm(residual, weight, eps, width, out);
    }
}

static enum status add_norm(struct pool *pool, const void *arguments) {
    const struct add_norm_call *call = arguments;
    pool_run(pool, add_norm_tokens, call, divide_up(call->num_tokens, ROWWISE_TOKENS));
    return DONE;
}

static void add_tokens(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const struct add_call *call = job;
    int64_t width = call->width, first = task * ROWWISE_TOKENS;
    float x_scale = (float)call->x_scale, y_scale = (float)call->y_scale;
    for (int64_t token = first; token < min(first + ROWWISE_TOKENS, call->num_tokens); token++) {
        const float *x = call->x + token * call->x_stride, *y = call->y ? call->y + token * call->y_stride : NULL;
        float *out = call->out + token * width;
        for (int64_t i = 0; i < width; i++) out[i] = x[i] * x_scale + (y ? y[i] * y_scale : 0);
    }
}

static enum status add(struct pool *pool, const void *arguments) {
    const struct add_call *call = arguments;
    pool_run(pool, add_tokens, call, divide_up(call->num_tokens, ROWWISE_TOKENS));
    return DONE;
}
