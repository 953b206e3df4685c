// The arguments of each op. An op is one call with one block of plain data, so a step can be kept as a list of them.
// calls.py declares the same structs. Each has its structs, integers, pointers and doubles in that order, and every
// number and pointer takes eight bytes. Strides count elements.
#pragma once

#include <stdint.h>

enum { INTERFACE_VERSION = 13 };  // raise it here and in library.py when this file or a layout changes

enum op {
    OP_PACK, OP_EMBED, OP_LINEAR, OP_ADD_NORM, OP_ROPE_WRITE, OP_ATTENTION, OP_ACTIVATE, OP_LOG_SUM_EXP, OP_SAMPLE,
    OP_READ, OP_ADD, OP_MOE, OP_DELTA_NET, OP_FP8_TO_INT8, OP_ROUTE, OP_ADD_LORA, OP_SHORT_CONV, OP_MAMBA,
    OP_LATENT_WRITE, OP_LINEAR_HEADS, NUM_OPS
};
enum status { DONE, OUT_OF_MEMORY, OUT_OF_RANGE, NO_THREADS };
enum kind { DENSE, INTEGER, FLOAT8, CODEBOOK, TRELLIS };
enum zero_point { STORED, MIDDLE, OFFSET };  // all but integer weights count as MIDDLE
enum element { FP8, INT8, FLOAT16, BFLOAT16, FLOAT32, INT4 };  // INT4 is only for caches: see int4_codes.h
enum function { SILU, GELU, GELU_TANH, RELU, SIGMOID, SOFT_CAP, CLAMPED_SILU, RELU2, IDENTITY };

struct weight {
    int64_t kind, bits, zero_point;
    int64_t scale_bits;    // of two-level scales, or 0
    int64_t element;       // of a dense weight
    int64_t round_inputs;  // to int8, for a quantized weight. COARSELY: see linear_rounded.h
    int64_t out_features, in_features;
    int64_t num_columns;  // as stored: more than in_features where groups were widened
    int64_t group_size, num_groups;
    const uint8_t *codes;         // panels.h has the layout; a dense weight is [out_features, in_features]
    const uint16_t *scales;       // [panels, groups, PANEL] float16, or NULL for two-level scales
    const uint8_t *zeros;         // the same shape, or NULL
    const uint16_t *offsets;      // the same shape, float16, or NULL
    const uint8_t *records;       // two-level scales and offsets, or NULL: scales.h has the layout
    const float *factors;         // [panels * PANEL] beside `scales`: multiplies each scale and offset of its row
    const float *codebook;        // [17]: the levels, then a multiplier that brings them close to int8 values
    const int32_t *column_order;  // [num_columns] or NULL: the input that each column takes, or -1 for none
    const float *bias;            // [out_features] or NULL
    // A trellis weight has these, `factors` as its rows' scales, and its levels as `codebook`. See trellis.h.
    const float *input_scales, *output_scales;
};

struct cache {
    int64_t element, num_blocks, block_size, num_kv_heads, head_dim;
    int64_t latent_dim;               // for MLA, the width of a value; else 0
    uint8_t *keys;                    // [blocks, kv_heads, key_width, block_size], so that a vector holds positions
    uint8_t *values;                  // [blocks, kv_heads, block_size, value_width]
    void *key_scales, *value_scales;  // [blocks, kv_heads, block_size] float32, bfloat16 for INT4, or NULL
};

struct pack_call {
    struct weight weight;            // its `codes` and `records` are written
    const uint8_t *codes;            // [out_features, num_columns], a byte each
    const int8_t *scales, *offsets;  // [out_features, groups], if they have two levels
    const uint16_t *super_scales, *super_offsets;  // [out_features, super-blocks] float16
};

struct fp8_to_int8_call {
    int64_t num_rows, width;
    int64_t group_size;  // at most 64
    const uint8_t *fp8;  // [num_rows, width]
    uint8_t *codes;      // the same shape, with 128 for zero
    float *steps;        // [num_rows, groups]
};

struct embed_call {
    struct weight weight;
    int64_t num_tokens;
    const int32_t *token_ids;
    float *out;
};

struct linear_call {
    struct weight weight;
    int64_t num_tokens, x_stride, out_stride;
    const float *x;
    float *out;
};

struct add_norm_call {
    int64_t num_tokens, width, x_stride, residual_stride;
    int64_t first;       // the residual holds nothing yet
    int64_t num_groups;  // rows of `norm_weight`, which the tokens take in turn
    const float *x;
    float *residual;
    const float *norm_weight, *bias, *post_norm;  // the last two may be NULL
    float *out;
    double eps, post_eps, scale;
};

struct add_call {
    int64_t num_tokens, width, x_stride, y_stride;
    const float *x, *y;  // y may be NULL
    float *out;
    double x_scale, y_scale;
};

struct rope_write_call {
    struct cache cache;
    int64_t num_tokens, num_heads, qkv_stride, num_positions, rotary_dim, only_queries, num_query_scales;
    const float *qkv;
    const int32_t *positions, *slots;
    const float *rope_table;                          // [num_positions, rotary_dim] or NULL
    const float *query_norm, *key_norm, *value_norm;  // [head_dim] or NULL
    const float *query_scales;                        // by position, or NULL
    float *queries;
    double eps;
};

struct latent_write_call {
    struct cache cache;
    int64_t num_tokens, num_heads, queries_stride, head_stride, kv_stride, num_positions, is_interleaved;
    const float *queries;  // only the part of each head that turns
    const float *kv;
    const int32_t *positions, *slots;
    const float *rope_table, *norm;
    float *out;
    double eps;
};

struct attention_call {
    struct cache cache;
    int64_t num_tokens, num_heads, num_sequences, num_table_entries;
    int64_t window;  // 0 for none
    const float *queries;
    const float *latent_queries;  // for MLA, where `queries` are only the part that rope turns; else NULL
    const int32_t *chunk_starts, *lengths, *table_starts, *block_tables;
    const int32_t *visible_ends;  // [num_tokens], or NULL for causal attention
    const float *sinks;           // [num_heads] or NULL
    float *out;
    double scale;
    double soft_cap;  // 0 for none
};

struct activation {
    int64_t function;
    double slope, limit;
};

struct activate_call {
    struct activation activation;
    int64_t num_tokens, width, gate_stride, up_stride;
    int64_t has_one_gate;    // for a whole row
    const float *gate, *up;  // up may be NULL
    float *out;
};

// One projection of every expert, or a matrix for each head.
struct stack {
    struct weight first;
    // From one weight's to the next's.
    int64_t codes, scales, zeros, offsets, records, factors, codebook, column_order, bias, input_scales, output_scales;
};

struct linear_heads_call {
    struct stack weights;
    int64_t num_tokens, num_heads, x_stride, head_stride;
    const float *x;
    float *out;
};

struct route_call {
    int64_t num_tokens, num_experts, top_k, normalizes, is_sigmoid, num_groups, top_groups;
    const float *scores;
    const float *scales, *bias;  // [num_experts] or NULL
    int32_t *chosen;
    float *shares;
    double eps;
};

struct moe_call {
    struct stack gate, up, down;  // up has no outputs if gate holds both, or if there is only one
    struct activation activation;
    int64_t num_tokens, num_experts, top_k, is_gated, x_stride;
    const float *x;
    const int32_t *chosen;  // [num_tokens, top_k], like the shares
    const float *shares;
    float *rows, *gate_up, *hidden;  // scratch: [num_tokens] rows of each
    float *out;
};

// What all recurrent layers have: states, a convolution, and its input.
struct recurrence {
    int64_t num_key_heads, num_value_heads, key_dim, value_dim, conv_width, max_drafts, num_states;
    int64_t num_tokens, num_sequences, x_stride;
    float *recent, *matrices, *updates;  // see LayerState
    int32_t *num_applied;                // NULL if there are no updates
    const float *conv, *conv_bias;       // the bias may be NULL
    const int32_t *chunk_starts, *lengths, *states;
    const int32_t *chunk_sizes, *num_drafts;  // see Drafts. Both may be NULL
    const float *x;
};

struct short_conv_call {
    struct recurrence layer;
    float *out;
};

struct delta_net_call {
    struct recurrence layer;
    int64_t strengths_stride, decays_stride;
    const float *rates, *biases, *strengths, *decays;
    float *out;
    double eps;
};

struct mamba_call {
    struct recurrence layer;
    int64_t steps_stride;
    const float *rates, *biases, *skips, *steps;
    float *out;
    double min_step, max_step;
};

struct add_lora_call {
    int64_t element, num_slots, num_parts, max_rank, num_inputs, num_outputs, num_tokens, x_stride, y_stride;
    const uint8_t *down, *up;  // [slots, parts, max_rank, inputs]; [slots, max_rank, outputs]
    const int32_t *ranks, *part_ends, *slots;
    const float *x;
    float *y;
};

struct log_sum_exp_call {
    int64_t num_rows, width, stride;
    const float *logits;
    float *out;
};

struct sample_call {
    int64_t num_rows, width, stride;
    const float *logits;
    const struct sampling_settings { float temperature, top_k, top_p, min_p; } *settings;
    const uint64_t *keys;
    int64_t *token_ids;
};

struct read_call {
    int64_t num_rows, width, num_runs;  // a row's runs are read side by side
    const uint32_t *rows;
    uint32_t *sums;
};
