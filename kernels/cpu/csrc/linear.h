// x @ W.T + bias. For a quantized weight the inputs are first laid out chunk by chunk, in tiles of tokens; then each
// task multiplies one tile by one strip.
#pragma once

#include "linear_dense.h"
#include "linear_float.h"
#include "linear_rounded.h"

enum { TILE_TOKENS = 64 };    // a tile's totals stay in the L1 cache, and its inputs in L2
enum { PREPARE_TOKENS = 8 };  // whole cache lines of either kind of chunk, so that no two tasks write to one

struct linear_job {
    const struct linear_call *call;
    int64_t num_chunks, num_strips;
    void *inputs;  // [tiles][chunks][tokens of the tile] of rounded_chunk or float_chunk
};

// The inputs of one chunk: in place if they lie in order, else gathered into `spare`.
INLINE const float *chunk_inputs(const struct weight *weight, const float *x, int64_t first, float spare[CHUNK]) {
    int64_t count = min(CHUNK, weight->num_columns - first);
    if (!weight->column_order && count == CHUNK) return x + first;
    for (int64_t i = 0; i < CHUNK; i++) {
        int64_t source = i >= count ? -1 : weight->column_order ? weight->column_order[first + i] : first + i;
        spare[i] = source < 0 ? 0 : x[source];
    }
    return spare;
}

static void prepare_inputs(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct linear_job *job = argument;
    const struct linear_call *call = job->call;
    int64_t first = task * PREPARE_TOKENS, end = min(first + PREPARE_TOKENS, call->num_tokens);
    int64_t tile_start = first / TILE_TOKENS * TILE_TOKENS, tile_size = min(TILE_TOKENS, call->num_tokens - tile_start);
    for (int64_t chunk = 0; chunk < job->num_chunks; chunk++)
        for (int64_t token = first; token < end; token++) {
            float spare[CHUNK];
            const float *x = chunk_inputs(&call->weight, call->x + token * call->x_stride, chunk * CHUNK, spare);
            int64_t place = tile_start * job->num_chunks + chunk * tile_size + token - tile_start;
            if (call->weight.round_inputs) round_chunk(x, (struct rounded_chunk *)job->inputs + place);
            else memcpy((struct float_chunk *)job->inputs + place, x, sizeof(struct float_chunk));
        }
}

static void multiply_strip(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct linear_job *job = argument;
    const struct linear_call *call = job->call;
    const struct weight *weight = &call->weight;
    int64_t strip = task % job->num_strips, first_token = task / job->num_strips * TILE_TOKENS;
    int64_t num_tokens = min(TILE_TOKENS, call->num_tokens - first_token), place = first_token * job->num_chunks;
    float *out = call->out + first_token * call->out_stride;

    floats totals[TILE_TOKENS][2];
    for (int64_t t = 0; t < num_tokens; t++) totals[t][0] = totals[t][1] = splat(0);
    // Taking the next task waits for this one's stores, so their lines should be here by then.
    for (size_t line = 0; line < STRIP * sizeof(float); line += CACHE_LINE) {
        prefetch(weight->factors + strip * STRIP, line);
        for (int64_t t = 0; t < num_tokens; t++) prefetch_to_write(out + t * call->out_stride + strip * STRIP, line);
    }
    if (weight->round_inputs)
        multiply_rounded(weight, strip, (struct rounded_chunk *)job->inputs + place, num_tokens, totals);
    else
        multiply_floats(weight, strip, (struct float_chunk *)job->inputs + place, num_tokens, totals);

    for (int64_t v = 0, row = strip * STRIP; v < 2 && row < weight->out_features; v++, row += LANES) {
        int64_t count = weight->out_features - row;
        floats factors = load(weight->factors + row) * level_factor(weight->kind);
        floats bias = weight->bias ? load_first(weight->bias + row, count) : splat(0);
        for (int64_t t = 0; t < num_tokens; t++)
            store_first(out + t * call->out_stride + row, multiply_add(totals[t][v], factors, bias), count);
    }
}

static enum status linear(struct pool *pool, const void *arguments) {
    const struct linear_call *call = arguments;
    const struct weight *weight = &call->weight;
    if (weight->kind == DENSE) return dense_linear(pool, call);

    struct linear_job job = {call, divide_up(weight->num_columns, CHUNK), divide_up(weight->out_features, STRIP), NULL};
    int64_t input_bytes = weight->round_inputs ? sizeof(struct rounded_chunk) : sizeof(struct float_chunk);
    job.inputs = pool_shared_scratch(pool, call->num_tokens * job.num_chunks * input_bytes);
    if (!job.inputs) return OUT_OF_MEMORY;
    pool_run(pool, prepare_inputs, &job, divide_up(call->num_tokens, PREPARE_TOKENS));
    pool_run(pool, multiply_strip, &job, divide_up(call->num_tokens, TILE_TOKENS) * job.num_strips);
    return DONE;
}
