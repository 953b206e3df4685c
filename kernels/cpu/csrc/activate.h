// Activations, each perhaps times a second input.
#pragma once

#include "rowwise.h"

INLINE floats times_sigmoid(floats factor, floats x) { return factor / (1 + exponential(-x)); }
INLINE floats soft_capped(floats x, float limit) { return times_sigmoid(splat(2 * limit), x * (2 / limit)) - limit; }

// The normal distribution's, within about 2e-7, by formula 26.2.17 of Abramowitz and Stegun.
INLINE floats cumulative_normal(floats x) {
    const float coefficients[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    floats t = 1 / multiply_add((floats)magnitude_bits(x), splat(0.2316419f), splat(1)), series = splat(1.330274429f);
    UNROLLED for (int i = 0; i < 4; i++) series = multiply_add(series, t, splat(coefficients[i]));
    floats tail = series * (t * 0.39894228f) * exponential(x * x * -0.5f);
    return choose(x < 0, tail, 1 - tail);
}

INLINE floats activated(floats x, floats up, float slope, float limit, const int function) {
    switch (function) {
    case SILU: return times_sigmoid(x, x * slope) * up;
    case GELU: return x * cumulative_normal(x) * up;
    case GELU_TANH: return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x)) * up;
    case RELU: return larger(splat(0), x) * up;
    case SIGMOID: return times_sigmoid(up, x);
    case SOFT_CAP: return soft_capped(x, limit) * up;
    case CLAMPED_SILU:
        x = smaller(splat(limit), x);
        return times_sigmoid(x, x * slope) * (larger(splat(-limit), smaller(splat(limit), up)) + 1);
    case RELU2: return larger(splat(0), x) * larger(splat(0), x) * up;
    default: return x * up;
    }
}

INLINE void activate_row(const struct activate_call *call, int64_t token, const int function) {
    const float *gate = call->gate + token * call->gate_stride;
    const float *up = call->up ? call->up + token * call->up_stride : NULL;
    float slope = (float)call->activation.slope, limit = (float)call->activation.limit;
    float *out = call->out + token * call->width;
    bool has_one_gate = call->has_one_gate;
    for (int64_t i = 0, width = call->width; i < width; i += LANES) {
        floats x = has_one_gate ? splat(*gate) : load_first(gate + i, width - i);
        floats factor = up ? load_first(up + i, width - i) : splat(1);
        store_first(out + i, activated(x, factor, slope, limit, function), width - i);
    }
}

static void activate_tokens(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const struct activate_call *call = job;
    for (int64_t token = task * ROWWISE_TOKENS; token < min((task + 1) * ROWWISE_TOKENS, call->num_tokens); token++) {
        if (call->activation.function == SILU) activate_row(call, token, SILU);
        else if (call->activation.function == GELU) activate_row(call, token, GELU);
        else activate_row(call, token, (int)call->activation.function);
    }
}

static enum status activate(struct pool *pool, const void *arguments) {
    const struct activate_call *call = arguments;
    pool_run(pool, activate_tokens, call, divide_up(call->num_tokens, ROWWISE_TOKENS));
    return DONE;
}
