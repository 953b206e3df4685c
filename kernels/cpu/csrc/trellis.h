// The layout of a trellis weight's symbols, and how they become levels. kernels/trellis.py defines the code.
//
// A block of outputs is stored chunk by chunk, one output to a lane, and a chunk is [vectors][bits] words. The first
// two hold the two low bits of 16 symbols each, as the hash takes them. Any others are planes of one higher bit.
//
// Shifting a word brings every fourth symbol to the low end of a byte. So quad 4 * word + q has the columns
// 16 * word + 4 * byte + q, and the inputs are transposed to match. In a plane, that is bit `quad` of each byte.
#pragma once

#include "panels.h"

enum { TRELLIS_BLOCK = 64, BLOCK_VECTORS = TRELLIS_BLOCK / LANES, BLOCK_PANELS = TRELLIS_BLOCK / PANEL };
enum { TRELLIS_MULTIPLIER = 0x796229B8, MAX_TRELLIS_LEVELS = 64 };

INLINE const uint8_t *trellis_block_at(const struct weight *weight, int64_t block) {
    return weight->codes + block * weight->in_features * weight->bits * (TRELLIS_BLOCK / 8);
}

INLINE int column_at(int place) { return (place & ~15) | (place & 3) << 2 | (place >> 2 & 3); }

// One vector of outputs in one chunk, with each symbol's low bits and its hash as a nibble.
struct hashed {
    words nibbles[2][2];  // of each word: its even symbols, and its odd ones
    words planes[2];
};

// `carry` is what the chunk before adds to the hash, and is zero at the start of a row.
INLINE struct hashed hash_symbols(const uint8_t *stored, words *carry, const int bits) {
    struct hashed result = {0};
    UNROLLED for (int word = 0; word < 2; word++) {
        words symbols = (words)load(stored + word * sizeof(words));
        words hash = symbols * TRELLIS_MULTIPLIER + *carry;
        *carry = high_products(symbols, TRELLIS_MULTIPLIER);
        words exchanged = (symbols ^ hash >> 2) & 0x33333333;  // the even symbols, for the odd ones' hashes
        result.nibbles[word][0] = hash ^ exchanged << 2;
        result.nibbles[word][1] = symbols ^ exchanged;
    }
    UNROLLED for (int plane = 0; plane < bits - 2; plane++)
        result.planes[plane] = (words)load(stored + (2 + plane) * sizeof(words));
    return result;
}

INLINE words trellis_quad(const struct hashed *hashed, const uint8_t *levels, const int quad, const int bits) {
    words nibbles = hashed->nibbles[quad / 4][quad % 2] >> (quad & 2) * 2 & 0x0F0F0F0F;
    return look_up_wide(levels, nibbles, hashed->planes, quad, bits - 2);
}

// One chunk of one vector of rows, `stride` apart. A multiplication gathers a few bits of each byte into the top one.
static void pack_symbols(const uint8_t *codes, int64_t stride, uint8_t *to, int64_t bits) {
    words stored[4] = {0};
    for (int first = 0; first < CHUNK; first += 4) {
        words four = quad_of_rows(codes + first, stride);
        int word = first / 16, shift = first % 16 * 2;
        stored[word] |= (four & 0x03030303) * 0x01041040 >> 24 << shift;
        UNROLLED for (int bit = 2; bit < 4; bit++)
            stored[bit] |= (four >> bit & 0x01010101) * 0x01020408 >> 24 << (shift + 4 * word);
    }
    memcpy(to, stored, bits * sizeof(words));
}

static void pack_trellis(const struct pack_call *call) {
    const struct weight *weight = &call->weight;
    uint8_t *to = (uint8_t *)weight->codes;
    int64_t width = weight->in_features;
    for (int64_t first = 0; first < weight->out_features; first += TRELLIS_BLOCK)
        for (int64_t column = 0; column < width; column += CHUNK)
            for (int64_t row = first; row < first + TRELLIS_BLOCK; row += LANES, to += weight->bits * sizeof(words))
                pack_symbols(call->codes + row * width + column, width, to, weight->bits);
}

// Calls a function with a trellis weight's bits as a constant after the other arguments.
#define WITH_TRELLIS_BITS(bits, function, ...) \
    ((bits) == 2 ? function(__VA_ARGS__, 2) : (bits) == 3 ? function(__VA_ARGS__, 3) : function(__VA_ARGS__, 4))
