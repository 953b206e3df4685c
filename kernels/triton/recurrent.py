"""What the recurrent layers share: the convolution over a sequence's last inputs, and the tiles of its state.

A program of a recurrence holds some rows of one head's matrix in registers, from a chunk's first token to its last.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.backend import Batch
from nybble.kernels.operands import LayerState, StateSpec
from nybble.kernels.triton.chunks import BATCH_PARTS, count_tiles, owner_of
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.fusion import load_sum, strides_of
from nybble.kernels.triton.primitives import await_inputs, chained_options

CONV_CHANNELS, STATE_ROWS = 128, 32
CHUNK_PARTS = (*BATCH_PARTS, "chunk_sizes", "num_drafts")


class Sizes(NamedTuple):
    """Kernels take it as one compile-time constant."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    max_drafts: int
    num_channels: int
    num_recent: int
    num_updates: int
    update_width: int
    padded_key_dim: int  # a power of two, and enough for a dot


def sizes_of(spec: StateSpec) -> Sizes:
    padded_key_dim = max(triton.next_power_of_2(spec.key_dim), 16)
    return Sizes._make([*(getattr(spec, name) for name in Sizes._fields[:-1]), padded_key_dim])


def chunks_of(batch: Batch) -> tuple[Tensor | None, ...]:
    """The arguments of `chunk_of`."""
    drafts = (batch.drafts.chunk_sizes, batch.drafts.counts) if batch.drafts else (None, None)
    return batch.chunk_starts, batch.lengths, batch.states, *drafts


def updates_of(state: LayerState) -> tuple[Tensor | None, Tensor | None]:
    return (state.updates, state.num_applied) if state.spec.num_updates else (None, None)


@triton.jit
def chunk_of(
    sequence: tl.tensor, chunk_starts: tl.tensor, lengths: tl.tensor, states: tl.tensor, chunk_sizes: tl.tensor,
    num_drafts: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Its first token, its first drafted one or else its end, its end, its state, and the tokens before it."""
    start, end = tl.load(chunk_starts + sequence), tl.load(chunk_starts + sequence + 1)
    first_draft, num_past = end, tl.load(lengths + sequence) - (end - start)
    if chunk_sizes is not None:
        end = start + tl.load(chunk_sizes + sequence)
        first_draft = end - tl.load(num_drafts + sequence)
    return start, first_draft, end, tl.load(states + sequence).to(tl.int64), num_past


@triton.jit
def _inputs_at(
    offsets: tl.tensor, inside: tl.tensor, src: tl.tensor, history: tl.tensor, num_past: tl.tensor, stride: int,
    split_stride: int, SPLITS: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """At these offsets from the chunk's first token. Those before it are in the state."""
    own = load_sum(src + offsets.to(tl.int64) * stride, inside & (offsets >= 0), split_stride, SPLITS)
    is_past = inside & (offsets < 0) & (offsets >= -num_past)
    return own + tl.load(history + (num_past + offsets) % S.num_recent * S.num_channels, is_past, other=0.0)


@triton.jit(do_not_specialize=[*CHUNK_PARTS, "num_sequences"])
def conv_kernel(
    src: tl.tensor, weights: tl.tensor, bias: tl.tensor, recent: tl.tensor, num_applied: tl.tensor,
    chunk_starts: tl.tensor, lengths: tl.tensor, states: tl.tensor, chunk_sizes: tl.tensor, num_drafts: tl.tensor,
    tile_ends: tl.tensor, mixed: tl.tensor, num_sequences: int, stride: int, split_stride: int, SPLITS: tl.constexpr,
    S: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some channels of a tile of tokens, or without `tile_ends` of a whole chunk.

    Only a chunk's first tile reads the state, so that one renews it.
    """
    await_inputs(ISA)
    sequence, tile = tl.program_id(0), tl.full((), 0, tl.int32)
    if tile_ends is not None:
        sequence, tile = owner_of(tl.program_id(0), tile_ends, num_sequences)
    if sequence >= num_sequences:
        return
    chunk = chunk_of(sequence, chunk_starts, lengths, states, chunk_sizes, num_drafts)
    start, first_draft, end, state, num_past = chunk
    channels, size = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], end - start
    src += start.to(tl.int64) * stride + channels
    history, exists = recent + state * (S.num_recent * S.num_channels) + channels, channels < S.num_channels
    WIDTH: tl.constexpr = S.conv_width  # Triton 3.6 does not take a field for a constant
    for index in range(tl.cdiv(size, ROWS) if tile_ends is None and chunk_sizes is not None else 1):
        offsets = (tile + index) * ROWS + tl.arange(0, ROWS)[:, None]
        total, inside = tl.zeros((ROWS, CHANNELS), tl.float32), exists & (offsets < size)
        for row in tl.static_range(WIDTH):
            x = _inputs_at(offsets + row + 1 - WIDTH, inside, src, history, num_past, stride, split_stride, SPLITS, S)
            total += x * tl.load(weights + row * S.num_channels + channels, exists, other=0.0)
        if bias is not None:
            total += tl.load(bias + channels, exists, other=0.0)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(mixed + (start + offsets).to(tl.int64) * S.num_channels + channels, total, inside)
    if (tile == 0) & (size > 0):
        tl.debug_barrier()
        for first in range(tl.maximum(size - S.num_recent, 0), size, ROWS):
            last = first + tl.arange(0, ROWS)[:, None]
            is_own = exists & (last < size)
            own = load_sum(src + last.to(tl.int64) * stride, is_own, split_stride, SPLITS)
            tl.store(history + (num_past + last) % S.num_recent * S.num_channels, own, is_own)
        if num_applied is not None:
            before, is_writer = tl.load(num_applied + 2 * state + 1), tl.program_id(1) == 0
            tl.store(num_applied + 2 * state, before, is_writer)
            tl.store(num_applied + 2 * state + 1, num_past + first_draft - start, is_writer & (first_draft > start))


def convolve(
    x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch, dtype: torch.dtype, isa: Isa,
    has_silu: bool = False,
) -> Tensor:  # fmt: skip
    spec, num_sequences = state.spec, len(batch.lengths)
    assert spec.max_drafts or not batch.drafts, "this state cannot take a draft back"
    mixed = x.new_empty(x.shape[-2], spec.num_channels, dtype=dtype)
    rows = triton.next_power_of_2(max(spec.conv_width, 16 if batch.longest_chunk > 1 else 1))
    tiles = count_tiles(batch, 1, rows, 1, isa) if batch.longest_chunk > 1 else None
    conv_kernel[tiles.max_paged if tiles else num_sequences, -(-spec.num_channels // CONV_CHANNELS)](
        x, conv, bias, state.recent, updates_of(state)[1], *chunks_of(batch), tiles.paged_ends if tiles else None,
        mixed, num_sequences, *strides_of(x), sizes_of(spec), has_silu, rows, CONV_CHANNELS,
        **chained_options(isa, stages=1),
    )  # fmt: skip
    return mixed


@triton.jit
def is_for_kernel(chunk: tl.tuple, splits_prompts: tl.tensor, CHUNKED: tl.constexpr) -> tl.tensor:
    """Where two kernels share a step, the chunked one takes the prompts, and the recurrent one decodes and drafts."""
    start, first_draft, end, _, _ = chunk
    is_prompt = (end - start > 1) & (first_draft == end) & (splits_prompts != 0)
    return is_prompt if CHUNKED else (end > start) & ~is_prompt


@triton.jit
def apply_update(matrix: tl.tensor, update: tl.tuple) -> tl.tensor:
    """The compiler has no choice of which product to fuse, so a draft's update gives the same bits both times."""
    key, steps, kept = update
    return tl.fma(steps, key, matrix * kept)


@triton.jit
def _update_at(
    updates: tl.tensor, state: tl.tensor, position: tl.tensor, rows: tl.tensor, S: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """Pointers to the program's parts of a drafted token's update."""
    KEY_WIDTH: tl.constexpr = S.num_key_heads * S.key_dim
    head, dims = tl.program_id(1), tl.arange(0, S.padded_key_dim)[None, :]
    updates += (state * S.num_updates + position % S.num_updates) * S.update_width
    key = updates + head // (S.num_value_heads // S.num_key_heads) * S.key_dim + dims
    kept = updates + (KEY_WIDTH + S.num_value_heads * S.value_dim) + head + tl.arange(0, 1)[:, None]
    return key, updates + KEY_WIDTH + head * S.value_dim + rows[:, None], kept


@triton.jit
def load_matrix(
    matrices: tl.tensor, updates: tl.tensor, num_applied: tl.tensor, chunk: tl.tuple, rows: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """These rows of the program's head, as they are before the chunk. Then their pointers and mask, to store them."""
    _, _, _, state, num_past = chunk
    values, dims = tl.program_id(1) * S.value_dim + rows, tl.arange(0, S.padded_key_dim)[None, :]
    matrices += (state * (S.num_value_heads * S.value_dim) + values)[:, None] * S.key_dim + dims
    inside = (rows[:, None] < S.value_dim) & (dims < S.key_dim)
    matrix = tl.load(matrices, inside & (dims < tl.where(num_past > 0, S.key_dim, 0)), other=0.0)
    if updates is not None:
        oldest = tl.maximum(num_past - S.max_drafts, 0)  # a state that was never written may hold any count
        for position in range(tl.maximum(tl.load(num_applied + 2 * state), oldest), num_past):
            keys, all_steps, kept = _update_at(updates, state, position, rows, S)
            key = tl.load(keys, dims < S.key_dim, other=0.0)
            steps = tl.load(all_steps, rows[:, None] < S.value_dim, other=0.0)
            matrix = apply_update(matrix, (key, steps, tl.load(kept)))
    return matrix, matrices, inside


@triton.jit
def store_update(
    updates: tl.tensor, update: tl.tuple, token: tl.tensor, chunk: tl.tuple, rows: tl.tensor, S: tl.constexpr
) -> None:
    """Of a drafted token. One of the programs that share a part stores it."""
    start, _, _, state, num_past = chunk
    key, steps, kept = _update_at(updates, state, num_past + token - start, rows, S)
    starts_head = tl.program_id(2) == 0
    starts_key = starts_head & (tl.program_id(1) % (S.num_value_heads // S.num_key_heads) == 0)
    tl.store(key, update[0], tl.arange(0, S.padded_key_dim)[None, :] < tl.where(starts_key, S.key_dim, 0))
    tl.store(steps, update[1], rows[:, None] < S.value_dim)
    if starts_head:
        tl.store(kept, update[2])


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Far from zero, log(1 + exp(x)) overflows on one side and loses its digits on the other."""
    return tl.where(x > 20.0, x, tl.where(x < -8.0, tl.exp(x), tl.log(1.0 + tl.exp(x))))
