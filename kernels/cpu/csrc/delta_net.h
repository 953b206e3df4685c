// The gated delta rule. A prompt goes token by token too: the chunked form would make the bits depend on where the
// prompt was cut. A task takes a few rows of one head's matrix through a whole chunk, so they stay in the L1 cache.
#pragma once

#include "activate.h"

enum { CONV_CHANNELS = 512, STATE_ROWS = 32 };  // to a task

struct delta_job {
    const struct delta_net_call *call;
    int64_t num_channels, tasks_per_sequence;
    float *mixed;  // [tokens][channels], after the convolution
};

INLINE bool is_first_chunk(const struct delta_net_call *call, int64_t sequence) {
    return call->lengths[sequence] == call->chunk_starts[sequence + 1] - call->chunk_starts[sequence];
}

static void convolve(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct delta_job *job = argument;
    const struct delta_net_call *call = job->call;
    int64_t sequence = task / job->tasks_per_sequence, first = task % job->tasks_per_sequence * CONV_CHANNELS;
    int64_t stride = job->num_channels, count = min(CONV_CHANNELS, stride - first), last = call->conv_width - 1;
    float *recent = call->recent + call->states[sequence] * call->conv_width * stride + first;
    if (is_first_chunk(call, sequence))
        for (int64_t row = 0; row <= last; row++) memset(recent + row * stride, 0, count * sizeof(float));
    for (int64_t token = call->chunk_starts[sequence]; token < call->chunk_starts[sequence + 1]; token++)
        for (int64_t i = 0; i < count; i += LANES) {
            const float *own = call->qkv + token * call->qkv_stride + first;
            floats sum = {0};
            for (int64_t row = 0; row <= last; row++) {
                floats input = load_first((row < last ? recent + (row + 1) * stride : own) + i, count - i);
                store_first(recent + row * stride + i, input, count - i);
                sum = multiply_add(input, load_first(call->conv + row * stride + first + i, count - i), sum);
            }
            store_first(job->mixed + token * stride + first + i, times_sigmoid(sum, sum), count - i);
        }
}

INLINE float inner_product(const float *a, const float *b, int64_t width) {
    floats sums = {0};
    for (int64_t i = 0; i < width; i += LANES)
        sums = multiply_add(load_first(a + i, width - i), load_first(b + i, width - i), sums);
    return sum_of_lanes(sums);
}

static void advance_rows(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct delta_job *job = argument;
    const struct delta_net_call *call = job->call;
    int64_t width = call->key_dim, key_width = call->num_key_heads * width;
    int64_t tasks_per_head = divide_up(call->value_dim, STATE_ROWS), first = task % tasks_per_head * STATE_ROWS;
    int64_t sequence = task / job->tasks_per_sequence, head = task % job->tasks_per_sequence / tasks_per_head;
    int64_t num_rows = min(STATE_ROWS, call->value_dim - first), first_value = head * call->value_dim + first;
    int64_t num_values = call->num_value_heads * call->value_dim;
    float *rows = call->matrices + (call->states[sequence] * num_values + first_value) * width, eps = (float)call->eps;
    if (is_first_chunk(call, sequence)) memset(rows, 0, num_rows * width * sizeof(float));

    for (int64_t token = call->chunk_starts[sequence]; token < call->chunk_starts[sequence + 1]; token++) {
        const float *mixed = job->mixed + token * job->num_channels, *values = mixed + 2 * key_width + first_value;
        const float *query = mixed + head / (call->num_value_heads / call->num_key_heads) * width;
        const float *key = query + key_width;
        float key_scale = 1 / sqrtf(inner_product(key, key, width) + eps);
        float query_scale = 1 / sqrtf((inner_product(query, query, width) + eps) * width);
        float decay = call->decays[token * call->decays_stride + head] + call->biases[head];
        float kept = exponential(splat(-call->rates[head] * (decay > 20 ? decay : log1pf(expf(decay)))))[0];
        float strength = key_scale / (1 + expf(-call->strengths[token * call->strengths_stride + head]));
        float steps[STATE_ROWS], *out = call->out + token * num_values + first_value;
        for (int64_t r = 0; r < num_rows; r++)
            steps[r] = (values[r] - inner_product(rows + r * width, key, width) * kept * key_scale) * strength;
        for (int64_t r = 0; r < num_rows; r++) {
            floats sums = {0};
            float *row = rows + r * width;
            for (int64_t i = 0; i < width; i += LANES) {
                floats old = load_first(row + i, width - i) * kept;
                floats next = multiply_add(splat(steps[r]), load_first(key + i, width - i), old);
                store_first(row + i, next, width - i);
                sums = multiply_add(next, load_first(query + i, width - i), sums);
            }
            out[r] = sum_of_lanes(sums) * query_scale;
        }
    }
}

static enum status delta_net(struct pool *pool, const void *arguments) {
    const struct delta_net_call *call = arguments;
    if (!all_below(call->states, call->num_sequences, call->num_states)) return OUT_OF_RANGE;
    if (!all_below(call->chunk_starts, call->num_sequences + 1, call->num_tokens + 1)) return OUT_OF_RANGE;
    int64_t num_channels = 2 * call->num_key_heads * call->key_dim + call->num_value_heads * call->value_dim;
    struct delta_job job = {call, num_channels, divide_up(num_channels, CONV_CHANNELS),
                            pool_shared_scratch(pool, call->num_tokens * num_channels * sizeof(float))};
    if (!job.mixed) return OUT_OF_MEMORY;
    pool_run(pool, convolve, &job, call->num_sequences * job.tasks_per_sequence);
    job.tasks_per_sequence = call->num_value_heads * divide_up(call->value_dim, STATE_ROWS);
    pool_run(pool, advance_rows, &job, call->num_sequences * job.tasks_per_sequence);
    return DONE;
}
