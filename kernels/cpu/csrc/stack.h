// Stacks of weights of one shape and type: a matrix for each expert, or for each head.
#pragma once

#include "linear.h"

static struct weight weight_in(const struct stack *stack, int64_t index) {
    struct weight weight = stack->first;
#define MOVE(part) if (weight.part) weight.part += index * stack->part
    MOVE(codes);
    MOVE(scales);
    MOVE(zeros);
    MOVE(offsets);
    MOVE(records);
    MOVE(factors);
    MOVE(codebook);
    MOVE(column_order);
    MOVE(bias);
    MOVE(input_scales);
    MOVE(output_scales);
#undef MOVE
    return weight;
}

// A head's matrix is too small to share among threads, so a task is one head for a tile of tokens.
static struct linear_call linear_of_task(const struct linear_heads_call *call, int64_t task) {
    int64_t head = task % call->num_heads, token = task / call->num_heads * TILE_TOKENS;
    int64_t width = call->weights.first.out_features;
    return (struct linear_call){.weight = weight_in(&call->weights, head),
                                .num_tokens = min(TILE_TOKENS, call->num_tokens - token),
                                .x = call->x + token * call->x_stride + head * call->head_stride,
                                .x_stride = call->x_stride,
                                .out = call->out + (token * call->num_heads + head) * width,
                                .out_stride = call->num_heads * width};
}

static void multiply_head(const void *job, int64_t task, void *scratch) {
    struct linear_call call = linear_of_task(job, task);
    if (call.weight.kind == DENSE) dense_linear(NULL, &call);
    else run_quantized(NULL, &call, scratch);
}

static enum status linear_heads(struct pool *pool, const void *arguments) {
    const struct linear_heads_call *call = arguments;
    struct linear_call largest = linear_of_task(call, 0);
    if (largest.weight.kind != DENSE && !pool_reserve_worker_scratch(pool, scratch_bytes_of(&largest)))
        return OUT_OF_MEMORY;
    pool_run(pool, multiply_head, call, call->num_heads * divide_up(call->num_tokens, TILE_TOKENS));
    return DONE;
}
