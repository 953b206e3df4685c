// Writes the layouts of panels.h, scales.h and trellis.h, and turns FP8 into codes that 8-bit instructions take.
#pragma once

#include "scales.h"
#include "trellis.h"

// One vector of rows, `stride` apart.
INLINE void pack_vector(const uint8_t *codes, int64_t stride, uint8_t *chunk, int vector, const int kind,
                        const int bits) {
    if (kind == FLOAT8) {
        for (int lane = 0; lane < LANES; lane++)
            for (int i = 0; i < CHUNK; i++) chunk[i * PANEL + vector * LANES + lane] = codes[lane * stride + i];
        return;
    }
    words stored[QUADS] = {0};
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        words four = quad_of_rows(codes + 4 * quad, stride);
        UNROLLED for (int i = 0; i < bits; i++) {
            const struct field field = field_of(quad, i, bits);
            stored[i] |= (four & field.mask) << field.shift;
        }
    }
    memcpy(chunk + vector * bits * sizeof(words), stored, bits * sizeof(words));
}

static void pack_vector_of_rows(const struct pack_call *call, int64_t first_row) {
    const struct weight *weight = &call->weight;
    int64_t width = weight->num_columns, num_rows = min(LANES, weight->out_features - first_row);
    uint8_t *chunk = (uint8_t *)chunk_at(weight, first_row / PANEL, 0);
    for (int64_t column = 0; column < width; column += CHUNK, chunk += chunk_bytes(weight->bits)) {
        uint8_t padded[LANES * CHUNK];
        bool is_whole = num_rows == LANES && width - column >= CHUNK;
        if (!is_whole) {
            memset(padded, 0, sizeof padded);
            for (int64_t row = 0, count = min(CHUNK, width - column); row < num_rows; row++)
                memcpy(padded + row * CHUNK, call->codes + (first_row + row) * width + column, count);
        }
        // The next rows, as one run.
        for (int line = 0; line < LANES * CHUNK; line += CACHE_LINE)
            prefetch(call->codes, (first_row + LANES) * width + column * LANES + line);
        const uint8_t *codes = is_whole ? call->codes + first_row * width + column : padded;
        WITH_KIND_AND_BITS(weight, pack_vector, codes, is_whole ? width : CHUNK, chunk, first_row / LANES % 2);
    }
}

// `index` counts the super-blocks of all rows.
static void pack_row_of_record(const struct pack_call *call, struct record record, int64_t index, int row,
                               uint8_t *to) {
    uint8_t *words_to = to + record.num_levels * 2 * PANEL + 4 * row;
    uint64_t pending = 0;
    int num_pending = 0, bits = (int)call->weight.scale_bits;
    for (int level = 0; level < record.num_levels; level++) {
        memcpy(to + 2 * (level * PANEL + row), (level ? call->super_offsets : call->super_scales) + index, 2);
        const int8_t *values = (level ? call->offsets : call->scales) + index * record.num_groups;
        for (int64_t group = 0; group < record.num_groups; group++) {
            pending |= (uint64_t)((values[group] - record.lowest) & ((1 << bits) - 1)) << num_pending;
            num_pending += bits;
            if (num_pending < 32) continue;
            memcpy(words_to, &pending, 4);
            words_to += 4 * PANEL, pending >>= 32, num_pending -= 32;
        }
    }
    if (num_pending) memcpy(words_to, &pending, 4);
}

static void pack_records(const struct pack_call *call, int64_t panel) {
    const struct weight *weight = &call->weight;
    struct record record = record_of(weight);
    int64_t num_records = weight->num_columns / SUPER_BLOCK;
    int64_t num_rows = min(PANEL, weight->out_features - panel * PANEL);
    uint8_t *to = (uint8_t *)weight->records + panel * num_records * record.num_bytes;
    if (num_rows < PANEL) memset(to, 0, num_records * record.num_bytes);
    for (int row = 0; row < num_rows; row++)
        for (int64_t i = 0; i < num_records; i++)
            pack_row_of_record(call, record, (panel * PANEL + row) * num_records + i, row, to + i * record.num_bytes);
}

// On the calling thread alone: between two layers the loader's own threads want the cores.
static enum status pack(struct pool *pool, const void *arguments) {
    (void)pool;
    const struct pack_call *call = arguments;
    if (call->weight.kind == TRELLIS) {
        pack_trellis(call);
        return DONE;
    }
    for (int64_t panel = 0; panel * PANEL < call->weight.out_features; panel++) {
        for (int v = 0; v < 2; v++) pack_vector_of_rows(call, panel * PANEL + v * LANES);
        if (call->weight.scale_bits) pack_records(call, panel);
    }
    return DONE;
}

enum { MAX_FP8_GROUP = 64 };

// The step is the power of two that puts the largest value between 64 and 120. E4M3 has four significant bits, so
// those from 8 up are then whole numbers already, and only smaller ones are rounded.
INLINE float fp8_group_to_int8(const uint8_t *fp8, uint8_t *codes) {
    floats values[MAX_FP8_GROUP / LANES];
    ints powers = (ints)splat(0x1p-9f / FP8_DIVISOR);  // E4M3's smallest
    UNROLLED for (int i = 0; i < MAX_FP8_GROUP / LANES; i++) {
        values[i] = load_fp8(fp8 + i * LANES);
        powers = larger_ints(powers, (ints)values[i] & 0x7F800000);
    }
    float step = peak_of_lanes(powers) / 64;
    UNROLLED for (int i = 0; i < MAX_FP8_GROUP / LANES; i++)
        store_low_bytes(codes + i * LANES, round_to_words(values[i] * (1 / step)) + 128);
    return step * FP8_DIVISOR;
}

static enum status fp8_to_int8(struct pool *pool, const void *arguments) {
    (void)pool;
    const struct fp8_to_int8_call *call = arguments;
    float *step = call->steps;
    for (int64_t row = 0; row < call->num_rows; row++)
        for (int64_t first = row * call->width, end = first + call->width; first < end; first += call->group_size) {
            int64_t count = min(call->group_size, end - first);
            if (count == MAX_FP8_GROUP) {
                *step++ = fp8_group_to_int8(call->fp8 + first, call->codes + first);
                continue;
            }
            uint8_t padded[MAX_FP8_GROUP] = {0};
            *step++ = fp8_group_to_int8(memcpy(padded, call->fp8 + first, count), padded);
            memcpy(call->codes + first, padded, count);
        }
    return DONE;
}
