// The short causal convolution that every recurrent layer starts with.
#pragma once

#include "activate.h"

enum { CONV_CHANNELS = 512 };  // to a task

struct conv_job {
    const struct recurrence *layer;
    bool has_silu;
    float *out;  // [tokens][channels]
};

INLINE int64_t num_channels(const struct recurrence *layer) {
    return 2 * layer->num_key_heads * layer->key_dim + layer->num_value_heads * layer->value_dim;
}

// An empty chunk is padding, and its state may be another sequence's.
INLINE bool is_first_chunk(const struct recurrence *layer, int64_t sequence) {
    int64_t num_tokens = layer->chunk_starts[sequence + 1] - layer->chunk_starts[sequence];
    return num_tokens > 0 && layer->lengths[sequence] == num_tokens;
}

static void convolve_channels(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct conv_job *job = argument;
    const struct recurrence layer = *job->layer;
    int64_t stride = num_channels(&layer), tasks_per_sequence = divide_up(stride, CONV_CHANNELS);
    int64_t sequence = task / tasks_per_sequence, first = task % tasks_per_sequence * CONV_CHANNELS;
    int64_t count = min(CONV_CHANNELS, stride - first), last = layer.conv_width - 1;
    float *recent = layer.recent + layer.states[sequence] * layer.conv_width * stride + first;
    if (is_first_chunk(&layer, sequence))
        for (int64_t row = 0; row <= last; row++) memset(recent + row * stride, 0, count * sizeof(float));
    for (int64_t token = layer.chunk_starts[sequence]; token < layer.chunk_starts[sequence + 1]; token++) {
        const float *own = layer.x + token * layer.x_stride + first;
        float *out = job->out + token * stride + first;
        for (int64_t i = 0; i < count; i += LANES) {
            floats sum = layer.conv_bias ? load_first(layer.conv_bias + first + i, count - i) : splat(0);
            for (int64_t row = 0; row <= last; row++) {
                floats input = load_first((row < last ? recent + (row + 1) * stride : own) + i, count - i);
                store_first(recent + row * stride + i, input, count - i);
                sum = multiply_add(input, load_first(layer.conv + row * stride + first + i, count - i), sum);
            }
            store_first(out + i, job->has_silu ? times_sigmoid(sum, sum) : sum, count - i);
        }
    }
}

static enum status convolve(struct pool *pool, const struct conv_job *job) {
    const struct recurrence *layer = job->layer;
    if (!all_below(layer->states, layer->num_sequences, layer->num_states)) return OUT_OF_RANGE;
    if (!all_below(layer->chunk_starts, layer->num_sequences + 1, layer->num_tokens + 1)) return OUT_OF_RANGE;
    pool_run(pool, convolve_channels, job, layer->num_sequences * divide_up(num_channels(layer), CONV_CHANNELS));
    return DONE;
}

static enum status short_conv(struct pool *pool, const void *arguments) {
    const struct short_conv_call *call = arguments;
    return convolve(pool, &(struct conv_job){&call->layer, false, call->out});
}
