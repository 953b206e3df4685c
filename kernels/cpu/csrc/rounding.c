// The quantizer's two-sided rounding within tiles, where each entry waits for the one before it.
//
// Each row is a beam search. A level that is nearly as close as the nearest passes on another error, which may bring
// the later entries closer to theirs.
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { TILE = 64, ENTRIES = TILE * TILE, MAX_BEAMS = 32 };  // as in rounding.py

struct tiles {
    int64_t count, num_beams, table_size;
    const float *own;     // [5, count, TILE, TILE]: the weight, its scale and reciprocal, the lowest and highest level
    float *wanted;        // [count, TILE, TILE]; becomes the levels
    const float *left;    // the same shape
    const float *right;   // the same shape, transposed
    const float *pivots;  // [count, TILE]
    const float *table;
};

struct choice {
    float nearest, second;  // which is infinite if there is none
};

static struct choice in_table(float value, const float *table, int64_t size) {
    int above = 1;
    for (int64_t i = 1; i < size - 1; i++) above += value > table[i];
    int is_upper = 2 * value > table[above - 1] + table[above];
    return (struct choice){isnan(value) ? value : table[above - 1 + is_upper], table[above - is_upper]};
}

static struct choice in_range(float value, float lowest, float highest) {
    const float rounder = 0x1.8p23f;  // rounds to even, without a call where the baseline has no instruction for it
    float inside = value < lowest ? lowest : value;
    float nearest = (inside > highest ? highest : inside) + rounder - rounder;
    float second = nearest + copysignf(1, value - nearest);
    return (struct choice){nearest, (second < lowest) | (second > highest) ? INFINITY : second};
}

static void add_multiple(float *restrict to, float factor, const float *restrict from, int start) {
    for (int k = start & ~7; k < TILE; k++) to[k] += factor * from[k];
}

static void round_row(const struct tiles *t, int64_t tile, int64_t row) {
    const int64_t field = t->count * ENTRIES;
    float beams[MAX_BEAMS][TILE];  // the levels so far, then what is wanted of the other entries
    float costs[MAX_BEAMS] = {0}, chosen[MAX_BEAMS];
    int count = 1, best = 0;
    memcpy(beams, t->wanted + row, sizeof *beams);
    for (int j = 0; j < TILE; j++) {
        const float *entry = t->own + row + j, scale = entry[field], price = t->pivots[tile * TILE + j] * scale * scale;
        float branch_cost = INFINITY, branch_level = 0;
        int parent = 0, worst = 0;
        for (int b = 0; b < count; b++) {
            float exact = beams[b][j] * entry[2 * field];
            struct choice choice = t->table_size ? in_table(exact, t->table, t->table_size)
                                                 : in_range(exact, entry[3 * field], entry[4 * field]);
            float other = costs[b] + price * (exact - choice.second) * (exact - choice.second);
            if (other < branch_cost) branch_cost = other, branch_level = choice.second, parent = b;
            costs[b] += price * (exact - choice.nearest) * (exact - choice.nearest);
            chosen[b] = choice.nearest;
            worst = costs[b] > costs[worst] ? b : worst;
        }
        // The cheapest second choice gets a beam: a new one, or that of a dearer path.
        int slot = count < t->num_beams ? count : worst;
        if (price > 0 && branch_cost < (slot == count ? INFINITY : costs[slot])) {
            memmove(beams[slot], beams[parent], sizeof *beams);
            costs[slot] = branch_cost, chosen[slot] = branch_level, count += slot == count;
        }
        for (int b = 0; b < count; b++) {
            add_multiple(beams[b], entry[0] - chosen[b] * scale, t->right + tile * ENTRIES + j * TILE, j);
            beams[b][j] = chosen[b];
        }
    }
    for (int b = 1; b < count; b++) best = costs[b] < costs[best] ? b : best;
    memcpy(t->wanted + row, beams[best], sizeof *beams);
}

__attribute__((visibility("default"))) void nybble_round_tiles(const struct tiles *t) {
    for (int64_t tile = 0; tile < t->count; tile++) {
        float carried[TILE][TILE] = {0};
        for (int i = 0; i < TILE; i++) {
            const int64_t row = tile * ENTRIES + i * TILE;
            const float *weights = t->own + row, *scales = weights + t->count * ENTRIES;
            float *levels = t->wanted + row;
            for (int above = 0; above < i; above++) add_multiple(levels, t->left[row + above], carried[above], 0);
            round_row(t, tile, row);
            for (int j = 0; j < TILE; j++)
                add_multiple(carried[i], weights[j] - levels[j] * scales[j], t->right + tile * ENTRIES + j * TILE, j);
        }
    }
}
