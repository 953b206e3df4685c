// Panels of any quantized weight times float inputs. Each half chunk is summed, then scaled and added to the total.
#pragma once

#include "scales.h"

struct float_chunk {
    float columns[CHUNK];
};

// Also gives the sum of each half.
INLINE void copy_chunk(const float *x, struct float_chunk *to, float sums[2]) {
    memcpy(to, x, sizeof *to);
    UNROLLED for (int half = 0; half < 2; half++) {
        floats sum = {0};
        UNROLLED for (int i = 0; i < HALF_CHUNK; i += LANES) sum += load(x + half * HALF_CHUNK + i);
        sums[half] = sum_of_lanes(sum);
    }
}

INLINE struct origin float_origin(const struct weight *weight) {
    int middle = weight->kind == INTEGER ? 1 << (weight->bits - 1) : 0;
    return (struct origin){middle, middle};
}

// What decoded levels are short of, besides their scales.
INLINE float level_factor(int64_t kind) { return kind == FLOAT8 ? FP8_DIVISOR : 1; }

INLINE lookup lookup_of(const struct weight *weight) {
    static const float unused[16];
    return load_lookup(weight->kind == CODEBOOK ? weight->codebook : unused);
}

// Four columns of one vector of outputs, before scaling.
INLINE void decode_quad(const uint8_t *chunk, const lookup *codebook, int vector, const int quad, floats levels[4],
                        const int kind, const int bits) {
    if (kind == FLOAT8) {
        UNROLLED for (int i = 0; i < 4; i++) levels[i] = load_fp8(chunk + (4 * quad + i) * PANEL + vector * LANES);
    } else if (kind == CODEBOOK) {
        look_up(codebook, unpack_quad(chunk, vector, quad, bits), levels);
    } else {
        words codes = unpack_quad(chunk, vector, quad, bits);
        UNROLLED for (int i = 0; i < 4; i++) levels[i] = to_floats((ints)(codes >> 8 * i & 0xFF) - (1 << (bits - 1)));
    }
}

INLINE void decode_chunk_as(const uint8_t *chunk, const lookup *codebook, floats (*restrict decoded)[2], const int kind,
                            const int bits) {
    for (int v = 0; v < 2; v++) {
        prefetch_codes(chunk, v, 2, bits);
        UNROLLED for (int quad = 0; quad < QUADS; quad++) {
            floats levels[4];
            decode_quad(chunk, codebook, v, quad, levels, kind, bits);
            UNROLLED for (int i = 0; i < 4; i++) decoded[4 * quad + i][v] = levels[i];
        }
    }
}

static void decode_chunk(const struct weight *weight, const uint8_t *chunk, const lookup *codebook,
                         floats decoded[CHUNK][2]) {
    WITH_KIND_AND_BITS(weight, decode_chunk_as, chunk, codebook, decoded);
}

// One token uses each level once, straight from its register.
INLINE void multiply_one_token_as(const struct panel_task *task, const struct super_block *block, lookup codebook,
                                  const int kind, const int bits) {
    const struct float_chunk *x = task->inputs;
    const uint8_t *chunk = block->chunks;
    floats totals[2] = {block->totals[0][0], block->totals[0][1]};
    for (int64_t column = 0; column < task->num_chunks * CHUNK; column += CHUNK, x++, chunk += chunk_bytes(bits)) {
        // The halves go side by side, so that four sums hide the latency of a multiply-add.
        floats sums[2][2] = {0};
        UNROLLED for (int step = 0; step < QUADS; step++)
            UNROLLED for (int v = 0; v < 2; v++) {
                prefetch_codes(chunk, 2 * step + v, 2 * QUADS, bits);
                int half = step % 2, quad = half * QUADS / 2 + step / 2;
                floats levels[4];
                decode_quad(chunk, &codebook, v, quad, levels, kind, bits);
                UNROLLED for (int i = 0; i < 4; i++)
                    sums[half][v] = multiply_add(levels[i], splat(x->columns[4 * quad + i]), sums[half][v]);
            }
        UNROLLED for (int half = 0; half < 2; half++) {
            const floats *scales = block->by.scales[(column + half * HALF_CHUNK) >> task->run_shift];
            UNROLLED for (int v = 0; v < 2; v++) totals[v] = multiply_add(sums[half][v], scales[v], totals[v]);
        }
    }
    UNROLLED for (int v = 0; v < 2; v++) block->totals[0][v] = totals[v];
}

struct decoded_chunk {
    floats levels[CHUNK][2];
    const floats *scales[2];  // of each half
};

INLINE void add_chunk(const struct decoded_chunk *decoded, const struct float_chunk *x, floats (*restrict totals)[2],
                      const int num_tokens) {
    for (int half = 0; half < 2; half++) {
        floats sums[2 * TILE_ROWS][2];
        UNROLLED for (int t = 0; t < num_tokens; t++) sums[t][0] = sums[t][1] = splat(0);
        _Pragma("GCC unroll 2") for (int i = 0; i < HALF_CHUNK; i++)
            UNROLLED for (int t = 0; t < num_tokens; t++)
                UNROLLED for (int v = 0; v < 2; v++) {
                    floats input = splat(x[t].columns[half * HALF_CHUNK + i]);
                    sums[t][v] = multiply_add(decoded->levels[half * HALF_CHUNK + i][v], input, sums[t][v]);
                }
        UNROLLED for (int t = 0; t < num_tokens; t++)
            UNROLLED for (int v = 0; v < 2; v++)
                totals[t][v] = multiply_add(sums[t][v], decoded->scales[half][v], totals[t][v]);
    }
}

static void add_decoded(const struct decoded_chunk *decoded, const struct float_chunk *x, floats (*totals)[2],
                        int64_t num_tokens) {
    enum { MAX_TOKENS = TILE_ROWS >= 4 ? 8 : 6 };
    int64_t t = 0;
    for (; t + MAX_TOKENS <= num_tokens; t += MAX_TOKENS) add_chunk(decoded, x + t, totals + t, MAX_TOKENS);
    for (; t + 4 <= num_tokens; t += 4) add_chunk(decoded, x + t, totals + t, 4);
    for (; t + 2 <= num_tokens; t += 2) add_chunk(decoded, x + t, totals + t, 2);
    if (t < num_tokens) add_chunk(decoded, x + t, totals + t, 1);
}

static void multiply_floats(const struct weight *weight, const struct panel_task *task, const struct super_block *block,
                            const lookup *codebook) {
    int64_t num_tokens = task->num_tokens;
    if (num_tokens == 1) {
        WITH_KIND_AND_BITS(weight, multiply_one_token_as, task, block, *codebook);
        return;
    }
    const struct float_chunk *x = task->inputs;
    for (int64_t chunk = 0; chunk < task->num_chunks; chunk++, x += num_tokens) {
        struct decoded_chunk decoded;
        decode_chunk(weight, block->chunks + chunk * chunk_bytes(weight->bits), codebook, decoded.levels);
        for (int half = 0; half < 2; half++)
            decoded.scales[half] = block->by.scales[(chunk * CHUNK + half * HALF_CHUNK) >> task->run_shift];
        add_decoded(&decoded, x, block->totals, num_tokens);
    }
}
