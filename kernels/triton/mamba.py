"""Mamba-2: a convolution, then a recurrent kernel for decodes and a chunked one (SSD) for prompts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.backend import Batch
from nybble.kernels.operands import LayerState, Mamba
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.fusion import load_sum, strides_of
from nybble.kernels.triton.primitives import await_inputs, chained_options, dot, finish_dot
from nybble.kernels.triton.recurrent import (
    CHUNK_PARTS,
    STATE_ROWS,
    apply_update,
    chunk_of,
    chunks_of,
    convolve,
    is_for_kernel,
    load_matrix,
    sizes_of,
    softplus,
    store_update,
    updates_of,
)
from nybble.kernels.triton.tiles import scan_tile


@triton.jit
def _advance_many(
    matrix: tl.tensor, x: tl.tensor, b: tl.tensor, c: tl.tensor, step: tl.tensor, rate: tl.tensor, PTX: tl.constexpr
) -> tl.tuple:
    """Among themselves the tokens attend, with C as queries and B as keys. The matrix stands for all before them."""
    DTYPE: tl.constexpr = x.dtype
    tokens = tl.arange(0, x.shape[0])
    since_start, to_end = tl.cumsum(-rate * step, 0), tl.sum(-rate * step)
    is_seen = tokens[:, None] >= tokens[None, :]
    between = tl.exp(tl.where(is_seen, since_start[:, None] - since_start[None, :], float("-inf")))
    weights = dot(c, tl.trans(b), None, PTX) * between * step[None, :]
    out = dot(c, tl.trans(matrix).to(DTYPE), None, PTX) * tl.exp(since_start)[:, None]
    out = dot(weights.to(DTYPE), x, out, PTX)
    faded = tl.trans(x * (step * tl.exp(to_end - since_start))[:, None]).to(DTYPE)
    return finish_dot(dot(faded, b, matrix * tl.exp(to_end), PTX), PTX), out


@triton.jit
def _advance_one(
    matrix: tl.tensor, x: tl.tensor, b: tl.tensor, c: tl.tensor, step: tl.tensor, rate: tl.tensor
) -> tl.tuple:
    update = b.to(tl.float32), tl.trans(x * step[:, None]), tl.exp(-rate * step)[:, None]
    matrix = apply_update(matrix, update)
    return matrix, tl.sum(matrix * c, 1)[None, :], update


@triton.jit(do_not_specialize=[*CHUNK_PARTS, "splits_prompts"])
def mamba_kernel(
    mixed: tl.tensor, steps: tl.tensor, rates: tl.tensor, biases: tl.tensor, skips: tl.tensor, matrices: tl.tensor,
    updates: tl.tensor, num_applied: tl.tensor, chunk_starts: tl.tensor, lengths: tl.tensor, states: tl.tensor,
    chunk_sizes: tl.tensor, num_drafts: tl.tensor, out: tl.tensor, splits_prompts: int, min_step: float,
    max_step: float, stride: int, split_stride: int, SPLITS: tl.constexpr, S: tl.constexpr, ROWS: tl.constexpr,
    TOKENS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """It takes TOKENS at a time."""
    await_inputs(ISA)
    WIDTH: tl.constexpr = S.num_value_heads * S.value_dim
    chunk = chunk_of(tl.program_id(0), chunk_starts, lengths, states, chunk_sizes, num_drafts)
    if not is_for_kernel(chunk, splits_prompts, TOKENS > 1):
        return
    start, first_draft, end, _, _ = chunk
    head, rows = tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    matrix, matrices, inside = load_matrix(matrices, updates, num_applied, chunk, rows, S)
    dims = tl.arange(0, S.padded_key_dim)[None, :]
    x_columns = head * S.value_dim + rows[None, :]
    b_columns = WIDTH + head // (S.num_value_heads // S.num_key_heads) * S.key_dim + dims
    rate, bias, skip = tl.load(rates + head), tl.load(biases + head), tl.load(skips + head)
    for first in range(start, end, TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        live, token = tokens < end, tokens.to(tl.int64)
        has_x, has_b = live[:, None] & (rows[None, :] < S.value_dim), live[:, None] & (dims < S.key_dim)
        channels = mixed + token[:, None] * S.num_channels
        x = tl.load(channels + x_columns, has_x, other=0.0)
        b = tl.load(channels + b_columns, has_b, other=0.0)
        c = tl.load(channels + b_columns + S.num_key_heads * S.key_dim, has_b, other=0.0)
        step = softplus(load_sum(steps + token * stride + head, live, split_stride, SPLITS) + bias)
        step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))  # keeps a NaN
        step = tl.where(live, step, 0.0)  # so that tokens past the end change nothing
        if TOKENS > 1:
            matrix, result = _advance_many(matrix, x, b, c, step, rate, ISA.ptx)
        else:
            matrix, result, update = _advance_one(matrix, x, b, c, step, rate)
            if num_drafts is not None:
                if first >= first_draft:
                    store_update(updates, update, first, chunk, rows, S)
                elif first == first_draft - 1:
                    tl.store(matrices, matrix, inside)
        tl.store(out + token[:, None] * WIDTH + x_columns, result + skip * x, has_x)
    if TOKENS > 1 or num_drafts is None:
        tl.store(matrices, matrix, inside)


def mamba(
    xbc: Tensor, steps: Tensor, rule: Mamba, state: LayerState, batch: Batch, may_chunk: bool, dtype: torch.dtype,
    isa: Isa,
) -> Tensor:  # fmt: skip
    spec, sizes, splits_prompts = state.spec, sizes_of(state.spec), may_chunk and batch.longest_chunk > 1
    mixed = convolve(xbc, rule.conv, rule.conv_bias, state, batch, dtype, isa, has_silu=True)
    out = mixed.new_empty(len(mixed), spec.num_value_heads * spec.value_dim)

    def advance(tokens: int, warps: int, stages: int) -> None:
        mamba_kernel[len(batch.lengths), spec.num_value_heads, -(-spec.value_dim // STATE_ROWS)](
            mixed, steps, rule.rates, rule.biases, rule.skips, state.matrices, *updates_of(state), *chunks_of(batch),
            out, int(splits_prompts), float(rule.min_step), float(rule.max_step), *strides_of(steps), sizes, STATE_ROWS,
            tokens, **chained_options(isa, warps, stages),
        )  # fmt: skip

    advance(tokens=1, warps=4, stages=1)
    if splits_prompts:
        advance(*scan_tile(sizes.padded_key_dim, dtype.itemsize, isa))
    return out
