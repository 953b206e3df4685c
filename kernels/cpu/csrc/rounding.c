// The quantizer's two-sided rounding within tiles, where each entry waits for the one before it.
#include <math.h>
#include <stdint.h>

enum { TILE = 64, ENTRIES = TILE * TILE };  // as in rounding.py

static float nearest_entry(float value, const float *table, int64_t size) {
    int64_t index = 0;
    for (int64_t i = 1; i < size; i++) index += 2 * value > table[i - 1] + table[i];
    return isnan(value) ? value : table[index];
}

// Adding and taking away this much rounds to even, without a call where the baseline has no instruction for it.
static const float ROUNDER = 0x1.8p23f;

static float nearest_whole(float value, float lowest, float highest) {
    value = value < lowest ? lowest : value;
    value = value > highest ? highest : value;
    return value + ROUNDER - ROUNDER;
}

static void add_multiple(float *restrict to, float factor, const float *restrict from, int start) {
    for (int k = start; k < TILE; k++) to[k] += factor * from[k];
}

// Every array is [count, TILE, TILE], and `own` is five of them. `wanted` becomes the levels.
__attribute__((visibility("default"))) void nybble_round_tiles(int64_t count, const float *own, float *wanted,
                                                               const float *left, const float *right_transposed,
                                                               const float *table, int64_t table_size) {
    const int64_t field = count * ENTRIES;
    for (int64_t tile = 0; tile < field; tile += ENTRIES) {
        float carried[TILE][TILE] = {0};
        for (int i = 0; i < TILE; i++) {
            const int64_t row = tile + i * TILE;
            float *levels = wanted + row;
            for (int above = 0; above < i; above++) add_multiple(levels, left[row + above], carried[above], 0);
            for (int j = 0; j < TILE; j++) {
                const float *entry = own + row + j;
                float exact = (levels[j] + carried[i][j]) * entry[2 * field];
                levels[j] = table_size ? nearest_entry(exact, table, table_size)
                                       : nearest_whole(exact, entry[3 * field], entry[4 * field]);
                add_multiple(carried[i], entry[0] - levels[j] * entry[field], right_transposed + tile + j * TILE, j & ~7);
            }
        }
    }
}
