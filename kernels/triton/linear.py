"""The fused dequant-GEMM. It computes W @ x.T, because Hopper takes only a dot's first operand from registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.fusion import GemmInput, sum_splits
from nybble.kernels.triton.packing import TritonWeight
from nybble.kernels.triton.primitives import await_inputs, chained_options, dot, finish_dot
from nybble.kernels.triton.rotation import rotate_outputs
from nybble.kernels.triton.tiles import LinearTile
from nybble.kernels.triton.unpacking import load_scales, unpack_k_tile


@triton.jit
def add_eight_bit_product(
    acc: tl.tensor, rows: tl.tensor, groups: tl.tensor, x: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    codes = tl.load(rows[:, None] + tl.arange(0, W.tile_k)[None, :])
    if not W.scale_per_row:
        acc += tl.dot(codes, x).to(tl.float32) * load_scales(groups)[:, None]
    elif W.kind == "fp8":
        # Hopper's FP8 accumulator is narrower than float32, and by default is never emptied into one.
        acc = tl.dot(codes, x, acc, max_num_imprecise_acc=W.tile_k)
    else:
        acc = tl.dot(codes, x, acc, out_dtype=tl.int32)
    return acc


@triton.jit(do_not_specialize=["num_tokens"])
def linear_kernel(
    x: tl.tensor, x_scales: tl.tensor, words: tl.tensor, groups: tl.tensor, factors: tl.tensor,
    output_scales: tl.tensor, bias: tl.tensor, out: tl.tensor, num_tokens: int, x_stride: int, out_stride: int,
    W: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, SCALE_FIRST: tl.constexpr,
    ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a tile of tokens by outputs, over one split of the K-tiles. `out` is [splits * tokens, outputs]."""
    await_inputs(ISA)
    if x_scales is not None and W.kind == "fp8":
        x, words = x.to(tl.pointer_type(tl.float8e4nv)), words.to(tl.pointer_type(tl.float8e4nv))
    DTYPE: tl.constexpr = x.dtype.element_ty
    K_TILES: tl.constexpr = (W.num_k_tiles + SPLITS - 1) // SPLITS
    GROUP_STEP: tl.constexpr = 0 if W.scale_per_row else W.num_group_words * W.num_rows
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split, columns = tl.program_id(2), tl.arange(0, W.tile_k)[:, None]
    first = split * K_TILES
    # Past either edge the tile reads other tokens and rows again, so the loop needs no masks for them.
    token = tl.minimum(tokens, num_tokens - 1).to(tl.int64)
    row = outputs if W.num_rows % OUTPUTS == 0 else outputs % W.num_rows
    x += token[None, :] * x_stride + first * W.tile_k + columns
    rows = words + (first.to(tl.int64) * W.num_rows + row) * W.num_words
    if groups is not None:
        groups += first.to(tl.int64) * GROUP_STEP + row

    acc = tl.zeros((OUTPUTS, TOKENS), tl.int32 if DTYPE.is_int8() and W.scale_per_row else tl.float32)
    for k_tile in range(K_TILES if W.num_k_tiles % SPLITS == 0 else tl.minimum(K_TILES, W.num_k_tiles - first)):
        if W.width % W.tile_k == 0:
            inputs = tl.load(x)
        else:
            inputs = tl.load(x, mask=(first + k_tile) * W.tile_k + columns < W.width, other=0.0)
        if x_scales is not None:
            acc = add_eight_bit_product(acc, rows, groups, inputs, W)
        elif SCALE_FIRST or groups is None or W.zero_point == "offset":
            weights = unpack_k_tile(rows, groups, first + k_tile, W, DTYPE, not W.scale_per_row)
            acc = finish_dot(dot(weights, inputs, acc, W.ptx), W.ptx)
        else:
            weights = unpack_k_tile(rows, groups, first + k_tile, W, DTYPE, False)
            acc += dot(weights, inputs, None, W.ptx) * load_scales(groups)[:, None]
        x += W.tile_k
        rows += W.num_rows * W.num_words
        if groups is not None:
            groups += GROUP_STEP

    result = acc.to(tl.float32)
    if factors is not None:
        result *= tl.load(factors + row)[:, None]
    if output_scales is not None:
        result = rotate_outputs(result, output_scales + row, DTYPE)
    if x_scales is not None:
        result *= tl.load(x_scales + token)[None, :]
    if bias is not None:
        result += tl.where(split == 0, tl.load(bias + row), 0.0)[:, None]
    out += (split * num_tokens + tokens).to(tl.int64)[None, :] * out_stride + outputs[:, None]
    tl.store(out, result, mask=(tokens[None, :] < num_tokens) & (outputs[:, None] < W.num_rows))


def linear(
    inputs: GemmInput, weight: TritonWeight, out: Tensor | None, tile: LinearTile, dtype: torch.dtype, isa: Isa
) -> Tensor:
    """x @ W.T + bias. With no `out`, the splits' sums are left apart. Each row must be contiguous."""
    x, num_tokens, num_outputs = inputs.values, len(inputs.values), weight.layout.num_rows
    if tile.splits > 1:
        sums = x.new_empty(tile.splits, num_tokens, num_outputs, dtype=torch.float32)
    else:
        sums = x.new_empty(num_tokens, num_outputs, dtype=dtype) if out is None else out
    linear_kernel[-(-num_tokens // tile.tokens), -(-num_outputs // tile.outputs), tile.splits](
        x, inputs.scales, weight.words, weight.groups, weight.factors, weight.output_scales, weight.bias, sums,
        num_tokens, x.stride(0), sums.stride(-2), weight.layout, tile.tokens, tile.outputs, tile.splits,
        tile.scale_first, **chained_options(isa, tile.warps, tile.stages),
    )  # fmt: skip
    if out is None:
        return sums
    if tile.splits > 1:
        sum_splits(sums, out)
    return out
