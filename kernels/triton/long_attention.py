"""Attention for long chunks. Their keys and values are decoded once into contiguous 16-bit rows.

The paged kernel looks up, decodes, scales and masks every tile of keys again for each tile of queries. This loop does
none of that: its operands go from memory straight to the tensor cores, and only the tiles at the edges are masked.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.backend import Batch
from nybble.kernels.triton.cache import Heads
from nybble.kernels.triton.chunks import (
    BATCH_PARTS,
    STAGED_KEYS,
    Route,
    Staging,
    Tiles,
    ends_by_position,
    first_staged,
    first_visible,
    last_visible,
    locate_rows,
    owner_of,
)
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.int4_cache import load_keys, load_values
from nybble.kernels.triton.primitives import await_inputs, chained_options, dot, finish_dot, soft_capped, spread
from nybble.kernels.triton.softmax import FP8_UNIT, decode_cached, load_scales, share_beside_sink
from nybble.kernels.triton.tiles import long_chunk_tile

LARGEST_HEAD = 256  # beyond it, a tile has too few rows to gain
STAGED_DTYPES = {tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
COUNTS = [*BATCH_PARTS, "long_ends", "staged_ends", "num_sequences"]


@triton.jit(do_not_specialize=COUNTS)
def stage_kernel(
    cache: tl.tuple, block_tables: tl.tensor, table_starts: tl.tensor, lengths: tl.tensor, chunk_starts: tl.tensor,
    staged_ends: tl.tensor, staged: tl.tensor, num_sequences: int, head_stride: int, H: tl.constexpr,
    WINDOW: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a tile of one head's positions. Those that the chunk cannot see may hold NaN, and become zero."""
    await_inputs(ISA)
    UNIT: tl.constexpr = FP8_UNIT if H.cache_dtype == "fp8" and not ISA.fp8 else 1.0
    kv_head, tile = tl.program_id(0), tl.program_id(1)
    if tile >= tl.load(staged_ends + num_sequences - 1):
        return
    sequence, index = owner_of(tile, staged_ends, num_sequences)
    length = tl.load(lengths + sequence)
    num_computed = length - (tl.load(chunk_starts + sequence + 1) - tl.load(chunk_starts + sequence))
    rows, dims = tl.arange(0, STAGED_KEYS), tl.arange(0, H.padded_dim)[None, :]
    position = tl.multiple_of(first_staged(num_computed, WINDOW) + index * STAGED_KEYS, STAGED_KEYS) + rows
    live = ((position < length) & (position >= first_visible(num_computed, WINDOW)))[:, None] & (dims < H.dim)
    within = (rows if STAGED_KEYS % H.block_size == 0 else position) % H.block_size
    entry = tl.load(table_starts + sequence) + tl.minimum(position // H.block_size, (length - 1) // H.block_size)
    head_block = tl.load(block_tables + entry).to(tl.int64) * H.num_kv_heads + kv_head
    slot = head_block * H.block_size + within
    keys, values, key_scales, value_scales = cache
    if H.cache_dtype == "int4":
        key = load_keys(keys, slot, H.dim, H.padded_dim, False, ISA.ptx)
        value_rows = values + (head_block * (H.dim // 2 * H.block_size) + within)
        value = load_values(value_rows, H.block_size, H.dim, H.padded_dim, False, ISA.ptx)
        value = spread(value.to(tl.float32), H.value_hadamard_size)
    else:
        key = decode_cached(tl.load(keys + slot[:, None] * H.dim + dims, dims < H.dim, other=0), H, ISA)
        if H.has_scales:
            offsets = (head_block * (H.dim * H.block_size) + within)[:, None] + dims * H.block_size
        else:
            offsets = slot[:, None] * H.dim + dims
        value = decode_cached(tl.load(values + offsets, dims < H.dim, other=0), H, ISA)
    if H.has_scales:
        key *= (load_scales(key_scales, slot, True, H, ISA) * UNIT)[:, None]
        value *= (load_scales(value_scales, slot, False, H, ISA) * UNIT)[:, None]
    staged += kv_head * head_stride + (tile * STAGED_KEYS + rows)[:, None] * H.padded_dim + dims
    tl.store(staged, tl.where(live, key.to(tl.float32), 0.0))
    tl.store(staged + H.num_kv_heads * head_stride, tl.where(live, value.to(tl.float32), 0.0))


@triton.jit
def _attend_tiles(
    running: tl.tuple, query: tl.tensor, own_position: tl.tensor, num_ahead: tl.tensor, keys: tl.tensor,
    values: tl.tensor, start: tl.tensor, end: tl.tensor, scale: tl.tensor, H: tl.constexpr, WINDOW: tl.constexpr,
    KEYS: tl.constexpr, PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Goes on with a running softmax. Without `own_position`, every row sees every key of these tiles."""
    DIM: tl.constexpr = query.shape[1]
    peak, total, acc = running
    offsets = tl.arange(0, KEYS)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    for tile in range(start, end, KEYS):
        score = dot(query, tl.trans(tl.load(keys + tile * DIM + offsets)), None, PTX)
        factor = scale
        if H.soft_cap > 0:
            score, factor = soft_capped(score * scale, H.soft_cap), 1.0
        if own_position is not None:
            distance = own_position[:, None] - (tile + tl.arange(0, KEYS))[None, :]
            visible = distance >= -num_ahead[:, None]
            score = tl.where(visible & (distance < WINDOW) if WINDOW else visible, score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1) * factor)
        weight, shrink = tl.exp2(score * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weight, 1)
        value = tl.load(values + tile * DIM + offsets)
        acc = finish_dot(dot(weight.to(query.dtype), value, acc * shrink[:, None], PTX), PTX)
        peak = new_peak
    return peak, total, acc


@triton.jit(do_not_specialize=COUNTS)
def long_chunk_kernel(
    queries: tl.tensor, staged: tl.tensor, sinks: tl.tensor, lengths: tl.tensor, chunk_starts: tl.tensor,
    visible_ends: tl.tensor, long_ends: tl.tensor, staged_ends: tl.tensor, out: tl.tensor, num_sequences: int,
    head_stride: int, scale: float, H: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some rows of one chunk and KV head, as in the paged kernel."""
    await_inputs(ISA)
    kv_head, tile = tl.program_id(0) % H.num_kv_heads, tl.program_id(0) // H.num_kv_heads
    if tile >= tl.load(long_ends + num_sequences - 1):
        return
    sequence, head, position, is_own, first, last = locate_rows(
        tile, long_ends, num_sequences, chunk_starts, lengths, kv_head, H, ROWS
    )
    # Where position 0 would lie: the sequence's last staged tile is the one that holds its last token.
    origin = (tl.load(staged_ends + sequence) - tl.cdiv(tl.load(lengths + sequence), STAGED_KEYS)) * STAGED_KEYS
    keys = staged + kv_head * head_stride
    values = keys + H.num_kv_heads * head_stride
    dims = tl.arange(0, H.padded_dim)[None, :]
    offsets = head[:, None] * H.dim + dims
    query = tl.load(queries + offsets, dims < H.dim, other=0.0).to(staged.dtype.element_ty)
    if visible_ends is not None:
        visible_ends = ends_by_position(visible_ends, sequence, chunk_starts, lengths)
    num_ahead = last_visible(position, visible_ends) - position
    position, end = origin + position, origin + last_visible(last, visible_ends) + 1
    # Every row sees the whole of each tile from `whole_start` to `whole_end`.
    whole_start = origin + tl.cdiv(first_visible(last, WINDOW), KEYS) * KEYS
    whole_end = tl.maximum(origin + (last_visible(first, visible_ends) + 1) // KEYS * KEYS, whole_start)
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, because a window may hide a whole tile from a row
    running = peak, tl.zeros((ROWS,), tl.float32), tl.zeros(query.shape, tl.float32)
    if WINDOW:
        start = origin + first_visible(first, WINDOW) // KEYS * KEYS
        running = _attend_tiles(
            running, query, position, num_ahead, keys, values, start, whole_start, scale, H, WINDOW, KEYS, ISA.ptx
        )
    running = _attend_tiles(
        running, query, None, None, keys, values, whole_start, whole_end, scale, H, WINDOW, KEYS, ISA.ptx
    )
    peak, total, acc = _attend_tiles(
        running, query, position, num_ahead, keys, values, whole_end, end, scale, H, WINDOW, KEYS, ISA.ptx
    )
    share = 1.0 / total
    if sinks is not None:
        share *= share_beside_sink(peak + tl.log2(total), sinks, head, H)
    tl.store(out + offsets, acc * share[:, None], is_own[:, None] & (dims < H.dim))


def plan_staging(route: Route, heads: Heads, dtype: tl.dtype, batch: Batch, window: int, isa: Isa) -> Staging | None:
    """None for a step or a layer that only the paged kernel can serve."""
    if route.workspace is None or dtype not in STAGED_DTYPES or heads.padded_dim > LARGEST_HEAD:
        return None
    numbers, tile_size = route.workspace.view(STAGED_DTYPES[dtype]), STAGED_KEYS.value
    num_chunks = len(batch.slots) // route.long_chunk_tokens
    num_useful = num_chunks * -(-batch.longest_sequence // tile_size)
    num_tiles = min(len(numbers) // (2 * heads.num_kv_heads * tile_size * heads.padded_dim), num_useful)
    shape = torch.Size((2, heads.num_kv_heads, num_tiles * tile_size, heads.padded_dim))
    tile = long_chunk_tile(heads.padded_dim, route.shared_bytes, isa)
    return Staging(route.long_chunk_tokens, numbers[: shape.numel()].view(shape), window, tile)


def attend_long_chunks(
    operands: tuple, batch: Batch, tiles: Tiles, staging: Staging, out: Tensor, scale: float, heads: Heads, isa: Isa
) -> None:
    queries, cache, block_tables, table_starts, lengths, sinks, _ = operands
    tile, head_stride = staging.tile, staging.heads.stride(1)
    stage_kernel[heads.num_kv_heads, staging.num_tiles](
        cache, block_tables, table_starts, lengths, batch.chunk_starts, tiles.staged_ends, staging.heads, len(lengths),
        head_stride, heads, staging.window, **chained_options(isa, warps=8),
    )  # fmt: skip
    long_chunk_kernel[(tiles.max_long * heads.num_kv_heads,)](
        queries, staging.heads, sinks, lengths, batch.chunk_starts, batch.visible_ends, tiles.long_ends,
        tiles.staged_ends, out, len(lengths), head_stride, scale, heads, staging.window, tile.rows, tile.keys,
        **chained_options(isa, tile.warps, tile.stages),
    )  # fmt: skip
