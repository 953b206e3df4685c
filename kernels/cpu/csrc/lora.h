// y += B A x, with each row's own adapter. Rows are sorted by slot into tiles, which take each element of A and B from
// memory to a register once. One loop of tasks computes every A x, and a second adds the products with B.
//
// The matrices are too small for the hardware's prefetcher to get going, so each task fetches the start of the next.
#pragma once

#include "numbers.h"

enum { LORA_TOKENS = 4 };                       // to a tile
enum { LORA_RANKS = 16, LORA_COLUMNS = 2048 };  // to a task of A, and of B
enum { LORA_PREFETCH_BYTES = 256 };             // along each row of B

struct lora_tile {
    int64_t slot, num_tokens, tokens[LORA_TOKENS];
};

struct lora_job {
    const struct add_lora_call *call;
    const struct lora_tile *tiles;
    int64_t num_tiles, rank_blocks, column_blocks;  // a part has that many tasks of A, and a tile that many of B
    float *hidden;                                  // [tiles][parts][rank_blocks * LORA_RANKS][LORA_TOKENS]: A x
};

// One task's rows of A, or its columns of B. It has nothing to do if it has no ranks.
struct lora_block {
    const struct lora_tile *tile;
    const uint8_t *matrix;
    float *hidden;
    int64_t num_ranks, first_column, num_columns;
};

typedef struct lora_block lora_block_function(const struct lora_job *job, int64_t task);

INLINE int64_t part_start(const struct add_lora_call *call, int64_t part) {
    return part ? call->part_ends[part - 1] : 0;
}

INLINE int64_t column_blocks_of(const struct add_lora_call *call, int64_t part) {
    return divide_up(call->part_ends[part] - part_start(call, part), LORA_COLUMNS);
}

static struct lora_block down_block(const struct lora_job *job, int64_t task) {
    const struct add_lora_call *call = job->call;
    const struct lora_tile *tile = &job->tiles[task / job->rank_blocks / call->num_parts];
    int64_t matrix = tile->slot * call->num_parts + task / job->rank_blocks % call->num_parts;
    int64_t first_rank = task % job->rank_blocks * LORA_RANKS, row = matrix * call->max_rank + first_rank;
    return (struct lora_block){.tile = tile,
                               .matrix = call->down + row * call->num_inputs * element_bytes(call->element),
                               .hidden = job->hidden + task * LORA_RANKS * LORA_TOKENS,
                               .num_ranks = min(max(call->ranks[matrix] - first_rank, 0), LORA_RANKS)};
}

static struct lora_block up_block(const struct lora_job *job, int64_t task) {
    const struct add_lora_call *call = job->call;
    int64_t index = task / job->column_blocks, block = task % job->column_blocks, part = 0;
    for (; block >= column_blocks_of(call, part); part++) block -= column_blocks_of(call, part);
    int64_t slot = job->tiles[index].slot, column = part_start(call, part) + block * LORA_COLUMNS;
    int64_t offset = slot * call->max_rank * call->num_outputs + column;
    int64_t first_down_task = (index * call->num_parts + part) * job->rank_blocks;
    return (struct lora_block){.tile = &job->tiles[index],
                               .matrix = call->up + offset * element_bytes(call->element),
                               .hidden = job->hidden + first_down_task * LORA_RANKS * LORA_TOKENS,
                               .num_ranks = call->ranks[slot * call->num_parts + part],
                               .first_column = column,
                               .num_columns = min(call->part_ends[part] - column, LORA_COLUMNS)};
}

// What this thread is likely to read after `task`.
INLINE const uint8_t *next_matrix(const struct lora_job *job, lora_block_function *block_of, int64_t task,
                                  int64_t num_tasks) {
    for (int64_t later = task + 1; later < num_tasks; later++) {
        struct lora_block block = block_of(job, later);
        if (block.num_ranks) return block.matrix;
    }
    return block_of(job, task).matrix;
}

INLINE void multiply_down(const struct add_lora_call *call, const struct lora_block *block, const uint8_t *next,
                          const int num_tokens, const int element) {
    const int num_rows = num_tokens <= TILE_ROWS ? 4 : 2, size = element_bytes(element);
    int64_t width = call->num_inputs, whole = width / LANES * LANES, row_bytes = width * size;
    const float *x[LORA_TOKENS];
    UNROLLED for (int t = 0; t < num_tokens; t++) x[t] = call->x + block->tile->tokens[t] * call->x_stride;
    for (int64_t rank = 0; rank < block->num_ranks; rank += num_rows) {
        bool is_last = rank + num_rows >= block->num_ranks;
        const uint8_t *ahead = is_last ? next : block->matrix + (rank + num_rows) * row_bytes;
        const uint8_t *rows[4];  // past the end, the last row stands in
        floats sums[4][LORA_TOKENS];
        UNROLLED for (int r = 0; r < num_rows; r++) {
            rows[r] = block->matrix + min(rank + r, block->num_ranks - 1) * row_bytes;
            UNROLLED for (int t = 0; t < num_tokens; t++) sums[r][t] = splat(0);
        }
        for (int64_t k = 0; k < whole; k += LANES) {
            UNROLLED for (int line = 0; line < num_rows * LANES * size; line += CACHE_LINE)
                prefetch(ahead, k * num_rows * size + line);
            UNROLLED for (int r = 0; r < num_rows; r++) {
                floats values = load_elements(rows[r] + k * size, element);
                UNROLLED for (int t = 0; t < num_tokens; t++)
                    sums[r][t] = multiply_add(values, load(x[t] + k), sums[r][t]);
            }
        }
        float *hidden = block->hidden + rank * LORA_TOKENS;
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int t = 0; t < num_tokens; t++) hidden[r * LORA_TOKENS + t] = sum_of_lanes(sums[r][t]);
    }
}

// The inputs after the last whole vector.
static void add_last_inputs(const struct add_lora_call *call, const struct lora_block *block) {
    int64_t count = call->num_inputs % LANES, first = call->num_inputs - count;
    for (int64_t rank = 0; rank < block->num_ranks; rank++) {
        const uint8_t *row = block->matrix + (rank * call->num_inputs + first) * element_bytes(call->element);
        floats values = load_few_elements(row, count, (int)call->element);
        for (int64_t t = 0; t < block->tile->num_tokens; t++) {
            floats x = load_first(call->x + block->tile->tokens[t] * call->x_stride + first, count);
            block->hidden[rank * LORA_TOKENS + t] += sum_of_lanes(values * x);
        }
    }
}

// Returns how many columns it has done.
INLINE int64_t add_up(const struct add_lora_call *call, const struct lora_block *block, const uint8_t *next,
                      const int num_tokens, const int element) {
    const int num_vectors = num_tokens <= TILE_ROWS ? 4 : 2, step = num_vectors * LANES, size = element_bytes(element);
    int64_t row_bytes = call->num_outputs * size, column = 0;
    float *y[LORA_TOKENS];
    UNROLLED for (int t = 0; t < num_tokens; t++)
        y[t] = call->y + block->tile->tokens[t] * call->y_stride + block->first_column;
    for (; column + step <= block->num_columns; column += step) {
        int64_t past_end = (column - block->num_columns) * size + LORA_PREFETCH_BYTES;
        int64_t ahead = past_end < 0 ? LORA_PREFETCH_BYTES : next - block->matrix - column * size + past_end;
        floats sums[LORA_TOKENS][4];
        UNROLLED for (int t = 0; t < num_tokens; t++)
            UNROLLED for (int v = 0; v < num_vectors; v++) sums[t][v] = splat(0);
        for (int64_t rank = 0; rank < block->num_ranks; rank++) {
            const uint8_t *row = block->matrix + rank * row_bytes + column * size;
            UNROLLED for (int line = 0; line < step * size; line += CACHE_LINE) prefetch(row, ahead + line);
            UNROLLED for (int v = 0; v < num_vectors; v++) {
                floats values = load_elements(row + v * LANES * size, element);
                UNROLLED for (int t = 0; t < num_tokens; t++)
                    sums[t][v] = multiply_add(splat(block->hidden[rank * LORA_TOKENS + t]), values, sums[t][v]);
            }
        }
        UNROLLED for (int t = 0; t < num_tokens; t++)
            UNROLLED for (int v = 0; v < num_vectors; v++)
                store(y[t] + column + v * LANES, load(y[t] + column + v * LANES) + sums[t][v]);
    }
    return column;
}

// The same sums, for the columns that fill no tile.
static void add_last_columns(const struct add_lora_call *call, const struct lora_block *block, int64_t column) {
    int element = (int)call->element;
    for (; column < block->num_columns; column += LANES) {
        int64_t count = min(block->num_columns - column, LANES);
        floats sums[LORA_TOKENS] = {0};
        for (int64_t rank = 0; rank < block->num_ranks; rank++) {
            const uint8_t *row = block->matrix + (rank * call->num_outputs + column) * element_bytes(element);
            floats values = load_few_elements(row, count, element);
            for (int64_t t = 0; t < block->tile->num_tokens; t++)
                sums[t] = multiply_add(splat(block->hidden[rank * LORA_TOKENS + t]), values, sums[t]);
        }
        for (int64_t t = 0; t < block->tile->num_tokens; t++) {
            float *y = call->y + block->tile->tokens[t] * call->y_stride + block->first_column + column;
            store_first(y, load_first(y, count) + sums[t], count);
        }
    }
}

#define WITH_FLOAT_ELEMENT(call, function, ...)                      \
    ((call)->element == FLOAT16    ? function(__VA_ARGS__, FLOAT16)  \
     : (call)->element == BFLOAT16 ? function(__VA_ARGS__, BFLOAT16) \
                                   : function(__VA_ARGS__, FLOAT32))

// Calls a function with the number of tokens in the tile, and the matrices' element, as constants.
#define WITH_TOKENS_AND_ELEMENT(function, call, block, next)                                     \
    ((block)->tile->num_tokens == 1   ? WITH_FLOAT_ELEMENT(call, function, call, block, next, 1) \
     : (block)->tile->num_tokens == 2 ? WITH_FLOAT_ELEMENT(call, function, call, block, next, 2) \
     : (block)->tile->num_tokens == 3 ? WITH_FLOAT_ELEMENT(call, function, call, block, next, 3) \
                                      : WITH_FLOAT_ELEMENT(call, function, call, block, next, LORA_TOKENS))

INLINE int64_t num_down_tasks(const struct lora_job *job) {
    return job->num_tiles * job->call->num_parts * job->rank_blocks;
}

INLINE int64_t num_up_tasks(const struct lora_job *job) { return job->num_tiles * job->column_blocks; }

static void lora_down(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct lora_job *job = argument;
    struct lora_block block = down_block(job, task);
    if (!block.num_ranks) return;
    const uint8_t *next = next_matrix(job, down_block, task, num_down_tasks(job));
    WITH_TOKENS_AND_ELEMENT(multiply_down, job->call, &block, next);
    if (job->call->num_inputs % LANES) add_last_inputs(job->call, &block);
}

static void lora_up(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct lora_job *job = argument;
    struct lora_block block = up_block(job, task);
    if (!block.num_ranks) return;
    const uint8_t *next = next_matrix(job, up_block, task, num_up_tasks(job));
    add_last_columns(job->call, &block, WITH_TOKENS_AND_ELEMENT(add_up, job->call, &block, next));
}

// Returns their number, or -1 if a slot or a rank is out of range. Slots that leave this layer alone get none.
static int64_t list_tiles(const struct add_lora_call *call, struct lora_tile *tiles) {
    int64_t num_tiles = 0, last_slot = -1;
    for (int64_t token = 0; token < call->num_tokens; token++) last_slot = max(last_slot, call->slots[token]);
    if (last_slot >= call->num_slots) return -1;
    for (int64_t slot = 0; slot <= last_slot; slot++) {
        const int32_t *ranks = call->ranks + slot * call->num_parts;
        bool is_unused = all_below(ranks, call->num_parts, 1);
        struct lora_tile *tile = NULL;
        for (int64_t token = 0; token < call->num_tokens && !is_unused; token++) {
            if (call->slots[token] != slot) continue;
            if (!tile && !all_below(ranks, call->num_parts, call->max_rank + 1)) return -1;
            if (!tile || tile->num_tokens == LORA_TOKENS) {
                tile = &tiles[num_tiles++];
                *tile = (struct lora_tile){.slot = slot};
            }
            tile->tokens[tile->num_tokens++] = token;
        }
    }
    return num_tiles;
}

static enum status add_lora(struct pool *pool, const void *arguments) {
    const struct add_lora_call *call = arguments;
    struct lora_job job = {.call = call, .rank_blocks = divide_up(call->max_rank, LORA_RANKS)};
    for (int64_t part = 0; part < call->num_parts; part++) job.column_blocks += column_blocks_of(call, part);

    int64_t max_tiles = call->num_tokens / LORA_TOKENS + min(call->num_slots, call->num_tokens);
    int64_t hidden_floats = max_tiles * call->num_parts * job.rank_blocks * LORA_RANKS * LORA_TOKENS;
    job.hidden = pool_shared_scratch(pool, hidden_floats * sizeof(float) + max_tiles * sizeof(struct lora_tile));
    if (!job.hidden) return OUT_OF_MEMORY;
    struct lora_tile *tiles = (struct lora_tile *)(job.hidden + hidden_floats);
    job.tiles = tiles, job.num_tiles = list_tiles(call, tiles);
    if (job.num_tiles < 0) return OUT_OF_RANGE;
    pool_run(pool, lora_down, &job, num_down_tasks(&job));
    pool_run(pool, lora_up, &job, num_up_tasks(&job));
    return DONE;
}
