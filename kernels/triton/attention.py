"""Paged attention. A program serves one KV head with its query heads together, so it decodes each cached byte once.

MLA is the case of one KV head whose value is also most of its key.

Decodes have too few rows to fill the GPU, so their positions are cut into spans, which a second kernel merges.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels import trellis
from nybble.kernels.backend import Batch, LayerCache
from nybble.kernels.triton.cache import Heads, describe_heads
from nybble.kernels.triton.chunks import (
    BATCH_PARTS,
    Route,
    count_tiles,
    ends_by_position,
    first_visible,
    last_visible,
    locate_rows,
)
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.fusion import GemmInput, InputFormat, source_columns
from nybble.kernels.triton.long_attention import attend_long_chunks, plan_staging
from nybble.kernels.triton.primitives import await_inputs, chained_options, triton_dtype
from nybble.kernels.triton.rotation import rotate_inputs
from nybble.kernels.triton.softmax import attend, load_rope_query, share_beside_sink
from nybble.kernels.triton.tiles import decode_spans, decode_tile, latent_tile, prefill_tile

SPANS_PER_MERGE = tl.constexpr(16)
UNFUSED = InputFormat()
LOG2_E = math.log2(math.e)


@triton.jit
def _find_decode(sequence: tl.tensor, chunk_starts: tl.tensor, lengths: tl.tensor) -> tl.tuple:
    """Its token and its length, which is 0 if it is no decode. Without `chunk_starts`, all are decodes."""
    token, length = sequence, tl.load(lengths + sequence)
    if chunk_starts is not None:
        token = tl.load(chunk_starts + sequence)
        length = tl.where(tl.load(chunk_starts + sequence + 1) == token + 1, length, 0)
    return token.to(tl.int64), length


@triton.jit
def _span_of(num_positions: tl.tensor, shortest: tl.tensor, num_spans: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Spans grow with the sequence, so one grid serves any length."""
    return tl.maximum(shortest, tl.cdiv(num_positions, num_spans * KEYS) * KEYS)


@triton.jit(do_not_specialize=[*BATCH_PARTS, "shortest_span"])
def decode_kernel(
    queries: tl.tensor, cache: tl.tuple, block_tables: tl.tensor, table_starts: tl.tensor, lengths: tl.tensor,
    sinks: tl.tensor, rope_queries: tl.tensor, chunk_starts: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    shortest_span: int, scale: float, H: tl.constexpr, WINDOW: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one span of one sequence and KV head. With `log_sums`, `out` is [sequences, heads, spans, dim]."""
    await_inputs(ISA)
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1) % H.num_kv_heads, tl.program_id(2)
    token, length = _find_decode(sequence, chunk_starts, lengths)
    block_table = block_tables + tl.load(table_starts + sequence)
    first = first_visible(length - 1, WINDOW)
    span = _span_of(length - first // KEYS * KEYS, shortest_span, tl.num_programs(2), KEYS)
    start = first // KEYS * KEYS + split * span
    if start >= length:
        return  # the merge reads the length too, and skips this span
    rows, dims = tl.program_id(1) // H.num_kv_heads * ROWS + tl.arange(0, ROWS), tl.arange(0, H.padded_dim)[None, :]
    head = (token * H.num_kv_heads + kv_head) * H.queries_per_key + rows
    inside = (rows[:, None] < H.queries_per_key) & (dims < H.dim)
    query = tl.load(queries + head[:, None] * H.dim + dims, inside, other=0.0).to(DTYPE)
    rope_query = load_rope_query(rope_queries, head, rows < H.queries_per_key, H).to(DTYPE) if H.rope_dim else None
    attended, log_sum = attend(
        query, rope_query, None, None, cache, block_table, kv_head, tl.maximum(start, first),
        tl.minimum(start + span, length), scale, H, WINDOW, KEYS, ISA,
    )  # fmt: skip
    if log_sums is None:
        if sinks is not None:
            attended *= share_beside_sink(log_sum, sinks, head, H)[:, None]
        tl.store(out + head[:, None] * H.dim + dims, attended, inside)
    else:
        part = ((sequence * H.num_kv_heads + kv_head) * H.queries_per_key + rows) * tl.num_programs(2) + split
        tl.store(out + part[:, None] * H.dim + dims, attended, inside)
        tl.store(log_sums + part, log_sum, rows < H.queries_per_key)


@triton.jit(do_not_specialize=[*BATCH_PARTS, "shortest_span", "num_spans"])
def merge_spans_kernel(
    partial: tl.tensor, log_sums: tl.tensor, lengths: tl.tensor, chunk_starts: tl.tensor, sinks: tl.tensor,
    order: tl.tensor, rotation: tl.tensor, out: tl.tensor, shortest_span: int, num_spans: int, H: tl.constexpr,
    WIDTH: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a head's worth of one sequence's columns. It folds the spans in order, each by its softmax sum."""
    await_inputs(ISA)
    sequence, dims = tl.program_id(0), tl.arange(0, H.padded_dim)
    token, length = _find_decode(sequence, chunk_starts, lengths)
    if length == 0:
        return
    columns, is_own = tl.program_id(1) * H.dim + dims, dims < H.dim
    sources, inside = source_columns(order, columns, WIDTH)
    if order is None:
        head = tl.program_id(1) + tl.arange(0, 1)
    else:
        head, dims = tl.maximum(sources, 0) // H.dim, sources % H.dim
    first_part = (sequence * (H.num_kv_heads * H.queries_per_key) + head[None, :]) * num_spans
    num_positions = length - first_visible(length - 1, WINDOW) // KEYS * KEYS
    num_live = tl.cdiv(num_positions, _span_of(num_positions, shortest_span, num_spans, KEYS))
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
        acc *= share_beside_sink(peak + tl.log2(total), sinks, head, H)
    acc /= total
    if rotation is not None:
        acc, columns = rotate_inputs(acc, rotation, columns, WIDTH)
    tl.store(out + token * WIDTH + columns, acc, is_own & (columns < WIDTH))


@triton.jit(do_not_specialize=[*BATCH_PARTS, "tile_ends", "num_sequences"])
def prefill_kernel(
    queries: tl.tensor, cache: tl.tuple, block_tables: tl.tensor, table_starts: tl.tensor, lengths: tl.tensor,
    sinks: tl.tensor, rope_queries: tl.tensor, chunk_starts: tl.tensor, visible_ends: tl.tensor, tile_ends: tl.tensor,
    out: tl.tensor, num_sequences: int, scale: float, H: tl.constexpr, WINDOW: tl.constexpr, DTYPE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some rows of one chunk and KV head. A row is a token and one of that head's query heads."""
    await_inputs(ISA)
    kv_head, tile = tl.program_id(0) % H.num_kv_heads, tl.program_id(0) // H.num_kv_heads
    if tile >= tl.load(tile_ends + num_sequences - 1):
        return
    sequence, head, position, is_own, first, last = locate_rows(
        tile, tile_ends, num_sequences, chunk_starts, lengths, kv_head, H, ROWS
    )
    dims = tl.arange(0, H.padded_dim)[None, :]
    offsets = head[:, None] * H.dim + dims
    query = tl.load(queries + offsets, dims < H.dim, other=0.0).to(DTYPE)
    if visible_ends is not None:
        visible_ends = ends_by_position(visible_ends, sequence, chunk_starts, lengths)
    rope_query = load_rope_query(rope_queries, head, is_own, H).to(DTYPE) if H.rope_dim else None
    attended, log_sum = attend(
        query, rope_query, position, last_visible(position, visible_ends), cache,
        block_tables + tl.load(table_starts + sequence), kv_head, first_visible(first, WINDOW),
        last_visible(last, visible_ends) + 1, scale, H, WINDOW, KEYS, ISA,
    )  # fmt: skip
    if sinks is not None:
        attended *= share_beside_sink(log_sum, sinks, head, H)[:, None]
    tl.store(out + offsets, attended, is_own[:, None] & (dims < H.dim))


class Layer(NamedTuple):
    """What the decodes and the chunks of one call have in common."""

    operands: tuple  # the kernels' first arguments
    heads: Heads
    dtype: tl.dtype  # of the dots
    scale: float  # times log2(e)
    window: int
    sinks: Tensor | None


def _dot_dtype(queries: Tensor, cache: LayerCache) -> torch.dtype:
    """The narrowest type that keeps every bit of both. Codes decode to float16, but for MLA's."""
    if torch.float32 in (queries.dtype, cache.keys.dtype):
        return torch.float32
    latents_fit = cache.spec.latent_dim and cache.key_scales is not None  # codes are exact in either type
    is_bfloat16 = queries.dtype == torch.bfloat16 and (cache.keys.dtype == torch.bfloat16 or latents_fit)
    return torch.bfloat16 if is_bfloat16 else torch.float16


def _decode(
    layer: Layer, batch: Batch, out: Tensor, isa: Isa, route: Route, input_format: InputFormat
) -> Tensor | GemmInput:
    operands, heads, dtype, scale, window, sinks = layer
    num_sequences, num_heads, head_dim = len(batch.lengths), heads.num_kv_heads * heads.queries_per_key, heads.dim
    operand_bytes = dtype.primitive_bitwidth // 8
    if heads.rope_dim:
        tile = latent_tile(num_heads, operand_bytes, route.shared_bytes, isa)
    else:
        tile = decode_tile(num_sequences, heads.padded_dim, operand_bytes, isa)
    num_positions = min(batch.longest_decode, window + tile.keys - 1) if window else batch.longest_decode
    shortest_span, num_spans = decode_spans(num_sequences, num_positions, num_heads * head_dim)
    chunk_starts = batch.chunk_starts if batch.longest_chunk > 1 else None
    if sinks is not None and chunk_starts is None and head_dim <= 64:
        num_spans = max(num_spans, 2)  # so the merge applies the sinks: on sm_120, this kernel would spill for them
    partial, log_sums = out, None
    if num_spans > 1:
        partial = out.new_empty(num_sequences, num_heads, num_spans, head_dim, dtype=torch.float32)
        log_sums = out.new_empty(num_sequences, num_heads, num_spans, dtype=torch.float32)
    decode_kernel[num_sequences, heads.num_kv_heads * -(-heads.queries_per_key // tile.rows), num_spans](
        *operands, chunk_starts, partial, log_sums, shortest_span, scale, heads, window, dtype, tile.rows, tile.keys,
        **chained_options(isa, tile.warps, tile.stages),
    )  # fmt: skip
    if num_spans == 1:
        return out
    if input_format.rotation is not None and head_dim % trellis.BLOCK:  # a program would hold part of a block
        input_format = UNFUSED
    if input_format.order is not None:
        out = out.new_empty(num_sequences, len(input_format.order))
    merge_spans_kernel[num_sequences, -(-out.shape[1] // head_dim)](
        partial, log_sums, batch.lengths, chunk_starts, sinks, input_format.order, input_format.rotation, out,
        shortest_span, num_spans, heads, out.shape[1], window, tile.keys,
        **chained_options(isa, warps=1 if input_format.order is None and head_dim <= 128 else 4),
    )  # fmt: skip
    # No program here sees a whole row, so a W8A8 weight gets floats. That is more exact, and saves a launch.
    return input_format.finished(GemmInput(out))


def _prefill(layer: Layer, batch: Batch, out: Tensor, isa: Isa, route: Route) -> None:
    operands, heads, dtype, scale, window, _ = layer
    operand_bytes = dtype.primitive_bitwidth // 8
    if heads.rope_dim:
        tile = latent_tile(None, operand_bytes, route.shared_bytes, isa)
    else:
        tile = prefill_tile(heads.padded_dim, operand_bytes, isa)
    staging = plan_staging(route, heads, dtype, batch, window, isa)
    shortest_chunk = 2 if route.has_decode_kernel else 1
    tiles = count_tiles(batch, heads.queries_per_key, tile.rows, shortest_chunk, isa, staging)
    if staging:
        attend_long_chunks(operands, batch, tiles, staging, out, scale, heads, isa)
    prefill_kernel[(tiles.max_paged * heads.num_kv_heads,)](
        *operands, batch.chunk_starts, batch.visible_ends, tiles.paged_ends, out, len(batch.lengths), scale, heads,
        window, dtype, tile.rows, tile.keys, **chained_options(isa, tile.warps, tile.stages),
    )  # fmt: skip


def attention(
    queries: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int | None, isa: Isa, route: Route,
    input_format: InputFormat = UNFUSED, sinks: Tensor | None = None, soft_cap: float | None = None,
    rope_queries: Tensor | None = None,
) -> Tensor | GemmInput:  # fmt: skip
    """queries: contiguous [tokens, heads, head_dim]. Returns [tokens, heads * head_dim]. MLA also has `rope_queries`.

    The result is in `input_format` where that costs no launch.
    Every grid follows from shapes, never from lengths, so that a captured step can be replayed.
    """
    out = torch.empty_like(queries).flatten(1)
    heads = describe_heads(cache, queries.shape[1])._replace(soft_cap=(soft_cap or 0) * LOG2_E)
    dtype = _dot_dtype(queries, cache)
    if rope_queries is not None:  # Hopper keeps an operand in registers unless it comes straight from a load
        queries, rope_queries = queries.to(dtype), rope_queries.to(dtype)
    blocks = cache.keys, cache.values, cache.key_scales, cache.value_scales
    operands = queries, blocks, batch.block_tables, batch.table_starts, batch.lengths, sinks, rope_queries
    layer = Layer(operands, heads, triton_dtype(dtype), scale * LOG2_E, window or 0, sinks)
    if route.has_decode_kernel:
        if batch.longest_chunk == 1:
            return _decode(layer, batch, out, isa, route, input_format)
        _decode(layer, batch, out, isa, route, UNFUSED)
    _prefill(layer, batch, out, isa, route)
    return out
