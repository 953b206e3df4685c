// Panels of an integer weight times inputs rounded to int8. A chunk's dot product with the codes is exact.
// A codebook weight goes the same way, with each of its levels as a code.
//
// Each chunk of inputs has a scale of its own, which is a whole multiple of one unit for the token. So where a dot
// product must be widened by a multiplication, that applies the scale at no cost.
#pragma once

#include "scales.h"

struct rounded_chunk {
    uint32_t quads[QUADS];  // int8 codes
    struct multiplier multiplier;
    uint32_t starts[2];  // of each part's dot product, if `is_centred`
};

// How stored codes become those that are multiplied.
struct codes_as {
    int kind, bits, dot_bits;
    int num_parts;  // of a chunk, each with its own scales: 1 or 2
    words codebook;
};

// Where a dot product is summed in 16-bit lanes, one with 8-bit codes must be widened after every quad. With inputs
// that are rounded COARSELY, so that the magnitudes of a lane's sixteen add up to at most 255, it fits as it is. That
// takes half the multiplications, and about one bit from inputs that are all of a size. Such codes have these dot_bits.
enum { COARSELY = 2, COARSE_DOT_BITS = 9 };

// What the magnitudes of a lane's sixteen inputs may add up to, before each is rounded, perhaps up. 0 for no limit.
// Codes of 7 bits, which lie within 63 of the middle, need one too, and lose a third of a bit from normal inputs.
INLINE int lane_sum_limit(int dot_bits) {
    if (!BYTE_CODES_LIMIT_PAIRS || (dot_bits != 7 && dot_bits != COARSE_DOT_BITS)) return 0;
    return INT16_MAX / (dot_bits == 7 ? 63 : 128) - HALF_CHUNK / 2;
}

// Sums of such codes fit in 16 bits only when they are measured from the middle one. So a dot product starts from
// the negated product of that code with the inputs.
INLINE bool is_centred(int dot_bits) { return dot_bits >= 5 && dot_bits != 8; }

INLINE struct origin rounded_origin(int dot_bits) {
    int middle = dot_bits == COARSE_DOT_BITS ? 128 : 1 << (dot_bits - 1);
    return (struct origin){middle, is_centred(dot_bits) ? middle : dot_bits == 8 ? BYTE_CODES_LOWERED_BY : 0};
}

INLINE float codebook_multiplier(const struct weight *weight) { return weight->codebook[16]; }

INLINE struct codes_as codes_of(const struct weight *weight) {
    struct codes_as as = {(int)weight->kind, (int)weight->bits, (int)weight->bits, 1, {0}};
    if (1 << run_shift(weight) == HALF_CHUNK || weight->bits == 6) as.num_parts = 2;
    bool may_be_coarse = BYTE_CODES_LIMIT_PAIRS && weight->bits == 8 && as.num_parts == 1;
    if (may_be_coarse && weight->round_inputs == COARSELY) as.dot_bits = COARSE_DOT_BITS;
    if (weight->kind != CODEBOOK) return as;

    float peak = 0;
    for (int i = 0; i < 16; i++) peak = fabsf(weight->codebook[i]) > peak ? fabsf(weight->codebook[i]) : peak;
    as.dot_bits = weight->bits == 4 && peak * codebook_multiplier(weight) < 15.5f ? 5 : 8;
    UNROLLED for (int i = 0; i < (int)sizeof(words); i += LANES) {
        words levels = round_to_words(load(weight->codebook + i % 16) * codebook_multiplier(weight));
        store_low_bytes((uint8_t *)&as.codebook + i, levels + (uint32_t)rounded_origin(as.dot_bits).middle);
    }
    return as;
}

// The chunk with the largest input gets the largest multiplier. An infinite or NaN input makes the unit so too, and
// reaches every output.
INLINE float unit_of_peak(float peak, int dot_bits) {
    int limit = lane_sum_limit(dot_bits);
    if (limit) peak *= (float)divide_up(127 * HALF_CHUNK, limit);  // a chunk may need that much more than its peak does
    return (peak < 1e-30f ? 1e-30f : peak) / (127.0f * (MAX_MULTIPLIER - 1));
}

INLINE float unit_of_row(const float *x, int64_t width, int dot_bits) {
    ints magnitudes = {0};
    for (int64_t i = 0; i < width; i += LANES)
        magnitudes = larger_ints(magnitudes, magnitude_bits(load_first(x + i, width - i)));
    return unit_of_peak(peak_of_lanes(magnitudes), dot_bits);
}

// The larger of two sums of magnitudes: of each quad's first two inputs, and of its last two.
INLINE float lane_sum_of_chunk(const float *x) {
    floats sums = {0};
    UNROLLED for (int i = 0; i < CHUNK; i += LANES) sums += (floats)magnitude_bits(load(x + i));
    float first = 0, last = 0;
    UNROLLED for (int i = 0; i < LANES; i += 4) first += sums[i] + sums[i + 1], last += sums[i + 2] + sums[i + 3];
    return first > last ? first : last;
}

// What must be rounded to at most 127.
INLINE float peak_of_chunk(const float *x, int dot_bits) {
    typedef uint64_t pairs __attribute__((vector_size(4 * LANES)));
    ints magnitudes = {0};
    UNROLLED for (int i = 0; i < CHUNK; i += LANES) {
        floats v = load(x + i);
        magnitudes = larger_ints(magnitudes, magnitude_bits(v));
        if (BYTE_CODES_LIMIT_PAIRS && dot_bits >= 8)
            magnitudes = larger_ints(magnitudes, magnitude_bits(v + (floats)((pairs)v >> 32)));
    }
    float peak = peak_of_lanes(magnitudes);
    float by_sum = lane_sum_limit(dot_bits) ? lane_sum_of_chunk(x) * (127.0f / lane_sum_limit(dot_bits)) : 0;
    return by_sum > peak ? by_sum : peak;
}

// Also gives the sum of each part's rounded inputs, in units.
INLINE void round_chunk(const float *x, float inverse_unit, struct rounded_chunk *rounded, float sums[2], int dot_bits,
                        const int num_parts) {
    typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
    float least = peak_of_chunk(x, dot_bits) * (inverse_unit * (1.0f / 127));
    int32_t multiplier = least < 2 * MAX_MULTIPLIER ? (int32_t)least + 1 : 1;
    rounded->multiplier = (struct multiplier){(float)multiplier, 0x10001u * multiplier};
    float inverse = inverse_unit / (float)multiplier;
    UNROLLED for (int part = 0; part < num_parts; part++) {
        const int first = part * HALF_CHUNK, end = first + CHUNK / num_parts;
        words sum = {0}, start = {0}, centres = splat_word(0x01010101u * rounded_origin(dot_bits).middle);
        UNROLLED for (int i = first; i < end; i += LANES) {
            words codes = round_to_words(load(x + i) * inverse);
            store_low_bytes((uint8_t *)rounded->quads + i, codes);
            sum += codes;
        }
        sums[part] = (float)multiplier * (float)(int32_t)sum_of_word_lanes(sum);
        if (!is_centred(dot_bits)) continue;
        UNROLLED for (int quad = first / 4; quad < end / 4; quad++)
            start = dot_add(start, centres, (words)-(bytes)splat_word(rounded->quads[quad]), 6);
        rounded->starts[part] = start[0];
    }
}

INLINE words codes_at(const uint8_t *chunk, int vector, const int quad, const struct codes_as as) {
    words stored = unpack_quad(chunk, vector, quad, as.bits);
    return as.kind == CODEBOOK ? look_up_bytes(as.codebook, stored) : stored;
}

// `quad` counts from the start of the chunk, and `sum` is not read at the start of a part.
INLINE words add_quad(const words *sum, words codes, const struct rounded_chunk *x, const int quad,
                      const struct codes_as as) {
    const int part_quads = QUADS / as.num_parts;
    words inputs = splat_word(x->quads[quad]);
    if (quad % part_quads) return dot_add(*sum, codes, inputs, as.dot_bits);
    if (is_centred(as.dot_bits)) return dot_add(splat_word(x->starts[quad / part_quads]), codes, inputs, as.dot_bits);
    return dot_start(codes, inputs, as.dot_bits);
}

// One part of a chunk, for one vector of outputs or both.
struct unpacked {
    words quads[2][QUADS];
    floats scales[2];
    int first_quad, num_quads, first_vector, num_vectors;
};

INLINE void add_unpacked(const struct unpacked *codes, const struct rounded_chunk *x, floats (*restrict totals)[2],
                         const int num_tokens, const struct codes_as as) {
    words sums[DOT_TOKENS][2];
    UNROLLED for (int quad = 0; quad < codes->num_quads; quad++)
        UNROLLED for (int t = 0; t < num_tokens; t++)
            UNROLLED for (int v = 0; v < codes->num_vectors; v++)
                sums[t][v] = add_quad(&sums[t][v], codes->quads[v][quad], x + t, codes->first_quad + quad, as);
    UNROLLED for (int t = 0; t < num_tokens; t++)
        UNROLLED for (int v = 0; v < codes->num_vectors; v++) {
            floats *total = &totals[t][codes->first_vector + v];
            *total = dot_finish(sums[t][v], &x[t].multiplier, codes->scales[v], *total, as.dot_bits);
        }
}

INLINE void add_to_tokens(const struct unpacked *codes, const struct rounded_chunk *x, floats (*restrict totals)[2],
                          int64_t num_tokens, const int num_vectors, const struct codes_as as) {
    const int tile = (int)max(DOT_TOKENS * DOT_VECTORS / num_vectors, 1);
    int64_t t = 0;
    for (; t + tile <= num_tokens; t += tile) add_unpacked(codes, x + t, totals + t, tile, as);
    if (tile > 2 && t + 2 <= num_tokens) add_unpacked(codes, x + t, totals + t, 2, as), t += 2;
    if (tile > 1 && t < num_tokens) add_unpacked(codes, x + t, totals + t, 1, as);
}

// Codes are unpacked once, and stay in registers while all the tokens pass.
INLINE void add_many_tokens(const uint8_t *chunk, const floats *const scales[2], const struct rounded_chunk *x,
                            floats (*restrict totals)[2], int64_t num_tokens, const struct codes_as as) {
    const int num_quads = QUADS / as.num_parts, num_vectors = as.num_parts == 2 ? 2 : DOT_VECTORS;
    UNROLLED for (int part = 0; part < as.num_parts; part++)
        for (int first = 0; first < 2; first += num_vectors) {
            struct unpacked codes;
            codes.first_quad = part * num_quads, codes.num_quads = num_quads;
            codes.first_vector = first, codes.num_vectors = num_vectors;
            UNROLLED for (int v = 0; v < num_vectors; v++) {
                prefetch_codes(chunk, 2 * part + first + v, 2 * as.num_parts, as.bits);
                UNROLLED for (int quad = 0; quad < num_quads; quad++)
                    codes.quads[v][quad] = codes_at(chunk, first + v, codes.first_quad + quad, as);
                codes.scales[v] = scales[part][first + v];
            }
            add_to_tokens(&codes, x, totals, num_tokens, num_vectors, as);
        }
}

// For one or two tokens, each quad is used as soon as it is unpacked.
INLINE void add_few_tokens(const uint8_t *chunk, const floats *const scales[2], const struct rounded_chunk *x,
                           floats (*restrict totals)[2], const int num_tokens, const struct codes_as as) {
    const int part_quads = QUADS / as.num_parts;
    words sums[2][2];
    floats added[2][2];
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        prefetch_codes(chunk, quad, QUADS, as.bits);
        UNROLLED for (int v = 0; v < 2; v++) {
            words codes = codes_at(chunk, v, quad, as);
            UNROLLED for (int t = 0; t < num_tokens; t++) {
                sums[t][v] = add_quad(&sums[t][v], codes, x + t, quad, as);
                if ((quad + 1) % part_quads) continue;
                floats total = quad < part_quads ? totals[t][v] : added[t][v];
                const floats *part_scales = scales[quad / part_quads];
                added[t][v] = dot_finish(sums[t][v], &x[t].multiplier, part_scales[v], total, as.dot_bits);
            }
        }
    }
    UNROLLED for (int t = 0; t < num_tokens; t++)
        UNROLLED for (int v = 0; v < 2; v++) totals[t][v] = added[t][v];
}

// Two panels go side by side: on a single run of memory, a core keeps too few loads in flight to fill the bus.
INLINE void walk_rounded(struct panel_task task, const int few_tokens, const struct codes_as as) {
    const struct rounded_chunk *x = task.inputs;
    int64_t num_tokens = few_tokens ? few_tokens : task.num_tokens;
    for (int64_t index = 0; index < task.num_chunks; index++, x += num_tokens) {
        int64_t runs[2] = {index * CHUNK >> task.run_shift, (index * CHUNK + HALF_CHUNK) >> task.run_shift};
        for (const struct super_block *block = task.blocks; block < task.blocks + task.num_panels; block++) {
            const uint8_t *chunk = block->chunks + index * chunk_bytes(as.bits);
            const floats *scales[2] = {block->by.scales[runs[0]], block->by.scales[runs[1]]};
            if (few_tokens) add_few_tokens(chunk, scales, x, block->totals, few_tokens, as);
            else add_many_tokens(chunk, scales, x, block->totals, num_tokens, as);
        }
    }
}

INLINE void walk_tokens(const struct panel_task *task, const struct codes_as as) {
    if (task->num_tokens == 1) walk_rounded(*task, 1, as);
    else if (task->num_tokens == 2) walk_rounded(*task, 2, as);
    else walk_rounded(*task, 0, as);
}

INLINE void walk_parts(const struct panel_task *task, const struct codes_as *as, const int kind, const int bits,
                       const int dot_bits) {
    if (as->num_parts == 2 || bits == 6) walk_tokens(task, (struct codes_as){kind, bits, dot_bits, 2, as->codebook});
    else walk_tokens(task, (struct codes_as){kind, bits, dot_bits, 1, as->codebook});
}

INLINE void multiply_rounded_as(const struct panel_task *task, const struct codes_as *as, const int kind,
                                const int bits) {
    if (kind == CODEBOOK && bits == 4 && as->dot_bits == 5) walk_parts(task, as, kind, bits, 5);
    else if (BYTE_CODES_LIMIT_PAIRS && bits == 8 && as->dot_bits == COARSE_DOT_BITS)
        walk_tokens(task, (struct codes_as){kind, bits, COARSE_DOT_BITS, 1, as->codebook});
    else walk_parts(task, as, kind, bits, kind == CODEBOOK ? 8 : bits);
}

static NOINLINE void multiply_rounded(const struct panel_task *task, const struct codes_as *as) {
    WITH_CODES_OF(as, multiply_rounded_as, task, as);
}
