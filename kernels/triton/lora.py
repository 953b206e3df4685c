"""LoRA in two launches: one multiplies by A, and the other by B and adds the result.

Tokens are not sorted by adapter. A program goes through those that its tile of tokens has, which in a prompt is one. A
tile of decodes may have many, so each of several programs takes the slots of one lane: slot % lanes.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.operands import Lora
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.fusion import load_sum
from nybble.kernels.triton.primitives import await_inputs, chained_options, dot, finish_dot, triton_dtype
from nybble.kernels.triton.tiles import lora_tile

NO_SLOT = tl.constexpr(2**31 - 1)
UNSPECIALIZED = ["ranks", "slots", "num_tokens"]


@triton.jit
def _slots_in_lane(slots: tl.tensor, tokens: tl.tensor, num_tokens: tl.tensor) -> tl.tensor:
    slot = tl.load(slots + tokens, tokens < num_tokens, other=-1)
    return tl.where((slot >= 0) & (slot % tl.num_programs(2) == tl.program_id(2)), slot, NO_SLOT)


@triton.jit
def _next_slot(own_slots: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(own_slots > slot, own_slots, NO_SLOT))


@triton.jit(do_not_specialize=UNSPECIALIZED)
def lora_down_kernel(
    x: tl.tensor, down: tl.tensor, ranks: tl.tensor, slots: tl.tensor, hidden: tl.tensor, num_tokens: int,
    x_stride: int, WIDTH: tl.constexpr, NUM_PARTS: tl.constexpr, MAX_RANK: tl.constexpr, DTYPE: tl.constexpr,
    TOKENS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some tokens by some rows of one part's A, over one split of the inputs.

    `hidden` is [splits, tokens, parts, padded rank]. It is zero from an adapter's rank to the end of that tile.
    """
    await_inputs(ISA)
    RANK_TILES: tl.constexpr = (MAX_RANK + RANKS - 1) // RANKS
    K_TILES: tl.constexpr = (WIDTH + SPLITS * COLUMNS - 1) // (SPLITS * COLUMNS)
    split, tile = tl.program_id(1) % SPLITS, tl.program_id(1) // SPLITS
    part, first_row = tile // RANK_TILES, tile % RANK_TILES * RANKS
    tokens, rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), first_row + tl.arange(0, RANKS)
    own_slots = _slots_in_lane(slots, tokens, num_tokens)
    x += tokens.to(tl.int64)[:, None] * x_stride
    hidden += ((split * num_tokens + tokens).to(tl.int64) * NUM_PARTS + part)[:, None] * (RANK_TILES * RANKS)
    slot = tl.min(own_slots)
    while slot != NO_SLOT:
        rank = tl.load(ranks + slot * NUM_PARTS + part)
        if first_row < rank:
            is_own = (own_slots == slot)[:, None]
            matrix = down + ((slot.to(tl.int64) * NUM_PARTS + part) * MAX_RANK + rows)[None, :] * WIDTH
            acc = tl.zeros((TOKENS, RANKS), tl.float32)
            for k_tile in range(K_TILES):
                columns = (split * K_TILES + k_tile) * COLUMNS + tl.arange(0, COLUMNS)
                inputs = tl.load(x + columns[None, :], is_own & (columns[None, :] < WIDTH), other=0.0)
                a = tl.load(matrix + columns[:, None], (rows[None, :] < rank) & (columns[:, None] < WIDTH), other=0.0)
                acc = finish_dot(dot(inputs.to(DTYPE), a.to(DTYPE), acc, ISA.ptx), ISA.ptx)
            tl.store(hidden + rows[None, :], acc, is_own)
        slot = _next_slot(own_slots, slot)


@triton.jit
def _locate_outputs(tile: tl.tensor, ENDS: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tuple:
    """The tile's part, its first output, and the part's end. Each part starts a new tile."""
    part, first, end = tile * 0, tile * OUTPUTS, tl.full((), ENDS[0], tl.int32)
    for index in tl.static_range(1, len(ENDS)):
        is_later = first >= end
        part += is_later.to(tl.int32)
        first = tl.where(is_later, end + (first - end) // OUTPUTS * OUTPUTS, first)
        end = tl.where(is_later, ENDS[index], end)
    return part, first, end


@triton.jit(do_not_specialize=UNSPECIALIZED)
def lora_up_kernel(
    hidden: tl.tensor, up: tl.tensor, ranks: tl.tensor, slots: tl.tensor, y: tl.tensor, num_tokens: int, y_stride: int,
    split_stride: int, ENDS: tl.constexpr, MAX_RANK: tl.constexpr, DTYPE: tl.constexpr, TOKENS: tl.constexpr,
    RANKS: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some tokens by some outputs of one part."""
    await_inputs(ISA)
    NUM_PARTS: tl.constexpr = len(ENDS)
    WIDTH: tl.constexpr = ENDS[NUM_PARTS - 1]
    PADDED_RANK: tl.constexpr = (MAX_RANK + RANKS - 1) // RANKS * RANKS
    part, first_output, end = _locate_outputs(tl.program_id(1), ENDS, OUTPUTS)
    tokens, outputs = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), first_output + tl.arange(0, OUTPUTS)[None, :]
    own_slots = _slots_in_lane(slots, tokens, num_tokens)
    hidden += (tokens.to(tl.int64) * NUM_PARTS + part)[:, None] * PADDED_RANK
    y += tokens.to(tl.int64)[:, None] * y_stride + outputs
    slot = tl.min(own_slots)
    while slot != NO_SLOT:
        rank = tl.load(ranks + slot * NUM_PARTS + part)
        if rank > 0:
            is_own = (own_slots == slot)[:, None]
            matrix = up + slot.to(tl.int64) * (MAX_RANK * WIDTH) + outputs
            acc = tl.zeros((TOKENS, OUTPUTS), tl.float32)
            for rank_tile in range(tl.cdiv(rank, RANKS)):
                rows = rank_tile * RANKS + tl.arange(0, RANKS)
                inputs = load_sum(hidden + rows[None, :], is_own, split_stride, SPLITS)
                b = tl.load(matrix + rows[:, None] * WIDTH, (rows[:, None] < rank) & (outputs < end), other=0.0)
                acc = finish_dot(dot(inputs.to(DTYPE), b.to(DTYPE), acc, ISA.ptx), ISA.ptx)
            inside = is_own & (outputs < end)
            tl.store(y, tl.load(y, inside, other=0.0) + acc, inside)
        slot = _next_slot(own_slots, slot)


def add_lora(y: Tensor, x: Tensor, lora: Lora, slots: Tensor, tile_tokens: int, isa: Isa) -> Tensor:
    """Of split-K partials, the first takes the update."""
    num_tokens, (num_slots, num_parts, max_rank, width) = len(x), lora.down.shape
    # Neither 16-bit type holds the other, and B's entries are often below float16's normal numbers.
    dtype = torch.promote_types(x.dtype, lora.down.dtype)
    dot_dtype = triton_dtype(dtype)
    tile = lora_tile(tile_tokens, max_rank, width, dtype.itemsize, isa)
    token_tiles, rank_tiles = -(-num_tokens // tile.tokens), -(-max_rank // tile.ranks)
    num_lanes = min(tile.lanes, num_slots)
    hidden_dtype = torch.float32 if tile.splits > 1 else dtype
    hidden = x.new_empty(tile.splits, num_tokens, num_parts, rank_tiles * tile.ranks, dtype=hidden_dtype)
    lora_down_kernel[token_tiles, num_parts * rank_tiles * tile.splits, num_lanes](
        x, lora.down, lora.ranks, slots, hidden, num_tokens, x.stride(0), width, num_parts, max_rank, dot_dtype,
        tile.tokens, tile.ranks, tile.columns, tile.splits, **chained_options(isa, stages=tile.stages),
    )  # fmt: skip
    output_tiles = sum(-(-(end - start) // tile.columns) for start, end in pairwise((0, *lora.part_ends)))
    lora_up_kernel[token_tiles, output_tiles, num_lanes](
        hidden, lora.up, lora.ranks, slots, y, num_tokens, y.stride(-2), hidden.stride(0), lora.part_ends, max_rank,
        dot_dtype, tile.tokens, tile.ranks, tile.columns, tile.splits, **chained_options(isa, stages=1),
    )  # fmt: skip
    return y
