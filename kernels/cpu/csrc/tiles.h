// How the inputs of a quantized weight are laid out: [tiles][chunks][tokens of the tile] of rounded_chunk or
// float_chunk.
#pragma once

#include "linear_float.h"
#include "linear_rounded.h"

enum { TILE_TOKENS = 64 };    // a tile's totals stay in the L1 cache, and its inputs in L2
enum { PREPARE_TOKENS = 8 };  // whole cache lines of either kind of chunk, so that no two tasks write to one

INLINE int64_t input_bytes(const struct weight *weight) {
    return weight->round_inputs ? sizeof(struct rounded_chunk) : sizeof(struct float_chunk);
}

INLINE int64_t place_of_chunk(const struct linear_call *call, int64_t num_chunks, int64_t token, int64_t chunk) {
    int64_t tile_start = token / TILE_TOKENS * TILE_TOKENS;
    return tile_start * num_chunks + chunk * min(TILE_TOKENS, call->num_tokens - tile_start) + token - tile_start;
}
