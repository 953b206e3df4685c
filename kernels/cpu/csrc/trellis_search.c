// The quantizer's beam search over the trellis. kernels/trellis.py defines the code.
//
// Each path carries what its own misses have added to the rest of its word of 16 weights. What earlier words add is
// summed once a word, over the tree of paths, which is only a few nodes wide there. So the error feedback is exact.
#include "isa.h"

enum { WORD = 16, MAX_RUN = 768, MAX_PATHS = 128, NUM_CELLS = 256, MAX_ATTEMPTS = 16 };

// Paths survive within a margin of the best, which is steered to keep about a beam of them. Sorting would gain nothing.
static const float FIRST_MARGIN = 16, LEAST_MARGIN = 1e-3f, MARGIN_GAIN = 0.35f;

typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef float pair __attribute__((vector_size(8), aligned(4), may_alias));

struct search {  // as in calls.py
    int64_t num_rows, run, bits, beam, multiplier;
    const float *levels;  // [4 << bits]: whole numbers within +-127, ascending
    const float *wanted;  // [num_rows, run]
    const float *passed;  // [run, run], strictly upper triangular: what a miss adds to each later entry
    const float *costs;   // [run]: of a squared miss
    int64_t *carries;     // [num_rows]: what the word before adds to the hash. Updated
    uint8_t *indices;     // [num_rows, run]: the result, as places in `levels`
};

// For each whole number and each value of the two hashed bits: the two neighbouring symbols that are worth trying.
struct job {
    const struct search *search;
    pair levels[NUM_CELLS * 4];
    uint8_t lower_symbol[NUM_CELLS * 4];
};

struct path {
    float values[WORD];  // the misses of the word so far, then what is wanted of the rest
    uint64_t hash;       // the carry, plus the word so far times the multiplier
    uint64_t symbols;    // of the word, four bits each
    float total;
    uint32_t parent;  // among the paths that ended the word before
};

// A path at the end of a word.
struct node {
    struct path path;
    uint32_t carry;
    int64_t summed_for;  // the word that `sum` is about
    float sum[WORD];     // what the misses up to here add to that word
};

struct scratch {
    struct path paths[2][MAX_PATHS];
    struct node nodes[MAX_RUN / WORD][MAX_PATHS];
};

INLINE void add_multiple(float *to, const float *from, float factor, const float *row) {
    UNROLLED for (int i = 0; i < WORD; i += 8) *(eight *)(to + i) = *(eight *)(from + i) + factor * *(eight *)(row + i);
}

// What is wanted of `word` after the path that ended the word before at node `index`.
INLINE const float *wanted_after(const struct search *search, struct scratch *scratch, const float *wanted,
                                 int64_t word, uint32_t index) {
    struct node *chain[MAX_RUN / WORD];
    int64_t earlier = word - 1;
    for (; earlier >= 0 && scratch->nodes[earlier][index].summed_for != word; earlier--) {
        chain[earlier] = &scratch->nodes[earlier][index];
        index = chain[earlier]->path.parent;
    }
    const float *sum = earlier < 0 ? wanted + word * WORD : scratch->nodes[earlier][index].sum;
    while (++earlier < word) {
        struct node *node = chain[earlier];
        const float *passed = search->passed + (earlier * search->run + word) * WORD;
        float even[WORD], odd[WORD] = {0};
        memcpy(even, sum, sizeof even);
        UNROLLED for (int j = 0; j < WORD; j += 2) {
            add_multiple(even, even, node->path.values[j], passed + j * search->run);
            add_multiple(odd, odd, node->path.values[j + 1], passed + (j + 1) * search->run);
        }
        add_multiple(node->sum, even, 1, odd);
        node->summed_for = word;
        sum = node->sum;
    }
    return sum;
}

INLINE float least(const float *totals, int count) {
    uint32_t lowest = UINT32_MAX;  // none is negative, so their bits have their order, and a loop over those vectorizes
    for (int i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, totals + i, sizeof bits);
        lowest = bits < lowest ? bits : lowest;
    }
    float value;
    memcpy(&value, &lowest, sizeof value);
    return value;
}

// A margin over the best total that about `beam` of them lie within, from the one that the step before had.
INLINE float fit_margin(const float *totals, int count, float best, float margin, int beam) {
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        int within = 0;
        for (int i = 0; i < count; i++) within += totals[i] <= best + margin;
        margin = margin * (1 + MARGIN_GAIN * (beam - within) / (beam + within)) + LEAST_MARGIN;
        if (2 * within > beam && 2 * within < 3 * beam) break;
    }
    return margin;
}

// Extends the paths by entry j of a word, which is `column` of the run. Returns how many there are now.
INLINE int extend(const struct job *job, const struct path *restrict paths, struct path *restrict next, int count,
                  int64_t column, float *margin) {
    const struct search *search = job->search;
    const int j = column % WORD;
    const float cost = search->costs[column];
    float misses[2 * MAX_PATHS], totals[2 * MAX_PATHS];
    uint8_t lower_symbols[MAX_PATHS];
    for (int i = 0; i < count; i++) {
        float wanted = paths[i].values[j], cell = wanted + NUM_CELLS / 2;
        cell = cell > 0 ? cell : 0;  // NaN too
        cell = cell < NUM_CELLS - 1 ? cell : NUM_CELLS - 1;
        int64_t place = 4 * (int64_t)cell + (paths[i].hash >> 2 * j & 3);
        pair miss = wanted - job->levels[place];
        *(pair *)(misses + 2 * i) = miss;
        *(pair *)(totals + 2 * i) = paths[i].total + cost * miss * miss;
        lower_symbols[i] = job->lower_symbol[place];
    }

    const float best = least(totals, 2 * count);
    if (2 * count > search->beam) *margin = fit_margin(totals, 2 * count, best, *margin, search->beam);
    const float bound = 2 * count > search->beam ? best + *margin : INFINITY;
    uint8_t survivors[2 * MAX_PATHS];
    int kept = 0;
    for (int i = 0; i < 2 * count; i += 2)
        UNROLLED for (int child = i; child < i + 2; child++) {
            survivors[kept] = child;
            kept += !(totals[child] > bound);
        }
    kept = kept < MAX_PATHS ? kept : MAX_PATHS;  // no margin parts paths that are tied

    float passed[WORD];
    memcpy(passed, search->passed + column * search->run + column - j, sizeof passed);
    const uint64_t multiplier = (uint64_t)search->multiplier << 2 * j;
    for (int i = 0; i < kept; i++) {
        const int64_t child = survivors[i];
        const struct path *from = &paths[child / 2];
        const uint64_t symbol = lower_symbols[child / 2] + child % 2;
        add_multiple(next[i].values, from->values, misses[child], passed);
        next[i].values[j] = misses[child];
        next[i].hash = from->hash + (symbol & 3) * multiplier;
        next[i].symbols = from->symbols >> 4 | symbol << 60;
        next[i].total = totals[child] - best;
        next[i].parent = from->parent;
    }
    return kept;
}

INLINE void search_row(const struct job *job, int64_t row, struct scratch *scratch) {
    const struct search *search = job->search;
    const int64_t num_words = search->run / WORD;
    const float *wanted = search->wanted + row * search->run;
    struct path *paths = scratch->paths[0];
    float margin = FIRST_MARGIN;
    int count = 1;
    paths[0] = (struct path){.hash = (uint32_t)search->carries[row]};
    for (int64_t word = 0; word < num_words; word++) {
        uint32_t carries[MAX_PATHS];
        for (int i = 0; i < count; i++) {
            memcpy(paths[i].values, wanted_after(search, scratch, wanted, word, i), sizeof paths[i].values);
            paths[i].parent = i;
            carries[i] = paths[i].hash;
        }
        for (int j = 0; j < WORD; j++)
            count = extend(job, scratch->paths[j % 2], scratch->paths[1 - j % 2], count, word * WORD + j, &margin);
        for (int i = 0; i < count; i++) {
            struct node *node = &scratch->nodes[word][i];
            node->path = paths[i];
            node->carry = carries[paths[i].parent];
            node->summed_for = 0;
            paths[i].hash = (paths[i].hash - node->carry) >> 32;
        }
    }

    uint32_t index = 0;
    for (int i = 1; i < count; i++) index = paths[i].total < paths[index].total ? (uint32_t)i : index;
    search->carries[row] = paths[index].hash;
    for (int64_t word = num_words - 1; word >= 0; word--) {
        const struct path *path = &scratch->nodes[word][index].path;
        uint8_t *indices = search->indices + row * search->run + word * WORD;
        for (int j = 0; j < WORD; j++) indices[j] = (path->symbols >> 4 * j & 15) << 2 | (path->hash >> 2 * j & 3);
        index = path->parent;
    }
}

// Neither fuses a multiplication with an addition, so both find the same paths.
static void search_row_portably(const void *job, int64_t row, void *scratch) { search_row(job, row, scratch); }

#ifdef __x86_64__
__attribute__((target("avx2"))) static void search_row_with_avx2(const void *job, int64_t row, void *scratch) {
    search_row(job, row, scratch);
}
#endif

static void list_neighbours(struct job *job) {
    const float *levels = job->search->levels;
    for (int hashed = 0; hashed < 4; hashed++)
        for (int cell = 0, symbol = 0; cell < NUM_CELLS; cell++) {
            while (symbol + 2 < 1 << job->search->bits && levels[4 * symbol + 4 + hashed] <= cell - NUM_CELLS / 2)
                symbol++;
            job->levels[4 * cell + hashed] = (pair){levels[4 * symbol + hashed], levels[4 * symbol + 4 + hashed]};
            job->lower_symbol[4 * cell + hashed] = symbol;
        }
}

__attribute__((visibility("default"))) int nybble_search_trellis(struct pool *pool, const struct search *search) {
    struct job job = {.search = search};
    list_neighbours(&job);
    task_function *function = search_row_portably;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) function = search_row_with_avx2;
#endif
    enum status status = pool_enter(pool);
    if (status != DONE) return status;
    if (pool_reserve_worker_scratch(pool, sizeof(struct scratch))) pool_run(pool, function, &job, search->num_rows);
    else status = OUT_OF_MEMORY;
    pool_leave(pool);
    return status;
}
