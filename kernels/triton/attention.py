"""Paged attention. A program serves one KV head with its query heads together, so it decodes each cached byte once.

Decodes have too few rows to fill the card, so their positions are cut into spans, which a second kernel merges.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.backend import Batch, LayerCache
from nybble.kernels.triton.cache import describe_heads
from nybble.kernels.triton.card import Card
from nybble.kernels.triton.softmax import attend
from nybble.kernels.triton.tiles import decode_span, decode_tile, launch_options, prefill_tile

SPANS_PER_MERGE = tl.constexpr(16)


@triton.jit
def _first_visible(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit(do_not_specialize=["block_tables", "lengths", "table_stride", "span"])
def decode_kernel(
    queries: tl.tensor, cache: tl.tuple, block_tables: tl.tensor, lengths: tl.tensor, out: tl.tensor,
    log_sums: tl.tensor, table_stride: int, span: int, scale: float, H: tl.constexpr, WINDOW: tl.constexpr,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one span of one sequence and KV head. `out` is [sequences, heads, spans, dim]."""
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1) % H.num_kv_heads, tl.program_id(2)
    length = tl.load(lengths + sequence)
    first = _first_visible(length - 1, WINDOW)
    start = first // KEYS * KEYS + split * span
    if start >= length:
        return  # the merge reads the length too, and skips this span
    rows, dims = tl.program_id(1) // H.num_kv_heads * ROWS + tl.arange(0, ROWS), tl.arange(0, H.padded_dim)[None, :]
    head = (sequence * H.num_kv_heads + kv_head).to(tl.int64) * H.queries_per_key + rows
    inside = (rows[:, None] < H.queries_per_key) & (dims < H.dim)
    query = tl.load(queries + head[:, None] * H.dim + dims, inside, other=0.0).to(DTYPE)
    attended, log_sum = attend(
        query, None, cache, block_tables + sequence * table_stride, kv_head, tl.maximum(start, first),
        tl.minimum(start + span, length), scale, H, WINDOW, KEYS, NATIVE_FP8,
    )  # fmt: skip
    part = head * tl.num_programs(2) + split
    tl.store(out + part[:, None] * H.dim + dims, attended, inside)
    if log_sums is not None:
        tl.store(log_sums + part, log_sum, rows < H.queries_per_key)


@triton.jit(do_not_specialize=["lengths", "span", "num_spans"])
def merge_spans_kernel(
    partial: tl.tensor, log_sums: tl.tensor, lengths: tl.tensor, out: tl.tensor, span: int, num_spans: int,
    H: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one head of one sequence. It folds the spans in a fixed order, each weighted by its softmax sum."""
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, H.padded_dim)
    length = tl.load(lengths + head // (H.num_kv_heads * H.queries_per_key))
    num_live = tl.cdiv(length - _first_visible(length - 1, WINDOW) // KEYS * KEYS, span)
    peak, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    acc = tl.zeros(dims.shape, tl.float32)
    for first in range(0, num_live, SPANS_PER_MERGE):
        split = first + tl.arange(0, SPANS_PER_MERGE)
        part, live = head * num_spans + split, split < num_live
        log_sum = tl.load(log_sums + part, live, other=float("-inf"))
        inside = live[:, None] & (dims[None, :] < H.dim)
        attended = tl.load(partial + part[:, None] * H.dim + dims[None, :], inside, other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_sum))
        weight, shrink = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
        acc = acc * shrink + tl.sum(attended * weight[:, None], 0)
        total = total * shrink + tl.sum(weight)
        peak = new_peak
    tl.store(out + head * H.dim + dims, acc / total, dims < H.dim)


@triton.jit(do_not_specialize=["block_tables", "lengths", "chunk_starts", "table_stride", "first_sequence"])
def prefill_kernel(
    queries: tl.tensor, cache: tl.tuple, block_tables: tl.tensor, lengths: tl.tensor, chunk_starts: tl.tensor,
    out: tl.tensor, table_stride: int, first_sequence: int, scale: float, H: tl.constexpr, WINDOW: tl.constexpr,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some rows of one chunk and KV head. A row is a token and one of that head's query heads."""
    kv_head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # the rows with the most keys start first
    chunk_start = tl.load(chunk_starts + sequence)
    chunk = tl.load(chunk_starts + sequence + 1) - chunk_start
    if first_row >= chunk * H.queries_per_key:
        return
    num_computed = tl.load(lengths + sequence) - chunk
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, H.padded_dim)[None, :]
    token = tl.minimum(rows // H.queries_per_key, chunk - 1)
    head = (
        (chunk_start + token).to(tl.int64) * H.num_kv_heads + kv_head
    ) * H.queries_per_key + rows % H.queries_per_key
    offsets = head[:, None] * H.dim + dims
    query = tl.load(queries + offsets, dims < H.dim, other=0.0).to(DTYPE)
    start = _first_visible(num_computed + first_row // H.queries_per_key, WINDOW)
    end = num_computed + tl.minimum((first_row + ROWS - 1) // H.queries_per_key + 1, chunk)
    attended, _ = attend(
        query, num_computed + token, cache, block_tables + sequence * table_stride, kv_head, start, end, scale, H,
        WINDOW, KEYS, NATIVE_FP8,
    )  # fmt: skip
    tl.store(out + offsets, attended, (rows[:, None] < chunk * H.queries_per_key) & (dims < H.dim))


def _dot_dtype(queries: Tensor, cache: LayerCache) -> tl.dtype:
    """The narrowest type that keeps every bit of both. One-byte codes decode to float16."""
    if torch.float32 in (queries.dtype, cache.keys.dtype):
        return tl.float32
    return tl.bfloat16 if queries.dtype == cache.keys.dtype == torch.bfloat16 else tl.float16


def _operands(queries: Tensor, cache: LayerCache, batch: Batch) -> tuple:
    blocks = cache.keys, cache.values, cache.key_scales, cache.value_scales
    return queries, blocks, batch.block_tables, batch.lengths


def _decode(
    queries: Tensor, cache: LayerCache, batch: Batch, out: Tensor, scale: float, window: int, card: Card
) -> None:
    num_sequences, (_, num_heads, head_dim) = batch.num_decodes, queries.shape
    heads, dtype = describe_heads(cache, num_heads), _dot_dtype(queries, cache)
    tile = decode_tile(num_sequences, heads.padded_dim, dtype.primitive_bitwidth // 8)
    # The grid follows from shapes, never from lengths, so that a captured step can be replayed.
    num_positions = batch.block_tables.shape[1] * cache.block_size
    if window:
        num_positions = min(num_positions, window + tile.keys - 1)
    span = decode_span(num_sequences, num_positions, tile)
    num_spans = -(-num_positions // span)
    partial, log_sums = out, None
    if num_spans > 1:
        partial = out.new_empty(num_sequences, num_heads, num_spans, head_dim, dtype=torch.float32)
        log_sums = out.new_empty(num_sequences, num_heads, num_spans, dtype=torch.float32)
    decode_kernel[num_sequences, heads.num_kv_heads * -(-heads.queries_per_key // tile.rows), num_spans](
        *_operands(queries, cache, batch), partial, log_sums, batch.block_tables.stride(0), span, scale, heads, window,
        dtype, tile.rows, tile.keys, card.has_fp8 and heads.cache_dtype == "fp8",
        **launch_options(tile.warps, tile.stages),
    )  # fmt: skip
    if num_spans > 1:
        merge_spans_kernel[(num_sequences * num_heads,)](
            partial, log_sums, batch.lengths, out, span, num_spans, heads, window, tile.keys, **launch_options(warps=1)
        )


def _prefill(
    queries: Tensor, cache: LayerCache, batch: Batch, out: Tensor, scale: float, window: int, card: Card
) -> None:
    heads, dtype = describe_heads(cache, queries.shape[1]), _dot_dtype(queries, cache)
    tile = prefill_tile(heads.padded_dim, dtype.primitive_bitwidth // 8)
    num_row_tiles = -(-batch.longest_chunk * heads.queries_per_key // tile.rows)
    prefill_kernel[heads.num_kv_heads, num_row_tiles, len(batch.lengths) - batch.num_decodes](
        *_operands(queries, cache, batch), batch.chunk_starts, out, batch.block_tables.stride(0), batch.num_decodes,
        scale, heads, window, dtype, tile.rows, tile.keys, card.has_fp8 and heads.cache_dtype == "fp8",
        **launch_options(tile.warps, tile.stages),
    )  # fmt: skip


def attention(queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None, card: Card) -> Tensor:
    """queries: contiguous [tokens, heads, head_dim]. Returns [tokens, heads * head_dim]."""
    out, scale = torch.empty_like(queries), scale * math.log2(math.e)
    if batch.num_decodes > 0:
        _decode(queries, cache, batch, out, scale, window or 0, card)
    if batch.num_decodes < len(batch.lengths):
        _prefill(queries, cache, batch, out, scale, window or 0, card)
    return out.flatten(1)
