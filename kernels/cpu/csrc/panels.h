// The layout of a quantized weight's codes, and how they are read. scales.h has the rest of the weight.
//
// A panel is two vectors of outputs, one output to a lane, so nothing is summed across lanes. It is stored chunk by
// chunk, 32 columns each. For integer and codebook weights a chunk is [2][bits] vectors that unpack to [2][8] quads.
// Each byte holds as many whole codes as fit, of consecutive quads from its low end. With 3, 5 or 6 bits that leaves
// some bits at the top. Those of consecutive vectors, strung together, are the codes of the last quads.
//
// An FP8 chunk is [32][PANEL] bytes.
#pragma once

#include "numbers.h"

enum { PANEL = 2 * LANES, CHUNK = 32, QUADS = CHUNK / 4 };
enum { HALF_CHUNK = CHUNK / 2 };  // the kernels can change scale this often

INLINE int64_t chunk_bytes(int64_t bits) { return PANEL * CHUNK / 8 * bits; }

INLINE const uint8_t *chunk_at(const struct weight *weight, int64_t panel, int64_t column) {
    return weight->codes + (panel * divide_up(weight->num_columns, CHUNK) + column / CHUNK) * chunk_bytes(weight->bits);
}

// The bits of a quad that one stored vector has are `vector >> shift & mask`.
struct field {
    int shift;
    uint32_t mask;
};

INLINE struct field field_of(const int quad, const int stored, const int bits) {
    const int per_byte = 8 / bits, spare = 8 % bits, num_whole = per_byte * bits;
    const uint32_t code_mask = (1u << bits) - 1;
    if (quad < num_whole)
        return (struct field){quad % per_byte * bits, stored == quad / per_byte ? 0x01010101 * code_mask : 0};
    const int place = stored * spare - (quad - num_whole) * bits;  // of this vector's spare bits in the code
    if (place <= -spare || place >= bits) return (struct field){0, 0};
    const uint32_t spare_mask = (1u << spare) - 1, mask = place < 0 ? spare_mask >> -place : spare_mask << place;
    return (struct field){8 - spare - place, 0x01010101 * (mask & code_mask)};
}

INLINE words unpack_quad(const uint8_t *chunk, int vector, const int quad, const int bits) {
    const uint8_t *from = chunk + vector * bits * sizeof(words);
    if (8 % bits == 0 || quad < 8 / bits * bits) {
        const struct field whole = field_of(quad, quad / (8 / bits), bits);
        return in_register((words)load(from + quad / (8 / bits) * sizeof(words))) >> whole.shift & whole.mask;
    }
    words codes = {0};
    UNROLLED for (int stored = 0; stored < bits; stored++) {
        const struct field field = field_of(quad, stored, bits);
        if (field.mask) codes |= (words)load(from + stored * sizeof(words)) >> field.shift & field.mask;
    }
    return codes;
}

// Four codes, a byte each, from one vector of rows that lie `stride` apart.
INLINE words quad_of_rows(const uint8_t *codes, int64_t stride) {
    uint32_t lanes[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) memcpy(lanes + lane, codes + lane * stride, 4);
    return (words)load(lanes);
}

// To cover the latency of memory. On Zen 3, fetching 8-bit codes as far ahead as the others is 6% slower.
INLINE int prefetch_bytes(const int bits) { return LANES > 8 ? 2048 : LANES == 8 && bits == 8 ? 512 : 1024; }

// One part of a chunk further on. Panels lie end to end, so near the end of one this fetches the start of the next.
// A burst of prefetches is partly dropped, so the parts are spread over the work on a chunk.
INLINE void prefetch_codes(const uint8_t *chunk, int part, const int num_parts, const int bits) {
    const int part_bytes = chunk_bytes(bits) / num_parts;
    UNROLLED for (int line = 0; line < chunk_bytes(bits); line += CACHE_LINE)
        if (line / part_bytes == part) prefetch(chunk, prefetch_bytes(bits) + line);
}

// Calls a function with an integer or codebook weight's kind and bits as constants after the other arguments.
#define WITH_CODES_OF(weight, function, ...)                                                                        \
    ((weight)->kind == CODEBOOK                                                                                     \
         ? ((weight)->bits == 3 ? function(__VA_ARGS__, CODEBOOK, 3) : function(__VA_ARGS__, CODEBOOK, 4))          \
     : (weight)->bits == 2 ? function(__VA_ARGS__, INTEGER, 2)                                                      \
     : (weight)->bits == 3 ? function(__VA_ARGS__, INTEGER, 3)                                                      \
     : (weight)->bits == 4 ? function(__VA_ARGS__, INTEGER, 4)                                                      \
     : (weight)->bits == 5 ? function(__VA_ARGS__, INTEGER, 5)                                                      \
     : (weight)->bits == 6 ? function(__VA_ARGS__, INTEGER, 6)                                                      \
                           : function(__VA_ARGS__, INTEGER, 8))
#define WITH_KIND_AND_BITS(weight, function, ...) \
    ((weight)->kind == FLOAT8 ? function(__VA_ARGS__, FLOAT8, 8) : WITH_CODES_OF(weight, function, __VA_ARGS__))
