// A trellis weight times inputs. They are scaled and rotated as they are laid out. A task then multiplies a tile of
// tokens by one block of outputs, so it has all that the second rotation needs before it writes them.
#pragma once

#include "hadamard.h"
#include "tiles.h"
#include "trellis.h"

struct trellis_row {
    float unit;    // what the inputs are short of
    float offset;  // of every output, in units: what the multiplied codes are above their levels, times the inputs
};

struct trellis_job {
    const struct linear_call *call;
    int64_t num_chunks, num_blocks;
    uint8_t *inputs;
    struct trellis_row *rows;            // [tokens]
    uint8_t levels[MAX_TRELLIS_LEVELS];  // measured from the middle code of `trellis_dot_bits`
};

INLINE int trellis_dot_bits(int64_t bits) { return bits == 4 ? 8 : 7; }

// No rotated input is larger. A bound will do for the row's unit, and saves keeping the whole rotated row.
INLINE float rotated_peak(const float *x, const float *scales, int64_t width) {
    ints peaks = {0};
    for (int64_t first = 0; first < width; first += TRELLIS_BLOCK) {
        floats sums = {0};
        UNROLLED for (int i = 0; i < TRELLIS_BLOCK; i += LANES)
            sums += (floats)magnitude_bits(load(x + first + i) * load(scales + first + i));
        peaks = larger_ints(peaks, magnitude_bits(splat(sum_of_lanes(sums))));
    }
    return peak_of_lanes(peaks) / __builtin_sqrtf(TRELLIS_BLOCK);
}

static void prepare_trellis_row(const struct trellis_job *job, int64_t token) {
    const struct linear_call *call = job->call;
    const struct weight *weight = &call->weight;
    const float *x = call->x + token * call->x_stride, *scales = weight->input_scales;
    int dot_bits = trellis_dot_bits(weight->bits);
    float unit = weight->round_inputs ? unit_of_peak(rotated_peak(x, scales, weight->in_features), dot_bits) : 1;
    float total = 0;
    for (int64_t first = 0; first < weight->in_features; first += TRELLIS_BLOCK) {
        // Exchanging two bits of each index, as `column_at` does, is the same before the rotation and after it.
        float block[TRELLIS_BLOCK];
        for (int run = 0; run < TRELLIS_BLOCK; run += 16)
            UNROLLED for (int i = 0; i < 16; i++)
                block[run + column_at(i)] = x[first + run + i] * scales[first + run + i];
        spread_head(block, TRELLIS_BLOCK);
        for (int i = 0; i < TRELLIS_BLOCK; i += CHUNK) {
            int64_t place = place_of_chunk(call, job->num_chunks, token, (first + i) / CHUNK);
            if (!weight->round_inputs) {
                memcpy((struct float_chunk *)job->inputs + place, block + i, sizeof(struct float_chunk));
                continue;
            }
            float sums[2];
            round_chunk(block + i, 1 / unit, (struct rounded_chunk *)job->inputs + place, sums, dot_bits, 1);
            total += sums[0];
        }
    }
    struct origin origin = rounded_origin(dot_bits);
    job->rows[token] = (struct trellis_row){unit, total * (float)(origin.middle - origin.centre)};
}

static void prepare_trellis_inputs(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct trellis_job *job = argument;
    int64_t end = min((task + 1) * PREPARE_TOKENS, job->call->num_tokens);
    for (int64_t token = task * PREPARE_TOKENS; token < end; token++) prepare_trellis_row(job, token);
}

// One tile of tokens times one block of outputs.
struct trellis_task {
    const uint8_t *symbols, *levels;
    const void *inputs;  // [num_chunks][num_tokens]
    int64_t num_chunks, num_tokens;
    floats (*totals)[2];  // [BLOCK_PANELS][num_tokens]
};

INLINE void prefetch_symbols(const uint8_t *stored, const int bits) {
    UNROLLED for (int line = 0; line < bits * (int)sizeof(words); line += CACHE_LINE)
        prefetch(stored, prefetch_bytes(bits) + line);
}

// A single token uses each quad as soon as it is decoded. For more, a chunk stays in registers while they all pass.
INLINE void walk_trellis(struct trellis_task task, const bool is_one_token, const int bits) {
    const struct codes_as as = {TRELLIS, bits, trellis_dot_bits(bits), 1, {0}};
    const int num_vectors = is_one_token ? 1 : DOT_VECTORS;
    const struct rounded_chunk *x = task.inputs;
    words carries[BLOCK_VECTORS] = {0};
    for (int64_t chunk = 0; chunk < task.num_chunks; chunk++, x += task.num_tokens)
        _Pragma("GCC unroll 1") for (uint64_t first = 0; first < BLOCK_VECTORS; first += num_vectors) {
            struct unpacked codes;
            codes.first_quad = 0, codes.num_quads = QUADS;
            codes.first_vector = first % 2, codes.num_vectors = num_vectors;
            words sum = {0};
            __asm__("" : "+r"(x));  // or the inputs are kept in scalar registers, which are slow to broadcast from
            UNROLLED for (int v = 0; v < num_vectors; v++, task.symbols += bits * sizeof(words)) {
                prefetch_symbols(task.symbols, bits);
                struct hashed hashed = hash_symbols(task.symbols, &carries[first + v], bits);
                UNROLLED for (int quad = 0; quad < QUADS; quad++) {
                    codes.quads[v][quad] = trellis_quad(&hashed, task.levels, quad, bits);
                    if (is_one_token) sum = add_quad(&sum, codes.quads[v][quad], x, quad, as);
                }
                codes.scales[v] = splat(1);
            }
            if (is_one_token) {
                floats *total = (floats *)task.totals + first;
                *total = dot_finish(sum, &x->multiplier, splat(1), *total, as.dot_bits);
            } else {
                add_to_tokens(&codes, x, task.totals + first / 2 * task.num_tokens, task.num_tokens, num_vectors, as);
            }
        }
}

INLINE void walk_trellis_tokens(const struct trellis_task *task, const int bits) {
    if (task->num_tokens == 1) walk_trellis(*task, true, bits);
    else walk_trellis(*task, false, bits);
}

static NOINLINE void multiply_trellis_rounded(const struct trellis_task *task, int64_t bits) {
    WITH_TRELLIS_BITS(bits, walk_trellis_tokens, task);
}

INLINE void decode_symbols(const uint8_t *stored, const uint8_t *levels, words *carry, words *quads, const int bits) {
    prefetch_symbols(stored, bits);
    struct hashed hashed = hash_symbols(stored, carry, bits);
    UNROLLED for (int quad = 0; quad < QUADS; quad++) quads[quad] = trellis_quad(&hashed, levels, quad, bits);
}

static NOINLINE void multiply_trellis_floats(struct trellis_task task, int64_t bits) {
    const struct float_chunk *x = task.inputs;
    const floats ones[2] = {splat(1), splat(1)};
    int middle = rounded_origin(trellis_dot_bits(bits)).middle;
    words carries[BLOCK_PANELS][2] = {0};
    struct decoded_chunk decoded = {.scales = {ones, ones}};
    for (int64_t chunk = 0; chunk < task.num_chunks; chunk++, x += task.num_tokens)
        for (int panel = 0; panel < BLOCK_PANELS; panel++) {
            for (int v = 0; v < 2; v++, task.symbols += bits * sizeof(words)) {
                words quads[QUADS];
                WITH_TRELLIS_BITS(bits, decode_symbols, task.symbols, task.levels, &carries[panel][v], quads);
                for (int quad = 0; quad < QUADS; quad++)
                    UNROLLED for (int i = 0; i < 4; i++)
                        decoded.levels[4 * quad + i][v] = to_floats((ints)(quads[quad] >> 8 * i & 0xFF) - middle);
            }
            add_decoded(&decoded, x, task.totals + panel * task.num_tokens, task.num_tokens);
        }
}

// `totals` is this token's in the first panel, and the next panel's lie `stride` further.
INLINE void write_trellis_block(const struct trellis_job *job, int64_t first_row, int64_t token, floats (*totals)[2],
                                int64_t stride) {
    const struct weight *weight = &job->call->weight;
    struct trellis_row row = job->rows[token];
    float block[TRELLIS_BLOCK], *out = job->call->out + token * job->call->out_stride + first_row;
    UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
        floats total = (totals[v / 2 * stride][v % 2] - row.offset) * row.unit;
        store(block + v * LANES, total * load(weight->factors + first_row + v * LANES));
    }
    spread_head(block, TRELLIS_BLOCK);
    for (int i = 0; i < TRELLIS_BLOCK; i += LANES) {
        floats bias = weight->bias ? load(weight->bias + first_row + i) : splat(0);
        store(out + i, multiply_add(load(block + i), load(weight->output_scales + first_row + i), bias));
    }
}

static void multiply_trellis_block(const void *argument, int64_t index, void *scratch) {
    (void)scratch;
    const struct trellis_job *job = argument;
    const struct linear_call *call = job->call;
    const struct weight *weight = &call->weight;
    int64_t first_token = index / job->num_blocks * TILE_TOKENS, block = index % job->num_blocks;
    int64_t num_tokens = min(TILE_TOKENS, call->num_tokens - first_token), first_row = block * TRELLIS_BLOCK;
    floats totals[BLOCK_PANELS * TILE_TOKENS][2];
    memset(totals, 0, BLOCK_PANELS * num_tokens * sizeof *totals);
    for (int64_t line = 0; line < TRELLIS_BLOCK * (int)sizeof(float); line += CACHE_LINE) {
        prefetch(weight->factors + first_row, line);
        prefetch(weight->output_scales + first_row, line);
        for (int64_t t = first_token; t < first_token + num_tokens; t++)
            prefetch_to_write(call->out + t * call->out_stride + first_row, line);
    }

    struct trellis_task task = {.symbols = trellis_block_at(weight, block), .levels = job->levels,
                                .inputs = job->inputs + first_token * job->num_chunks * input_bytes(weight),
                                .num_chunks = job->num_chunks, .num_tokens = num_tokens, .totals = totals};
    if (weight->round_inputs) multiply_trellis_rounded(&task, weight->bits);
    else multiply_trellis_floats(task, weight->bits);
    for (int64_t t = 0; t < num_tokens; t++)
        write_trellis_block(job, first_row, first_token + t, totals + t, num_tokens);
}

INLINE int64_t trellis_scratch_bytes(const struct linear_call *call) {
    int64_t row_bytes = call->weight.in_features / CHUNK * input_bytes(&call->weight);
    return call->num_tokens * (row_bytes + sizeof(struct trellis_row));
}

static void run_trellis(struct pool *pool, const struct linear_call *call, void *scratch) {
    const struct weight *weight = &call->weight;
    struct trellis_job job = {.call = call, .num_chunks = weight->in_features / CHUNK,
                              .num_blocks = weight->out_features / TRELLIS_BLOCK, .inputs = scratch};
    job.rows = (struct trellis_row *)(job.inputs + call->num_tokens * job.num_chunks * input_bytes(weight));
    uint32_t middle = rounded_origin(trellis_dot_bits(weight->bits)).middle;
    for (int i = 0; i < 4 << weight->bits; i += LANES)
        store_low_bytes(job.levels + i, round_to_words(load(weight->codebook + i)) + middle);
    pool_run(pool, prepare_trellis_inputs, &job, divide_up(call->num_tokens, PREPARE_TOKENS));
    pool_run(pool, multiply_trellis_block, &job, divide_up(call->num_tokens, TILE_TOKENS) * job.num_blocks);
}
