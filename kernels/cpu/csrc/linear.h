// x @ W.T + bias. For a quantized weight the inputs are first laid out chunk by chunk, in tiles of tokens; then each
// task multiplies one tile by two panels. Zero points and offsets are a small product of their own, with the sums of
// the inputs.
#pragma once

#include "linear_dense.h"
#include "linear_trellis.h"
#include "tiles.h"

struct linear_job {
    const struct linear_call *call;
    int64_t num_chunks, num_runs, num_panels, num_pairs;
    int64_t inputs_bytes, num_sums, scratch_bytes;
    uint8_t *inputs;  // see tiles.h
    float *sums;      // [tokens / PREPARE_TOKENS][runs][PREPARE_TOKENS] of the inputs
    float *units;     // [tokens]: what the inputs and their sums are short of
    struct scale_reader scales;
    struct codes_as codes;  // for rounded inputs
    lookup codebook;        // for float inputs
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

INLINE float *sums_of(const struct linear_job *job, uint64_t token, int64_t run) {
    return job->sums + (token / PREPARE_TOKENS * job->num_runs + run) * PREPARE_TOKENS + token % PREPARE_TOKENS;
}

INLINE void prepare_inputs_as(const struct linear_job *job, int64_t first, const int num_parts) {
    const struct linear_call *call = job->call;
    const struct weight *weight = &call->weight;
    int64_t count = min(PREPARE_TOKENS, call->num_tokens - first), shift = job->scales.run_shift;
    const float *rows = call->x + first * call->x_stride;
    float inverse_units[PREPARE_TOKENS], *all_sums = sums_of(job, first, 0);
    for (int64_t t = 0; t < count; t++) {
        const float *row = rows + t * call->x_stride;
        job->units[first + t] = weight->round_inputs ? unit_of_row(row, weight->in_features, job->codes.dot_bits) : 1;
        inverse_units[t] = 1 / job->units[first + t];
    }
    memset(all_sums, 0, job->num_runs * PREPARE_TOKENS * sizeof(float));
    for (int64_t chunk = 0; chunk < job->num_chunks; chunk++)
        for (int64_t t = 0; t < count; t++) {
            float spare[CHUNK], sums[2];
            const float *x = chunk_inputs(weight, rows + t * call->x_stride, chunk * CHUNK, spare);
            int64_t place = place_of_chunk(call, job->num_chunks, first, chunk) + t;
            if (weight->round_inputs)
                round_chunk(x, inverse_units[t], (struct rounded_chunk *)job->inputs + place, sums, job->codes.dot_bits,
                            num_parts);
            else copy_chunk(x, (struct float_chunk *)job->inputs + place, sums);
            UNROLLED for (int part = 0; part < num_parts; part++)
                all_sums[((chunk * CHUNK + part * HALF_CHUNK) >> shift) * PREPARE_TOKENS + t] += sums[part];
        }
}

static void prepare_inputs(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct linear_job job = *(const struct linear_job *)argument;
    if (job.codes.num_parts == 1) prepare_inputs_as(&job, task * PREPARE_TOKENS, 1);
    else prepare_inputs_as(&job, task * PREPARE_TOKENS, 2);
}

INLINE void add_offsets_to_tile(const struct scales *by, int64_t num_runs, const float *sums, floats (*totals)[2],
                                const int num_tokens) {
    floats added[4][2];
    UNROLLED for (int t = 0; t < num_tokens; t++)
        UNROLLED for (int v = 0; v < 2; v++) added[t][v] = totals[t][v];
    int64_t run = 0;
    do {
        UNROLLED for (int t = 0; t < num_tokens; t++)
            UNROLLED for (int v = 0; v < 2; v++)
                added[t][v] = multiply_add(by->offsets[run][v], splat(sums[run * PREPARE_TOKENS + t]), added[t][v]);
    } while (++run < num_runs);
    UNROLLED for (int t = 0; t < num_tokens; t++)
        UNROLLED for (int v = 0; v < 2; v++) totals[t][v] = added[t][v];
}

INLINE void add_offsets(const struct linear_job *job, const struct super_block *block, int64_t first_token,
                        int64_t num_tokens, int64_t first_run, int64_t num_runs) {
    int64_t t = 0;
    for (; t + 4 <= num_tokens; t += 4)
        add_offsets_to_tile(&block->by, num_runs, sums_of(job, first_token + t, first_run), block->totals + t, 4);
    for (; t + 2 <= num_tokens; t += 2)
        add_offsets_to_tile(&block->by, num_runs, sums_of(job, first_token + t, first_run), block->totals + t, 2);
    if (t < num_tokens)
        add_offsets_to_tile(&block->by, num_runs, sums_of(job, first_token + t, first_run), block->totals + t, 1);
}

INLINE void write_panel(const struct linear_job *job, int64_t panel, int64_t first_token, int64_t num_tokens,
                        floats (*totals)[2]) {
    const struct linear_call *call = job->call;
    const struct weight *weight = &call->weight;
    bool has_byte_codebook = weight->kind == CODEBOOK && weight->round_inputs;
    float factor = has_byte_codebook ? 1 / codebook_multiplier(weight) : level_factor(weight->kind);
    for (int64_t v = 0, row = panel * PANEL; v < 2 && row < weight->out_features; v++, row += LANES) {
        int64_t count = weight->out_features - row;
        floats factors = (weight->factors ? load(weight->factors + row) : splat(1)) * factor;
        floats bias = weight->bias ? load_first(weight->bias + row, count) : splat(0);
        for (int64_t t = 0, token = first_token; t < num_tokens; t++, token++) {
            floats result = multiply_add(totals[t][v] * job->units[token], factors, bias);
            store_first(call->out + token * call->out_stride + row, result, count);
        }
    }
}

static void multiply_panels(const void *argument, int64_t index, void *scratch) {
    (void)scratch;
    const struct linear_job *job = argument;
    const struct linear_call *call = job->call;
    const struct weight *weight = &call->weight;
    int64_t first_token = index / job->num_pairs * TILE_TOKENS, panel = index % job->num_pairs;
    int64_t num_tokens = min(TILE_TOKENS, call->num_tokens - first_token);
    // The panels are half the weight apart, so that a thread's tasks read two long runs.
    int64_t panels[2] = {panel, panel + job->num_pairs};
    floats totals[2 * TILE_TOKENS][2];
    struct super_block blocks[2];
    struct panel_task task = {.blocks = blocks, .num_panels = panels[1] < job->num_panels ? 2 : 1,
                              .num_tokens = num_tokens, .run_shift = job->scales.run_shift};
    for (int s = 0; s < task.num_panels; s++) {
        blocks[s].chunks = chunk_at(weight, panels[s], 0);
        blocks[s].totals = totals + s * num_tokens;
        for (int64_t t = 0; t < num_tokens; t++) blocks[s].totals[t][0] = blocks[s].totals[t][1] = splat(0);
        // Taking the next task waits for this one's stores, so their lines should be here by then.
        float *out = call->out + first_token * call->out_stride + panels[s] * PANEL;
        for (int64_t line = 0; line < PANEL * (int)sizeof(float); line += CACHE_LINE) {
            if (weight->factors) prefetch(weight->factors + panels[s] * PANEL, line);
            for (int64_t t = 0; t < num_tokens; t++) prefetch_to_write(out + t * call->out_stride, line);
        }
    }

    const uint8_t *inputs = job->inputs + first_token * job->num_chunks * input_bytes(weight);
    for (int64_t column = 0; column < weight->num_columns; column += SUPER_BLOCK) {
        task.inputs = inputs, task.num_chunks = chunks_from(weight, column);
        int64_t num_runs = count_runs(&job->scales, task.num_chunks);
        for (int s = 0; s < task.num_panels; s++) {
            read_super_block(&job->scales, panels[s], column, num_runs, &blocks[s].by);
            if (job->scales.has_offsets)
                add_offsets(job, &blocks[s], first_token, num_tokens, column >> task.run_shift, num_runs);
        }
        if (weight->round_inputs) multiply_rounded(&task, &job->codes);
        else for (int s = 0; s < task.num_panels; s++) multiply_floats(weight, &task, &blocks[s], &job->codebook);

        inputs += task.num_chunks * num_tokens * input_bytes(weight);
        for (int s = 0; s < task.num_panels; s++) blocks[s].chunks += task.num_chunks * chunk_bytes(weight->bits);
    }
    for (int s = 0; s < task.num_panels; s++) write_panel(job, panels[s], first_token, num_tokens, blocks[s].totals);
}

static struct linear_job plan_linear(const struct linear_call *call) {
    const struct weight *weight = &call->weight;
    struct linear_job job = {.call = call, .num_chunks = divide_up(weight->num_columns, CHUNK),
                             .num_panels = divide_up(weight->out_features, PANEL),
                             .num_pairs = divide_up(weight->out_features, 2 * PANEL)};
    if (weight->round_inputs) job.codes = codes_of(weight);
    else job.codebook = lookup_of(weight);
    struct origin origin = weight->round_inputs ? rounded_origin(job.codes.dot_bits) : float_origin(weight);
    job.scales = scale_reader_of(weight, origin);
    job.num_runs = count_runs(&job.scales, job.num_chunks);
    job.inputs_bytes = call->num_tokens * job.num_chunks * input_bytes(weight);
    job.num_sums = round_up(call->num_tokens, PREPARE_TOKENS) * job.num_runs;
    job.scratch_bytes = job.inputs_bytes + (job.num_sums + call->num_tokens) * sizeof(float);
    return job;
}

static void run_panels(struct pool *pool, const struct linear_call *call, void *scratch) {
    struct linear_job job = plan_linear(call);
    job.inputs = scratch;
    job.sums = (float *)(job.inputs + job.inputs_bytes);
    job.units = job.sums + job.num_sums;
    pool_run(pool, prepare_inputs, &job, divide_up(call->num_tokens, PREPARE_TOKENS));
    pool_run(pool, multiply_panels, &job, divide_up(call->num_tokens, TILE_TOKENS) * job.num_pairs);
}

static int64_t scratch_bytes_of(const struct linear_call *call) {
    return call->weight.kind == TRELLIS ? trellis_scratch_bytes(call) : plan_linear(call).scratch_bytes;
}

static void run_quantized(struct pool *pool, const struct linear_call *call, void *scratch) {
    if (call->weight.kind == TRELLIS) run_trellis(pool, call, scratch);
    else run_panels(pool, call, scratch);
}

static enum status linear(struct pool *pool, const void *arguments) {
    const struct linear_call *call = arguments;
    if (call->weight.kind == DENSE) return dense_linear(pool, call);
    void *scratch = pool_shared_scratch(pool, scratch_bytes_of(call));
    if (!scratch) return OUT_OF_MEMORY;
    run_quantized(pool, call, scratch);
    return DONE;
}
