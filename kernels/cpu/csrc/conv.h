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

// An empty one is padding, and its state may be another sequence's.
struct state_chunk {
    int64_t first_token, first_draft, end_token;
    int64_t state, num_past;
};

INLINE struct state_chunk chunk_of(const struct recurrence *layer, int64_t sequence) {
    int64_t start = layer->chunk_starts[sequence], end = layer->chunk_starts[sequence + 1];
    int64_t num_past = layer->lengths[sequence] - (end - start), num_drafts = 0;
    if (layer->chunk_sizes) end = start + layer->chunk_sizes[sequence], num_drafts = layer->num_drafts[sequence];
    return (struct state_chunk){start, end - num_drafts, end, layer->states[sequence], num_past};
}

static void count_applied(const struct recurrence *layer, const struct state_chunk *chunk) {
    int32_t *num_applied = layer->num_applied + 2 * chunk->state;
    int64_t num_verified = chunk->first_draft - chunk->first_token;
    num_applied[0] = num_applied[1];
    if (num_verified) num_applied[1] = (int32_t)(chunk->num_past + num_verified);
}

static void convolve_channels(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct conv_job *job = argument;
    const struct recurrence layer = *job->layer;
    int64_t stride = num_channels(&layer), tasks_per_sequence = divide_up(stride, CONV_CHANNELS);
    const struct state_chunk chunk = chunk_of(&layer, task / tasks_per_sequence);
    int64_t first = task % tasks_per_sequence * CONV_CHANNELS, count = min(CONV_CHANNELS, stride - first);
    int64_t last = layer.conv_width - 1, num_recent = layer.conv_width + layer.max_drafts;
    float *recent = layer.recent + chunk.state * num_recent * stride + first;
    if (layer.num_applied && !first && chunk.end_token > chunk.first_token) count_applied(&layer, &chunk);
    for (int64_t token = chunk.first_token, position = chunk.num_past; token < chunk.end_token; token++, position++) {
        const float *own = layer.x + token * layer.x_stride + first;
        float *out = job->out + token * stride + first;
        int64_t first_row = max(last - position, 0), oldest = (position - last + first_row) % num_recent;
        for (int64_t i = 0; i < count; i += LANES) {
            floats sum = layer.conv_bias ? load_first(layer.conv_bias + first + i, count - i) : splat(0);
            int64_t at = oldest;
            for (int64_t row = first_row; row < last; row++, at = at + 1 < num_recent ? at + 1 : 0) {
                floats input = load_first(recent + at * stride + i, count - i);
                sum = multiply_add(input, load_first(layer.conv + row * stride + first + i, count - i), sum);
            }
            floats input = load_first(own + i, count - i);
            sum = multiply_add(input, load_first(layer.conv + last * stride + first + i, count - i), sum);
            store_first(recent + at * stride + i, input, count - i);
            store_first(out + i, job->has_silu ? times_sigmoid(sum, sum) : sum, count - i);
        }
    }
}

static bool are_chunks_in_range(const struct recurrence *layer) {
    if (!all_below(layer->states, layer->num_sequences, layer->num_states)) return false;
    if (!all_below(layer->chunk_starts, layer->num_sequences + 1, layer->num_tokens + 1)) return false;
    if (layer->num_drafts && !all_below(layer->num_drafts, layer->num_sequences, layer->max_drafts + 1)) return false;
    for (int64_t sequence = 0; sequence < layer->num_sequences; sequence++) {
        struct state_chunk chunk = chunk_of(layer, sequence);
        if (chunk.num_past < 0 || chunk.first_draft < chunk.first_token || chunk.end_token > layer->num_tokens)
            return false;
    }
    return true;
}

static enum status convolve(struct pool *pool, const struct conv_job *job) {
    const struct recurrence *layer = job->layer;
    if (!are_chunks_in_range(layer)) return OUT_OF_RANGE;
    pool_run(pool, convolve_channels, job, layer->num_sequences * divide_up(num_channels(layer), CONV_CHANNELS));
    return DONE;
}

static enum status short_conv(struct pool *pool, const void *arguments) {
    const struct short_conv_call *call = arguments;
    return convolve(pool, &(struct conv_job){&call->layer, false, call->out});
}
