// The gated delta rule and Mamba-2. A prompt goes token by token too: the chunked forms would make the bits depend on
// where it was cut. A task takes a few rows of one head's matrix through a whole chunk, so they stay in the L1 cache.
#pragma once

#include "conv.h"

enum { STATE_ROWS = 32 };  // to a task
enum { UPDATE_ROWS = 4 };  // that share each load of a key and a query

struct recurrent_job {
    const void *call;
    const struct recurrence *layer;
    const float *mixed;  // [tokens][channels], after the convolution
};

// A task's share of the work.
struct state_rows {
    float *rows;
    int64_t num_rows, width, head;
    int64_t first_value, first_key;  // among those of all heads
    struct state_chunk chunk;
};

INLINE int64_t tasks_per_head(const struct recurrence *layer) { return divide_up(layer->value_dim, STATE_ROWS); }

// One token's change to a matrix: S = S * kept + steps keyᵀ.
struct update {
    float kept, steps[STATE_ROWS];
    const float *key, *query;
};

INLINE void update_tile(const struct state_rows *state, const struct update *update, int64_t first, float *out,
                        const int num_rows, const bool has_whole_vectors) {
    int64_t width = state->width;
    const float *keys = update->key, *queries = update->query;
    float *rows = state->rows + first * width;
    floats kept = splat(update->kept), steps[UPDATE_ROWS], sums[UPDATE_ROWS];
    UNROLLED for (int r = 0; r < num_rows; r++) steps[r] = splat(update->steps[first + r]), sums[r] = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        int64_t count = has_whole_vectors ? LANES : width - i;
        floats key = load_first(keys + i, count), query = load_first(queries + i, count);
        UNROLLED for (int line = 0; line < num_rows * (int)sizeof(floats); line += CACHE_LINE)
            prefetch_to_write(rows, (2 * width + i) * num_rows * sizeof(float) + line);
        UNROLLED for (int r = 0; r < num_rows; r++) {
            floats next = multiply_add(steps[r], key, load_first(rows + r * width + i, count) * kept);
            store_first(rows + r * width + i, next, count);
            sums[r] = multiply_add(next, query, sums[r]);
        }
    }
    UNROLLED for (int r = 0; r < num_rows; r++) out[first + r] = sum_of_lanes(sums[r]);
}

// out = S query, after the update.
static NOINLINE void update_rows(const struct state_rows *state, const struct update *update, float *out) {
    int64_t row = 0;
    if (state->width % LANES == 0)
        for (; row + UPDATE_ROWS <= state->num_rows; row += UPDATE_ROWS)
            update_tile(state, update, row, out, UPDATE_ROWS, true);
    for (; row < state->num_rows; row++) update_tile(state, update, row, out, 1, false);
}

// A task's parts of a drafted token's update, in the state.
struct stored_update {
    float *key, *steps, *kept;
};

INLINE struct stored_update update_at(const struct recurrence *layer, const struct state_rows *state, int64_t position) {
    int64_t key_width = layer->num_key_heads * layer->key_dim, num_values = layer->num_value_heads * layer->value_dim;
    int64_t num_updates = 2 * layer->max_drafts + 1, row = state->chunk.state * num_updates + position % num_updates;
    float *keys = layer->updates + row * (key_width + num_values + layer->num_value_heads), *steps = keys + key_width;
    return (struct stored_update){keys + state->first_key, steps + state->first_value, steps + num_values + state->head};
}

// By the code that first applied them, so the bits are those of decoding without drafts.
static void apply_accepted(const struct recurrence *layer, const struct state_rows *state) {
    int64_t end = state->chunk.num_past, num_applied = layer->num_applied[2 * state->chunk.state];
    for (int64_t position = max(num_applied, max(end - layer->max_drafts, 0)); position < end; position++) {
        struct stored_update stored = update_at(layer, state, position);
        struct update update = {.kept = *stored.kept, .key = stored.key, .query = stored.key};
        float unused[STATE_ROWS];
        memcpy(update.steps, stored.steps, state->num_rows * sizeof(float));
        update_rows(state, &update, unused);
    }
}

// Drafted tokens change only a copy of the rows.
INLINE void go_on_in_scratch(struct state_rows *state, float *scratch) {
    state->rows = memcpy(scratch, state->rows, state->num_rows * state->width * sizeof(float));
}

// As they are before the chunk's first token.
static struct state_rows start_rows(const struct recurrence *layer, int64_t task, float *scratch) {
    int64_t first = task % tasks_per_head(layer) * STATE_ROWS, index = task / tasks_per_head(layer);
    int64_t head = index % layer->num_value_heads, width = layer->key_dim;
    const struct state_chunk chunk = chunk_of(layer, index / layer->num_value_heads);
    int64_t first_row = (chunk.state * layer->num_value_heads + head) * layer->value_dim + first;
    struct state_rows state = {.rows = layer->matrices + first_row * width,
                               .num_rows = min(STATE_ROWS, layer->value_dim - first), .width = width, .head = head,
                               .first_value = head * layer->value_dim + first,
                               .first_key = head / (layer->num_value_heads / layer->num_key_heads) * width,
                               .chunk = chunk};
    if (chunk.first_token == chunk.end_token) return state;
    if (!chunk.num_past) memset(state.rows, 0, state.num_rows * width * sizeof(float));
    if (chunk.first_draft == chunk.first_token) go_on_in_scratch(&state, scratch);
    if (layer->num_applied) apply_accepted(layer, &state);
    return state;
}

// `update_rows` for a token of the chunk.
INLINE void advance_rows(const struct recurrence *layer, struct state_rows *state, const struct update *update,
                         int64_t token, float *out, float *scratch) {
    const struct state_chunk *chunk = &state->chunk;
    if (token >= chunk->first_draft) {
        if (state->rows != scratch) go_on_in_scratch(state, scratch);
        struct stored_update stored = update_at(layer, state, chunk->num_past + token - chunk->first_token);
        int64_t values_per_key = layer->num_value_heads / layer->num_key_heads * layer->value_dim;
        memcpy(stored.steps, update->steps, state->num_rows * sizeof(float));
        if (state->first_value % layer->value_dim == 0) *stored.kept = update->kept;
        if (state->first_value % values_per_key == 0) memcpy(stored.key, update->key, state->width * sizeof(float));
    }
    update_rows(state, update, out);
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE float inner_product(const float *a, const float *b, int64_t width) {
    floats sums = {0};
    for (int64_t i = 0; i < width; i += LANES)
        sums = multiply_add(load_first(a + i, width - i), load_first(b + i, width - i), sums);
    return sum_of_lanes(sums);
}

// The channels are queries, keys and values.
static void advance_delta_rule(const void *argument, int64_t task, void *scratch) {
    const struct recurrent_job *job = argument;
    const struct delta_net_call *call = job->call;
    struct state_rows state = start_rows(job->layer, task, scratch);
    int64_t width = state.width, head = state.head, key_width = job->layer->num_key_heads * width;
    int64_t num_values = job->layer->num_value_heads * job->layer->value_dim;
    float eps = (float)call->eps;
    struct update update;
    for (int64_t token = state.chunk.first_token; token < state.chunk.end_token; token++) {
        const float *mixed = job->mixed + token * num_channels(job->layer);
        const float *values = mixed + 2 * key_width + state.first_value;
        update.query = mixed + state.first_key, update.key = update.query + key_width;
        float key_scale = 1 / sqrtf(inner_product(update.key, update.key, width) + eps);
        float query_scale = 1 / sqrtf((inner_product(update.query, update.query, width) + eps) * width);
        float decay = softplus(call->decays[token * call->decays_stride + head] + call->biases[head]);
        float strength = key_scale / (1 + expf(-call->strengths[token * call->strengths_stride + head]));
        update.kept = exponential(splat(-call->rates[head] * decay))[0];
        for (int64_t r = 0; r < state.num_rows; r++) {
            float recalled = inner_product(state.rows + r * width, update.key, width) * update.kept * key_scale;
            update.steps[r] = (values[r] - recalled) * strength;
        }
        float *out = call->out + token * num_values + state.first_value;
        advance_rows(job->layer, &state, &update, token, out, scratch);
        for (int64_t r = 0; r < state.num_rows; r++) out[r] *= query_scale;
    }
}

// The channels are x, B and C: values, keys and queries.
static void advance_mamba(const void *argument, int64_t task, void *scratch) {
    const struct recurrent_job *job = argument;
    const struct mamba_call *call = job->call;
    struct state_rows state = start_rows(job->layer, task, scratch);
    int64_t head = state.head, key_width = job->layer->num_key_heads * state.width;
    int64_t num_values = job->layer->num_value_heads * job->layer->value_dim;
    float min_step = (float)call->min_step, max_step = (float)call->max_step, skip = call->skips[head];
    struct update update;
    for (int64_t token = state.chunk.first_token; token < state.chunk.end_token; token++) {
        const float *mixed = job->mixed + token * num_channels(job->layer), *x = mixed + state.first_value;
        update.key = mixed + num_values + state.first_key, update.query = update.key + key_width;
        float step = softplus(call->steps[token * call->steps_stride + head] + call->biases[head]);
        step = step < min_step ? min_step : step > max_step ? max_step : step;
        update.kept = exponential(splat(-call->rates[head] * step))[0];
        for (int64_t r = 0; r < state.num_rows; r++) update.steps[r] = x[r] * step;
        float *out = call->out + token * num_values + state.first_value;
        advance_rows(job->layer, &state, &update, token, out, scratch);
        for (int64_t r = 0; r < state.num_rows; r++) out[r] += skip * x[r];
    }
}

static enum status recur(struct pool *pool, const void *call, const struct recurrence *layer, task_function *advance) {
    float *mixed = pool_shared_scratch(pool, layer->num_tokens * num_channels(layer) * sizeof(float));
    if (!mixed) return OUT_OF_MEMORY;
    if (layer->num_drafts && !pool_reserve_worker_scratch(pool, STATE_ROWS * layer->key_dim * sizeof(float)))
        return OUT_OF_MEMORY;
    enum status status = convolve(pool, &(struct conv_job){layer, true, mixed});
    if (status != DONE) return status;
    int64_t num_tasks = layer->num_sequences * layer->num_value_heads * tasks_per_head(layer);
    pool_run(pool, advance, &(struct recurrent_job){call, layer, mixed}, num_tasks);
    return DONE;
}

static enum status delta_net(struct pool *pool, const void *arguments) {
    const struct delta_net_call *call = arguments;
    return recur(pool, call, &call->layer, advance_delta_rule);
}

static enum status mamba(struct pool *pool, const void *arguments) {
    const struct mamba_call *call = arguments;
    return recur(pool, call, &call->layer, advance_mamba);
}
