"""The gated delta rule: a convolution, then a recurrent kernel for decodes and a chunked one for prompts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.backend import Batch
from nybble.kernels.operands import L2_EPS, DeltaRule, LayerState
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

EPS = tl.constexpr(L2_EPS)
TOKENS = tl.constexpr(16)  # that the chunked kernel solves for at once


@triton.jit
def _load_tokens(
    tokens: tl.tensor, end: tl.tensor, rows: tl.tensor, mixed: tl.tensor, gates: tl.tuple, rates: tl.tensor,
    biases: tl.tensor, stride: int, split_stride: int, SPLITS: tl.constexpr, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Queries, keys, values, strengths and the logs of what is kept. Tokens past the end change nothing."""
    KEY_WIDTH: tl.constexpr = S.num_key_heads * S.key_dim
    head, dims, live = tl.program_id(1), tl.arange(0, S.padded_key_dim)[None, :], tokens < end
    mixed += tokens.to(tl.int64)[:, None] * S.num_channels
    queries = mixed + head // (S.num_value_heads // S.num_key_heads) * S.key_dim + dims
    query = tl.load(queries, live[:, None] & (dims < S.key_dim), other=0.0).to(tl.float32)
    key = tl.load(queries + KEY_WIDTH, live[:, None] & (dims < S.key_dim), other=0.0).to(tl.float32)
    query *= tl.rsqrt((tl.sum(query * query, 1) + EPS) * S.key_dim)[:, None]
    key *= tl.rsqrt(tl.sum(key * key, 1) + EPS)[:, None]
    values = mixed + 2 * KEY_WIDTH + head * S.value_dim + rows[None, :]
    value = tl.load(values, live[:, None] & (rows[None, :] < S.value_dim), other=0.0).to(tl.float32)
    place = tokens.to(tl.int64) * stride + head
    strength = tl.sigmoid(load_sum(gates[0] + place, live, split_stride, SPLITS))
    decay = load_sum(gates[1] + place, live, split_stride, SPLITS) + tl.load(biases + head)
    return query, key, value, strength, tl.where(live, -tl.load(rates + head) * softplus(decay), 0.0)


@triton.jit
def _solve(lower: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The inverse of 1 + a strictly lower [16, 16] matrix, from diagonal blocks that double in size."""
    i, j = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corner = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= dot(dot(inverse, corner, None, PTX), inverse, None, PTX)
    return inverse


@triton.jit
def _advance_many(matrix: tl.tensor, inputs: tl.tuple, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Each token's step depends on those before it through a triangular system, which is solved with dots."""
    query, key, value, strength, log_kept = inputs
    i, j = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    since_start, to_end = tl.cumsum(log_kept, 0), tl.sum(log_kept)
    between = tl.exp(tl.where(i >= j, since_start[:, None] - since_start[None, :], float("-inf")))
    queries, keys, before = query.to(DTYPE), key.to(DTYPE), tl.trans(matrix).to(DTYPE)
    overlaps = tl.where(i > j, dot(keys, tl.trans(keys), None, PTX) * between * strength[:, None], 0.0)
    errors = (value - dot(keys, before, None, PTX) * tl.exp(since_start)[:, None]) * strength[:, None]
    steps = dot(_solve(overlaps, PTX), errors, None, PTX)
    out = dot(queries, before, None, PTX) * tl.exp(since_start)[:, None]
    out = dot((dot(queries, tl.trans(keys), None, PTX) * between).to(DTYPE), steps.to(DTYPE), out, PTX)
    faded = tl.trans(steps * tl.exp(to_end - since_start)[:, None]).to(DTYPE)
    return finish_dot(dot(faded, keys, matrix * tl.exp(to_end), PTX), PTX), out


@triton.jit
def _advance_one(matrix: tl.tensor, inputs: tl.tuple) -> tl.tuple:
    query, key, value, strength, log_kept = inputs
    kept = tl.exp(log_kept)[:, None]
    update = key, (tl.trans(value) - tl.sum(matrix * kept * key, 1)[:, None]) * strength[:, None], kept
    matrix = apply_update(matrix, update)
    return matrix, tl.sum(matrix * query, 1)[None, :], update


@triton.jit(do_not_specialize=[*CHUNK_PARTS, "splits_prompts"])
def delta_kernel(
    mixed: tl.tensor, gates: tl.tuple, rates: tl.tensor, biases: tl.tensor, matrices: tl.tensor, updates: tl.tensor,
    num_applied: tl.tensor, chunk_starts: tl.tensor, lengths: tl.tensor, states: tl.tensor, chunk_sizes: tl.tensor,
    num_drafts: tl.tensor, out: tl.tensor, splits_prompts: int, stride: int, split_stride: int, SPLITS: tl.constexpr,
    S: tl.constexpr, ROWS: tl.constexpr, CHUNKED: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(ISA)
    STEP: tl.constexpr = TOKENS if CHUNKED else 1
    chunk = chunk_of(tl.program_id(0), chunk_starts, lengths, states, chunk_sizes, num_drafts)
    if not is_for_kernel(chunk, splits_prompts, CHUNKED):
        return
    start, first_draft, end, _, _ = chunk
    rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    values = tl.program_id(1) * S.value_dim + rows
    matrix, matrices, inside = load_matrix(matrices, updates, num_applied, chunk, rows, S)
    for first in range(start, end, STEP):
        tokens = first + tl.arange(0, STEP)
        inputs = _load_tokens(tokens, end, rows, mixed, gates, rates, biases, stride, split_stride, SPLITS, S)
        if CHUNKED:
            matrix, result = _advance_many(matrix, inputs, mixed.dtype.element_ty, ISA.ptx)
        else:
            matrix, result, update = _advance_one(matrix, inputs)
            if num_drafts is not None:
                if first >= first_draft:
                    store_update(updates, update, first, chunk, rows, S)
                elif first == first_draft - 1:
                    tl.store(matrices, matrix, inside)
        places = tokens.to(tl.int64)[:, None] * (S.num_value_heads * S.value_dim) + values[None, :]
        tl.store(out + places, result, (tokens[:, None] < end) & (rows[None, :] < S.value_dim))
    if CHUNKED or num_drafts is None:
        tl.store(matrices, matrix, inside)


def delta_net(
    qkv: Tensor, strengths: Tensor, decays: Tensor, rule: DeltaRule, state: LayerState, batch: Batch,
    may_chunk: bool, dtype: torch.dtype, isa: Isa,
) -> Tensor:  # fmt: skip
    """`strengths` and `decays` are columns of one tensor."""
    assert strengths.stride() == decays.stride()
    spec, splits_prompts = state.spec, may_chunk and batch.longest_chunk > 1
    mixed = convolve(qkv, rule.conv, None, state, batch, dtype, isa, has_silu=True)
    out = mixed.new_empty(len(mixed), spec.num_value_heads * spec.value_dim)

    def advance(is_chunked: bool) -> None:
        delta_kernel[len(batch.lengths), spec.num_value_heads, -(-spec.value_dim // STATE_ROWS)](
            mixed, (strengths, decays), rule.rates, rule.biases, state.matrices, *updates_of(state), *chunks_of(batch),
            out, int(splits_prompts), *strides_of(decays), sizes_of(spec), STATE_ROWS, is_chunked,
            **chained_options(isa, stages=1),
        )  # fmt: skip

    advance(is_chunked=False)
    if splits_prompts:
        advance(is_chunked=True)
    return out
