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


class Sizes(NamedTuple):
    """Kernels take it as one compile-time constant."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    num_channels: int
    padded_key_dim: int  # a power of two, and enough for a dot


def sizes_of(spec: StateSpec) -> Sizes:
    padded_key_dim = max(triton.next_power_of_2(spec.key_dim), 16)
    return Sizes(**vars(spec), num_channels=spec.num_channels, padded_key_dim=padded_key_dim)


@triton.jit
def chunk_of(sequence: tl.tensor, chunk_starts: tl.tensor, lengths: tl.tensor, states: tl.tensor) -> tl.tuple:
    """Its first token, its end, its state, and how many tokens came before it."""
    start, end = tl.load(chunk_starts + sequence), tl.load(chunk_starts + sequence + 1)
    return start, end, tl.load(states + sequence).to(tl.int64), tl.load(lengths + sequence) - (end - start)


@triton.jit
def _inputs_at(
    offsets: tl.tensor, inside: tl.tensor, src: tl.tensor, history: tl.tensor, num_past: tl.tensor, stride: int,
    split_stride: int, SPLITS: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """At these offsets from the chunk's first token. Those before it are in the state."""
    own = load_sum(src + offsets.to(tl.int64) * stride, inside & (offsets >= 0), split_stride, SPLITS)
    is_past = inside & (offsets < 0) & (offsets >= -num_past)
    return own + tl.load(history + (S.conv_width + offsets) * S.num_channels, is_past, other=0.0)


@triton.jit(do_not_specialize=[*BATCH_PARTS, "num_sequences"])
def conv_kernel(
    src: tl.tensor, weights: tl.tensor, bias: tl.tensor, recent: tl.tensor, chunk_starts: tl.tensor, lengths: tl.tensor,
    states: tl.tensor, tile_ends: tl.tensor, mixed: tl.tensor, num_sequences: int, stride: int, split_stride: int,
    SPLITS: tl.constexpr, S: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
    ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some tokens by some channels. Only a chunk's first tile reads the state, so that one renews it."""
    await_inputs(ISA)
    sequence, tile = tl.program_id(0), tl.full((), 0, tl.int32)
    if tile_ends is not None:
        sequence, tile = owner_of(tl.program_id(0), tile_ends, num_sequences)
    if sequence >= num_sequences:
        return
    start, end, state, num_past = chunk_of(sequence, chunk_starts, lengths, states)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    offsets = tile * ROWS + tl.arange(0, ROWS)[:, None]
    src += start.to(tl.int64) * stride + channels
    history, exists = recent + state * (S.conv_width * S.num_channels) + channels, channels < S.num_channels
    total, inside = tl.zeros((ROWS, CHANNELS), tl.float32), exists & (offsets < end - start)
    WIDTH: tl.constexpr = S.conv_width  # Triton 3.6 does not take a field for a constant
    for row in tl.static_range(WIDTH):
        x = _inputs_at(offsets + row + 1 - WIDTH, inside, src, history, num_past, stride, split_stride, SPLITS, S)
        total += x * tl.load(weights + row * S.num_channels + channels, exists, other=0.0)
    if bias is not None:
        total += tl.load(bias + channels, exists, other=0.0)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(mixed + (start + offsets).to(tl.int64) * S.num_channels + channels, total, inside)
    if tile == 0:
        inside = exists & (offsets < S.conv_width)
        last = offsets + end - start - S.conv_width
        x = _inputs_at(last, inside, src, history, num_past, stride, split_stride, SPLITS, S)
        tl.debug_barrier()
        tl.store(history + offsets * S.num_channels, x, inside)


def convolve(
    x: Tensor, conv: Tensor, bias: Tensor | None, state: LayerState, batch: Batch, dtype: torch.dtype, isa: Isa,
    has_silu: bool = False,
) -> Tensor:  # fmt: skip
    spec, num_sequences = state.spec, len(batch.lengths)
    mixed = x.new_empty(x.shape[-2], spec.num_channels, dtype=dtype)
    rows = triton.next_power_of_2(max(spec.conv_width, 16 if batch.longest_chunk > 1 else 1))
    tiles = count_tiles(batch, 1, rows, 1, isa) if batch.longest_chunk > 1 else None
    conv_kernel[tiles.max_paged if tiles else num_sequences, -(-spec.num_channels // CONV_CHANNELS)](
        x, conv, bias, state.recent, batch.chunk_starts, batch.lengths, batch.states,
        tiles.paged_ends if tiles else None, mixed, num_sequences, *strides_of(x), sizes_of(spec), has_silu, rows,
        CONV_CHANNELS, **chained_options(isa),
    )  # fmt: skip
    return mixed


@triton.jit
def load_matrix(
    matrices: tl.tensor, state: tl.tensor, num_past: tl.tensor, rows: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """These rows of the program's head, or zeros for a first chunk. Then their pointers and mask, to store them."""
    values, dims = tl.program_id(1) * S.value_dim + rows, tl.arange(0, S.padded_key_dim)[None, :]
    matrices += (state * (S.num_value_heads * S.value_dim) + values)[:, None] * S.key_dim + dims
    inside = (rows[:, None] < S.value_dim) & (dims < S.key_dim)
    return tl.load(matrices, inside & (dims < tl.where(num_past > 0, S.key_dim, 0)), other=0.0), matrices, inside


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Far from zero, log(1 + exp(x)) overflows on one side and loses its digits on the other."""
    return tl.where(x > 20.0, x, tl.where(x < -8.0, tl.exp(x), tl.log(1.0 + tl.exp(x))))
