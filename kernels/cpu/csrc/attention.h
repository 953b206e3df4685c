// Paged attention: cuts a batch into tasks. A tile is a few consecutive tokens of one sequence, and a task is one tile
// for one KV head. Where one tile is much of the work, as in one long decode, each of its spans is a task. That keeps
// threads busy, and a thread then reads a block's KV heads one after another, from pages that it has just used.
#pragma once

#include "attention_span.h"

enum { ATTENTION_ROWS = 96 };   // to a tile: enough to repay converting the keys and values
enum { TASKS_PER_THREAD = 8 };  // a tile that is more than this share of one thread's work is split

struct piece {
    int64_t sequence, first_token, num_tokens, first_position;
    int64_t first_span, end_span;  // of the whole tile
    int64_t span;                  // the one to compute, or -1 for all
    int64_t first_partial;         // of a split tile's [kv_heads][spans][rows]
};

struct attention_job {
    const struct attention_call *call;
    int64_t group, tile_tokens;
    int64_t num_pieces, num_splits, num_partials;
    struct piece *pieces, *splits;  // `splits` has each split tile once
    float *partials;
};

struct attention_scratch {
    struct span_scratch span;
    float *partials, *totals;  // [rows][partial_floats]
    float *latent_queries;     // [rows][latent_dim], as an int4 cache needs them
};

// Returns the number of floats used. With no memory it only counts.
static int64_t lay_out_scratch(const struct attention_job *job, float *memory, struct attention_scratch *scratch) {
    const struct cache *cache = &job->call->cache;
    int64_t num_rows = job->tile_tokens * job->group, used = 0;
    const struct {
        float **part;
        int64_t size;
    } parts[] = {
        {&scratch->totals, num_rows * partial_floats(cache)},
        {&scratch->partials, num_rows * partial_floats(cache)},
        {&scratch->latent_queries, cache->element == INT4 ? round_up(num_rows * cache->latent_dim, LANES) : 0},
        {&scratch->span.queries, num_rows * query_floats(cache)},
        {&scratch->span.scores, num_rows * SCORE_STRIDE},
        {&scratch->span.latent_scores, cache->latent_dim ? num_rows * SCORE_STRIDE : 0},
        {&scratch->span.key_scales, SCORE_STRIDE},
        {&scratch->span.value_scales, SCORE_STRIDE},
        {&scratch->span.stage, max((cache->head_dim + 1) * KEY_STRIDE, latent_stage_floats(cache))},
    };
    for (size_t i = 0; i < sizeof parts / sizeof *parts; used += parts[i++].size)
        *parts[i].part = memory ? memory + used : NULL;
    return used;
}

// Which row of the queries, and of the output, a tile's row is.
INLINE int64_t row_index(const struct attention_job *job, const struct piece *tile, int64_t kv_head, int64_t row) {
    int64_t token = tile->first_token + row / job->group, head = kv_head * job->group + row % job->group;
    return token * job->call->num_heads + head;
}

INLINE float *split_partials(const struct attention_job *job, const struct piece *tile, int64_t kv_head, int64_t span) {
    int64_t index = kv_head * (tile->end_span - tile->first_span) + span - tile->first_span;
    int64_t row = tile->first_partial + index * tile->num_tokens * job->group;
    return job->partials + row * partial_floats(&job->call->cache);
}

static void merge_rows(const struct cache *cache, float *totals, const float *partials, int64_t num_rows) {
    for (int64_t row = 0, stride = partial_floats(cache); row < num_rows; row++)
        merge_span(totals + row * stride, partials + row * stride, padded_dim(cache));
}

static void write_rows(const struct attention_job *job, const struct piece *tile, int64_t kv_head,
                       const float *totals) {
    const struct cache *cache = &job->call->cache;
    int64_t width = value_dim(cache);
    for (int64_t row = 0; row < tile->num_tokens * job->group; row++, totals += partial_floats(cache)) {
        float *out = job->call->out + row_index(job, tile, kv_head, row) * width;
        float weight = totals[padded_dim(cache) + WEIGHT];
        if (job->call->sinks) {
            float sink = job->call->sinks[kv_head * job->group + row % job->group];
            weight += exponential(splat(sink - totals[padded_dim(cache) + PEAK]))[0];
        }
        if (cache->element == INT4) join_and_spread(totals, width, weight, out);
        else
            for (int64_t i = 0; i < width; i += LANES) store_first(out + i, load(totals + i) / weight, width - i);
    }
}

// A piece's KV heads are consecutive tasks, since they lie side by side in each block.
INLINE const struct piece *piece_of(const struct attention_job *job, int64_t task) {
    return &job->pieces[task / job->call->cache.num_kv_heads];
}

INLINE struct rows rows_of(const struct attention_job *job, int64_t task) {
    const struct attention_call *call = job->call;
    const struct piece *piece = piece_of(job, task);
    const int32_t *block_table = call->block_tables + call->table_starts[piece->sequence];
    int64_t first_latent = piece->first_token * call->num_heads * call->cache.latent_dim;
    return (struct rows){.head = {&call->cache, block_table, task % call->cache.num_kv_heads},
                         .num_tokens = piece->num_tokens, .group = job->group,
                         .first_position = piece->first_position, .window = call->window,
                         .visible_ends = call->visible_ends ? call->visible_ends + piece->first_token : NULL,
                         .latent_queries = call->latent_queries ? call->latent_queries + first_latent : NULL,
                         .scale = (float)call->scale, .soft_cap = (float)call->soft_cap};
}

INLINE struct cached_span first_span_of(const struct attention_job *job, int64_t task) {
    struct rows rows = rows_of(job, task);
    return span_seen_by(&rows, max(piece_of(job, task)->span, piece_of(job, task)->first_span));
}

static void attend_piece(const void *argument, int64_t task, void *memory) {
    const struct attention_job *job = argument;
    const struct attention_call *call = job->call;
    const struct cache *cache = &call->cache;
    const struct piece *piece = piece_of(job, task);
    struct rows rows = rows_of(job, task);
    int64_t kv_head = rows.head.kv_head, num_rows = piece->num_tokens * job->group;

    struct attention_scratch scratch;
    lay_out_scratch(job, memory, &scratch);
    for (int64_t row = 0; row < num_rows; row++) {
        const float *query = call->queries + row_index(job, piece, kv_head, row) * cache->head_dim;
        float *scaled = scratch.span.queries + row * query_floats(cache);
        for (int64_t i = 0; i < cache->head_dim; i += LANES)
            store(scaled + i, load_first(query + i, cache->head_dim - i) * (float)call->scale);
    }
    if (cache->element == INT4 && cache->latent_dim) {
        for (int64_t i = 0, width = cache->latent_dim; i < num_rows * width; i += width)
            spread_and_split(rows.latent_queries + i, width, scratch.span.stage, scratch.latent_queries + i);
        rows.latent_queries = scratch.latent_queries;
    }
    struct cached_span span = first_span_of(job, task);
    struct cached_span following = first_span_of(job, min(task + 1, job->num_pieces * cache->num_kv_heads - 1));
    if (piece->span >= 0) {
        attend_span(&rows, &span, &following, &scratch.span, split_partials(job, piece, kv_head, piece->span));
        return;
    }
    for (int64_t index = piece->first_span; index < piece->end_span; index++) {
        struct cached_span next = index + 1 < piece->end_span ? span_seen_by(&rows, index + 1) : following;
        attend_span(&rows, &span, &next, &scratch.span, index == piece->first_span ? scratch.totals : scratch.partials);
        if (index > piece->first_span) merge_rows(cache, scratch.totals, scratch.partials, num_rows);
        span = next;
    }
    write_rows(job, piece, kv_head, scratch.totals);
}

static void merge_split(const void *argument, int64_t task, void *scratch) {
    (void)scratch;
    const struct attention_job *job = argument;
    const struct piece *tile = &job->splits[task % job->num_splits];
    int64_t kv_head = task / job->num_splits;
    float *totals = split_partials(job, tile, kv_head, tile->first_span);
    for (int64_t span = tile->first_span + 1; span < tile->end_span; span++)
        merge_rows(&job->call->cache, totals, split_partials(job, tile, kv_head, span), tile->num_tokens * job->group);
    write_rows(job, tile, kv_head, totals);
}

// The tokens of a sequence's chunk from `first_token` on, at most `limit` of them.
static struct piece tile_at(const struct attention_call *call, int64_t sequence, int64_t first_token, int64_t limit) {
    int64_t tokens_left = call->chunk_starts[sequence + 1] - first_token, num_tokens = min(tokens_left, limit);
    int64_t position = call->lengths[sequence] - tokens_left;
    bool is_two_way = call->visible_ends && num_tokens > 0;
    int64_t end = is_two_way ? call->visible_ends[first_token + num_tokens - 1] : position + num_tokens;
    return (struct piece){sequence, first_token, num_tokens, position, first_visible(position, call->window) / SPAN,
                          divide_up(end, SPAN), -1, 0};
}

INLINE int64_t cost_of(struct piece tile) { return tile.num_tokens * (tile.end_span - tile.first_span); }

// Fills in the job's lists, or only counts if it has none yet. Only short chunks are split, which bounds the partials.
static void list_pieces(struct attention_job *job, int64_t largest_cost) {
    const struct attention_call *call = job->call;
    job->num_pieces = job->num_splits = job->num_partials = 0;
    for (int64_t sequence = 0; sequence < call->num_sequences; sequence++) {
        int64_t start = call->chunk_starts[sequence], end = call->chunk_starts[sequence + 1];
        for (int64_t token = start; token < end; token += job->tile_tokens) {
            struct piece tile = tile_at(call, sequence, token, job->tile_tokens);
            int64_t num_spans = tile.end_span - tile.first_span;
            bool split = tile.num_tokens == end - start && num_spans > 1 && cost_of(tile) > largest_cost;
            if (split) {
                tile.first_partial = job->num_partials;
                job->num_partials += call->num_heads * num_spans * tile.num_tokens;
                if (job->splits) job->splits[job->num_splits] = tile;
                job->num_splits++;
            }
            for (int64_t i = 0; i < (split ? num_spans : 1); i++, job->num_pieces++) {
                if (split) tile.span = tile.first_span + i;
                if (job->pieces) job->pieces[job->num_pieces] = tile;
            }
        }
    }
}

// Each token sees itself, no less than the one before it, and nothing past the sequence's end.
static bool ends_are_in_order(const int32_t *visible_ends, int64_t num_tokens, int64_t length) {
    for (int64_t token = num_tokens - 1, limit = length; token >= 0; limit = visible_ends[token--])
        if (visible_ends[token] > limit || visible_ends[token] <= length - num_tokens + token) return false;
    return true;
}

static bool batch_is_in_range(const struct attention_call *call) {
    for (int64_t sequence = 0; sequence < call->num_sequences; sequence++) {
        int64_t start = call->chunk_starts[sequence], end = call->chunk_starts[sequence + 1];
        int64_t length = call->lengths[sequence], num_blocks = divide_up(length, call->cache.block_size);
        if (start < 0 || end < start || end > call->num_tokens || length < end - start) return false;
        if (call->visible_ends && !ends_are_in_order(call->visible_ends + start, end - start, length)) return false;
        int64_t table_start = call->table_starts[sequence];
        if (table_start < 0 || table_start + num_blocks > call->num_table_entries) return false;
        if (!all_below(call->block_tables + table_start, num_blocks, call->cache.num_blocks)) return false;
    }
    return true;
}

static enum status attention(struct pool *pool, const void *arguments) {
    const struct attention_call *call = arguments;
    if (!batch_is_in_range(call)) return OUT_OF_RANGE;
    int64_t num_kv_heads = call->cache.num_kv_heads, group = call->num_heads / num_kv_heads, total_cost = 0;
    struct attention_job job = {.call = call, .group = group, .tile_tokens = max(ATTENTION_ROWS / group, 1)};
    for (int64_t sequence = 0; sequence < call->num_sequences; sequence++)
        total_cost += cost_of(tile_at(call, sequence, call->chunk_starts[sequence], INT32_MAX));
    int64_t largest_cost = pool_threads(pool) == 1 ? total_cost : total_cost / (TASKS_PER_THREAD * pool_threads(pool));

    list_pieces(&job, largest_cost);
    int64_t list_bytes = round_up((job.num_pieces + job.num_splits) * sizeof(struct piece), CACHE_LINE);
    int64_t partial_bytes = job.num_partials * partial_floats(&call->cache) * sizeof(float);
    uint8_t *shared = pool_shared_scratch(pool, list_bytes + partial_bytes);
    int64_t worker_floats = lay_out_scratch(&job, NULL, &(struct attention_scratch){0});
    if (!shared || !pool_reserve_worker_scratch(pool, worker_floats * sizeof(float))) return OUT_OF_MEMORY;
    job.pieces = (struct piece *)shared;
    job.splits = job.pieces + job.num_pieces;
    job.partials = (float *)(shared + list_bytes);
    list_pieces(&job, largest_cost);

    pool_run(pool, attend_piece, &job, num_kv_heads * job.num_pieces);
    pool_run(pool, merge_split, &job, num_kv_heads * job.num_splits);
    return DONE;
}
