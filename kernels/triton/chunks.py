"""Cuts a step's chunks into tiles, on the GPU. A graph fixes the grid, so each program looks up which tile it has."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.backend import Batch
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.primitives import await_inputs, chained_options
from nybble.kernels.triton.tiles import AttentionTile

# They lie anywhere in one buffer, and their alignment must not choose a kernel.
BATCH_PARTS = ("chunk_starts", "lengths", "states", "table_starts", "block_tables", "visible_ends")
SEQUENCES = tl.constexpr(256)  # at a time
STAGED_KEYS = tl.constexpr(64)  # to a tile of the workspace; a multiple of the keys of every attention tile


class Route(NamedTuple):
    """Which kernels take which chunks. The paged prefill kernel takes the rest."""

    has_decode_kernel: bool = True
    long_chunk_tokens: int = 0  # from this many on, a chunk's keys and values are staged, if there is a workspace
    workspace: Tensor | None = None
    shared_bytes: int = 0


class Staging(NamedTuple):
    """Long chunks get their keys and values copied to the workspace, in order, for as long as it has room."""

    shortest_chunk: int
    heads: Tensor  # [2, kv_heads, positions, padded_dim]: keys, then values
    window: int
    tile: AttentionTile

    @property
    def num_tiles(self) -> int:
        return self.heads.shape[2] // STAGED_KEYS.value


class Tiles(NamedTuple):
    """Each tensor is [sequences]: the number of tiles up to the end of that sequence's."""

    paged_ends: Tensor  # rows of the chunks that are not staged
    long_ends: Tensor  # rows of those that are
    staged_ends: Tensor  # their positions in the workspace
    max_paged: int
    max_long: int


@triton.jit
def first_visible(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def last_visible(position: tl.tensor, visible_ends: tl.tensor) -> tl.tensor:
    """`visible_ends` is by position, from `ends_by_position`."""
    return position if visible_ends is None else tl.load(visible_ends + position) - 1


@triton.jit
def ends_by_position(
    visible_ends: tl.tensor, sequence: tl.tensor, chunk_starts: tl.tensor, lengths: tl.tensor
) -> tl.tensor:
    """Where the entry of the sequence's position 0 would lie."""
    return visible_ends + (tl.load(chunk_starts + sequence + 1) - tl.load(lengths + sequence))


@triton.jit
def first_staged(num_computed: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return first_visible(num_computed, WINDOW) // STAGED_KEYS * STAGED_KEYS


@triton.jit(do_not_specialize=[*BATCH_PARTS, "num_sequences", "shortest", "shortest_long", "room"])
def count_tiles_kernel(
    chunk_starts: tl.tensor, lengths: tl.tensor, ends: tl.tensor, num_sequences: int, shortest: int, shortest_long: int,
    room: int, ROWS_PER_TOKEN: tl.constexpr, ROWS: tl.constexpr, LONG_ROWS: tl.constexpr, WINDOW: tl.constexpr,
    ISA: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(ISA)
    num_paged, num_long, num_staged, num_wanted = 0, 0, 0, 0
    for first in range(0, num_sequences, SEQUENCES):
        sequences = first + tl.arange(0, SEQUENCES)
        exists = sequences < num_sequences
        start = tl.load(chunk_starts + sequences, exists, other=0)
        size = tl.load(chunk_starts + sequences + 1, exists, other=0) - start
        length = tl.load(lengths + sequences, exists, other=0)
        wanted = tl.cdiv(length - first_staged(length - size, WINDOW), STAGED_KEYS)
        wanted = tl.where((size >= shortest_long) & (wanted <= room), wanted, 0)
        is_long = (wanted > 0) & (num_wanted + tl.cumsum(wanted, 0) <= room)
        paged = tl.where(is_long | (size < shortest), 0, tl.cdiv(size * ROWS_PER_TOKEN, ROWS))
        long = tl.where(is_long, tl.cdiv(size * ROWS_PER_TOKEN, LONG_ROWS), 0)
        staged = tl.where(is_long, wanted, 0)
        tl.store(ends + sequences, num_paged + tl.cumsum(paged, 0), exists)
        tl.store(ends + num_sequences + sequences, num_long + tl.cumsum(long, 0), exists)
        tl.store(ends + 2 * num_sequences + sequences, num_staged + tl.cumsum(staged, 0), exists)
        num_paged += tl.sum(paged)
        num_long += tl.sum(long)
        num_staged += tl.sum(staged)
        num_wanted += tl.sum(wanted)


def count_tiles(
    batch: Batch, rows_per_token: int, rows: int, shortest_chunk: int, isa: Isa, staging: Staging | None = None
) -> Tiles:
    """A chunk with fewer tokens than `shortest_chunk` gets no tile."""
    num_tokens, num_sequences = len(batch.slots), len(batch.lengths)
    shortest_long = max(staging.shortest_chunk, shortest_chunk) if staging else num_tokens + 1
    room, long_rows, window = (staging.num_tiles, staging.tile.rows, staging.window) if staging else (0, rows, 0)
    ends = batch.lengths.new_empty(3, num_sequences)
    count_tiles_kernel[(1,)](
        batch.chunk_starts, batch.lengths, ends, num_sequences, shortest_chunk, shortest_long, room, rows_per_token,
        rows, long_rows, window, **chained_options(isa, stages=1),
    )  # fmt: skip

    def max_tiles(rows: int, shortest: int) -> int:
        return num_tokens * rows_per_token // rows + min(num_sequences, num_tokens // shortest)

    return Tiles(ends[0], ends[1], ends[2], max_tiles(rows, shortest_chunk), max_tiles(long_rows, shortest_long))


@triton.jit
def owner_of(tile: tl.tensor, tile_ends: tl.tensor, num_sequences: tl.tensor) -> tl.tuple:
    """The tile's sequence, and which of its tiles this is. Past the last tile, the sequence is `num_sequences`."""
    sequence, first_tile = 0, 0
    for first in range(0, num_sequences, SEQUENCES):
        sequences = first + tl.arange(0, SEQUENCES)
        ends = tl.load(tile_ends + sequences, sequences < num_sequences, other=2**31 - 1)
        sequence += tl.sum((ends <= tile).to(tl.int32))
        first_tile = tl.maximum(first_tile, tl.max(tl.where(ends <= tile, ends, 0)))
    return sequence, tile - first_tile


@triton.jit
def locate_rows(
    tile: tl.tensor, tile_ends: tl.tensor, num_sequences: tl.tensor, chunk_starts: tl.tensor, lengths: tl.tensor,
    kv_head: tl.tensor, H: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of queries: its sequence; each row's head, position and whether it exists; the first and last position."""
    sequence, index = owner_of(tile, tile_ends, num_sequences)
    start = tl.load(chunk_starts + sequence)
    size = tl.load(chunk_starts + sequence + 1) - start
    num_computed = tl.load(lengths + sequence) - size
    first_row = (tl.cdiv(size * H.queries_per_key, ROWS) - 1 - index) * ROWS  # the rows with the most keys start first
    rows = first_row + tl.arange(0, ROWS)
    token = tl.minimum(rows // H.queries_per_key, size - 1)
    head = ((start + token).to(tl.int64) * H.num_kv_heads + kv_head) * H.queries_per_key + rows % H.queries_per_key
    first = num_computed + first_row // H.queries_per_key
    last = num_computed + tl.minimum((first_row + ROWS - 1) // H.queries_per_key, size - 1)
    return sequence, head, num_computed + token, rows < size * H.queries_per_key, first, last
