// Every op, written once over the vector layer and compiled once for each instruction set.
//
// A token's result depends on that token alone. Tiles and tasks decide which sums are done together, never the order
// within a sum, so neither the batch nor the number of threads can change a bit.
#pragma once

#include "activate.h"
#include "attention.h"
#include "conv.h"
#include "embed.h"
#include "latent_write.h"
#include "linear.h"
#include "lora.h"
#include "moe.h"
#include "pack.h"
#include "read.h"
#include "recurrent.h"
#include "rope_write.h"
#include "route.h"
#include "rowwise.h"
#include "sampling.h"
#include "stack.h"

#define ALL_OPS                                                                                          \
    {PANEL, {[OP_PACK] = pack, [OP_EMBED] = embed, [OP_LINEAR] = linear, [OP_ADD_NORM] = add_norm,       \
             [OP_ROPE_WRITE] = rope_write, [OP_ATTENTION] = attention, [OP_ACTIVATE] = activate,         \
             [OP_LOG_SUM_EXP] = log_sum_exp, [OP_SAMPLE] = sample, [OP_READ] = read_rows,                \
             [OP_ADD] = add, [OP_MOE] = moe, [OP_DELTA_NET] = delta_net, [OP_FP8_TO_INT8] = fp8_to_int8, \
             [OP_ROUTE] = route, [OP_ADD_LORA] = add_lora, [OP_SHORT_CONV] = short_conv,                 \
             [OP_MAMBA] = mamba, [OP_LATENT_WRITE] = latent_write, [OP_LINEAR_HEADS] = linear_heads}}
