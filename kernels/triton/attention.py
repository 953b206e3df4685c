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
from nybble.kernels.triton.card import Isa
from nybble.kernels.triton.handoff import Form, Inputs, source_columns
from nybble.kernels.triton.launch import await_inputs, chained_options
from nybble.kernels.triton.softmax import attend
from nybble.kernels.triton.tiles import decode_span, decode_tile, prefill_tile

SPANS_PER_MERGE = tl.constexpr(16)
LOG2_E = tl.constexpr(math.log2(math.e))
PLAIN = Form()


@triton.jit
def _first_visible(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def _share_beside_sink(log_sum: tl.tensor, sinks: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """What the positions keep of a softmax that also has a sink. `head` may count on through the tokens."""
    return 1.0 / (1.0 + tl.exp2(tl.load(sinks + head % (H.num_kv_heads * H.queries_per_key)) * LOG2_E - log_sum))


@triton.jit(do_not_specialize=["block_tables", "lengths", "table_stride", "span"])
def decode_kernel(
    queries: tl.tensor, cache: tl.tuple, block_tables: tl.tensor, lengths: tl.tensor, sinks: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor, table_stride: int, span: int, scale: float, H: tl.constexpr,
    WINDOW: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one span of one sequence and KV head. `out` is [sequences, heads, spans, dim]."""
    await_inputs(ISA)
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
        tl.minimum(start + span, length), scale, H, WINDOW, KEYS, ISA,
    )  # fmt: skip
    if sinks is not None and log_sums is None:
        attended *= _share_beside_sink(log_sum, sinks, head, H)[:, None]
    part = head * tl.num_programs(2) + split
    tl.store(out + part[:, None] * H.dim + dims, attended, inside)
    if log_sums is not None:
        tl.store(log_sums + part, log_sum, rows < H.queries_per_key)


@triton.jit(do_not_specialize=["lengths", "span", "num_spans"])
def merge_spans_kernel(
    partial: tl.tensor, log_sums: tl.tensor, lengths: tl.tensor, sinks: tl.tensor, order: tl.tensor, out: tl.tensor,
    span: int, num_spans: int, H: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr,
    ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a head's worth of one sequence's columns. It folds the spans in order, each by its softmax sum."""
    await_inputs(ISA)
    sequence, dims = tl.program_id(0).to(tl.int64), tl.arange(0, H.padded_dim)
    columns, is_own = tl.program_id(1) * H.dim + dims, dims < H.dim
    sources, inside = source_columns(order, columns, WIDTH)
    if order is None:
        head = tl.program_id(1) + tl.arange(0, 1)
    else:
        head, dims = tl.maximum(sources, 0) // H.dim, sources % H.dim
    first_part = (sequence * (H.num_kv_heads * H.queries_per_key) + head[None, :]) * num_spans
    length = tl.load(lengths + sequence)
    num_live = tl.cdiv(length - _first_visible(length - 1, WINDOW) // KEYS * KEYS, span)
    peak, total = tl.full(head.shape, float("-inf"), tl.float32), tl.zeros(head.shape, tl.float32)
    acc = tl.zeros(dims.shape, tl.float32)
    for first in range(0, num_live, SPANS_PER_MERGE):
        split = first + tl.arange(0, SPANS_PER_MERGE)[:, None]
        part, live = first_part + split, split < num_live
        log_sum = tl.load(log_sums + part, live, other=float("-inf"))
        attended = tl.load(partial + part * H.dim + dims[None, :], live & (inside & is_own)[None, :], other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_sum, 0))
        weight, shrink = tl.exp2(log_sum - new_peak[None, :]), tl.exp2(peak - new_peak)
        acc = acc * shrink + tl.sum(attended * weight, 0)
        total = total * shrink + tl.sum(weight, 0)
        peak = new_peak
    if sinks is not None:
        acc *= _share_beside_sink(peak + tl.log2(total), sinks, head, H)
    tl.store(out + sequence * WIDTH + columns, acc / total, is_own & (columns < WIDTH))


@triton.jit(do_not_specialize=["block_tables", "lengths", "chunk_starts", "table_stride", "first_sequence"])
def prefill_kernel(
    queries: tl.tensor, cache: tl.tuple, block_tables: tl.tensor, lengths: tl.tensor, sinks: tl.tensor,
    chunk_starts: tl.tensor, out: tl.tensor, table_stride: int, first_sequence: int, scale: float, H: tl.constexpr,
    WINDOW: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some rows of one chunk and KV head. A row is a token and one of that head's query heads."""
    await_inputs(ISA)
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
    attended, log_sum = attend(
        query, num_computed + token, cache, block_tables + sequence * table_stride, kv_head, start, end, scale, H,
        WINDOW, KEYS, ISA,
    )  # fmt: skip
    if sinks is not None:
        attended *= _share_beside_sink(log_sum, sinks, head, H)[:, None]
    tl.store(out + offsets, attended, (rows[:, None] < chunk * H.queries_per_key) & (dims < H.dim))


def _dot_dtype(queries: Tensor, cache: LayerCache) -> tl.dtype:
    """The narrowest type that keeps every bit of both. One-byte codes decode to float16."""
    if torch.float32 in (queries.dtype, cache.keys.dtype):
        return tl.float32
    return tl.bfloat16 if queries.dtype == cache.keys.dtype == torch.bfloat16 else tl.float16


def _operands(queries: Tensor, cache: LayerCache, batch: Batch, sinks: Tensor | None) -> tuple:
    blocks = cache.keys, cache.values, cache.key_scales, cache.value_scales
    return queries, blocks, batch.block_tables, batch.lengths, sinks


def _decode(
    queries: Tensor, cache: LayerCache, batch: Batch, sinks: Tensor | None, out: Tensor, scale: float, window: int,
    isa: Isa, form: Form,
) -> Tensor | Inputs:  # fmt: skip
    num_sequences, (_, num_heads, head_dim) = batch.num_decodes, queries.shape
    heads, dtype = describe_heads(cache, num_heads), _dot_dtype(queries, cache)
    tile = decode_tile(num_sequences, heads.padded_dim, dtype.primitive_bitwidth // 8, isa)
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
        *_operands(queries, cache, batch, sinks), partial, log_sums, batch.block_tables.stride(0), span, scale, heads,
        window, dtype, tile.rows, tile.keys, **chained_options(isa, tile.warps, tile.stages),
    )  # fmt: skip
    if num_spans == 1:
        return out
    if form.order is not None:
        out = out.new_empty(num_sequences, len(form.order))
    merge_spans_kernel[num_sequences, -(-out.shape[1] // head_dim)](
        partial, log_sums, batch.lengths, sinks, form.order, out, span, num_spans, heads, out.shape[1], window,
        tile.keys, **chained_options(isa, warps=1 if form.order is None and head_dim <= 256 else 4),
    )  # fmt: skip
    # No program here sees a whole row, so a W8A8 weight gets floats. That is more exact, and saves a launch.
    return form.finished(Inputs(out))


def _prefill(
    queries: Tensor, cache: LayerCache, batch: Batch, sinks: Tensor | None, out: Tensor, scale: float, window: int,
    isa: Isa,
) -> None:  # fmt: skip
    heads, dtype = describe_heads(cache, queries.shape[1]), _dot_dtype(queries, cache)
    tile = prefill_tile(heads.padded_dim, dtype.primitive_bitwidth // 8, isa)
    num_row_tiles = -(-batch.longest_chunk * heads.queries_per_key // tile.rows)
    prefill_kernel[heads.num_kv_heads, num_row_tiles, len(batch.lengths) - batch.num_decodes](
        *_operands(queries, cache, batch, sinks), batch.chunk_starts, out, batch.block_tables.stride(0),
        batch.num_decodes, scale, heads, window, dtype, tile.rows, tile.keys,
        **chained_options(isa, tile.warps, tile.stages),
    )  # fmt: skip


def attention(
    queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None, isa: Isa, form: Form = PLAIN,
    sinks: Tensor | None = None,
) -> Tensor | Inputs:  # fmt: skip
    """queries: contiguous [tokens, heads, head_dim]. Returns [tokens, heads * head_dim], in `form` if that is free."""
    out, scale = torch.empty_like(queries).flatten(1), scale * math.log2(math.e)
    if batch.num_decodes == len(batch.lengths):
        return _decode(queries, cache, batch, sinks, out, scale, window or 0, isa, form)
    if batch.num_decodes:
        _decode(queries, cache, batch, sinks, out, scale, window or 0, isa, PLAIN)
    _prefill(queries, cache, batch, sinks, out, scale, window or 0, isa)
    return out
