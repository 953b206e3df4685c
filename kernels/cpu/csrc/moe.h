// MoE. Each chosen expert's weights are read once, for all of its tokens, and the others' not at all.
// Results are added in the order of the experts, which is the same for a token in any batch.
#pragma once

#include "activate.h"
#include "stack.h"

static enum status multiply_expert(struct pool *pool, const struct stack *stack, int64_t expert, int64_t num_tokens,
                                   const float *x, float *out, int64_t out_stride) {
    return linear(pool, &(struct linear_call){.weight = weight_in(stack, expert), .num_tokens = num_tokens, .x = x,
                                              .x_stride = stack->first.in_features, .out = out,
                                              .out_stride = out_stride});
}

// Replaces the first rows of `call->rows` by what the expert makes of them.
static enum status run_expert(struct pool *pool, const struct moe_call *call, int64_t expert, int64_t count) {
    int64_t size = call->down.first.in_features, stride = call->is_gated ? 2 * size : size;
    float *gate = call->gate_up, *up = call->is_gated ? gate + size : NULL;
    enum status status = multiply_expert(pool, &call->gate, expert, count, call->rows, gate, stride);
    if (status == DONE && call->up.first.out_features)
        status = multiply_expert(pool, &call->up, expert, count, call->rows, up, stride);
    if (status != DONE) return status;
    activate(pool, &(struct activate_call){.activation = call->activation, .num_tokens = count, .width = size,
                                           .gate = gate, .gate_stride = stride, .up = up, .up_stride = stride,
                                           .out = call->hidden});
    return multiply_expert(pool, &call->down, expert, count, call->hidden, call->rows, call->down.first.out_features);
}

static enum status moe(struct pool *pool, const void *arguments) {
    const struct moe_call *call = arguments;
    int64_t width = call->down.first.out_features, num_choices = call->num_tokens * call->top_k;
    if (!all_below(call->chosen, num_choices, call->num_experts)) return OUT_OF_RANGE;
    memset(call->out, 0, call->num_tokens * width * sizeof(float));
    for (int64_t expert = 0; expert < call->num_experts; expert++) {
        int64_t count = 0;
        for (int64_t i = 0; i < num_choices; i++) {
            if (call->chosen[i] != expert) continue;
            if (count == call->num_tokens) return OUT_OF_RANGE;  // some token chose it twice
            memcpy(call->rows + count++ * width, call->x + i / call->top_k * call->x_stride, width * sizeof(float));
        }
        if (!count) continue;
        enum status status = run_expert(pool, call, expert, count);
        if (status != DONE) return status;
        const float *row = call->rows;
        for (int64_t i = 0; i < num_choices; i++) {
            if (call->chosen[i] != expert) continue;
            float *out = call->out + i / call->top_k * width, share = call->shares[i];
            for (int64_t column = 0; column < width; column++) out[column] += share * row[column];
            row += width;
        }
    }
    return DONE;
}
