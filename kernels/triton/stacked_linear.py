"""The GEMM with one matrix out of a stack from `pack_experts`: an MoE's expert, or one head's projection in MLA."""

import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.linear import add_eight_bit_product
from nybble.kernels.triton.packing import TritonWeight
from nybble.kernels.triton.primitives import await_inputs, chained_options, dot, finish_dot
from nybble.kernels.triton.rotation import rotate_outputs
from nybble.kernels.triton.tiles import LinearTile
from nybble.kernels.triton.unpacking import unpack_k_tile


@triton.jit
def multiply_stacked(
    x: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor, x_stride: int, words: tl.tensor, groups: tl.tensor,
    factors: tl.tensor, output_scales: tl.tensor, bias: tl.tensor, index: tl.tensor, outputs: tl.tensor,
    W: tl.constexpr, OUTPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, tokens] in float32. The tokens and the matrix's index are int64."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    GROUP_STEP: tl.constexpr = 0 if W.scale_per_row else W.num_group_words * W.num_rows
    MATRIX_GROUPS: tl.constexpr = W.num_k_tiles * GROUP_STEP + W.num_super_blocks * W.num_rows
    columns = tl.arange(0, W.tile_k)[:, None]
    row = outputs if W.num_rows % OUTPUTS == 0 else outputs % W.num_rows
    inputs = x + tokens[None, :] * x_stride + columns
    rows = words + (index * (W.num_k_tiles * W.num_rows) + row) * W.num_words
    if groups is not None:
        groups += index * (W.num_rows if W.scale_per_row else MATRIX_GROUPS) + row
    acc = tl.zeros((OUTPUTS, tokens.shape[0]), tl.int32 if DTYPE.is_int8() and W.scale_per_row else tl.float32)
    for k_tile in range(W.num_k_tiles):
        if W.width % W.tile_k == 0:
            values = tl.load(inputs)
        else:
            values = tl.load(inputs, mask=k_tile * W.tile_k + columns < W.width, other=0.0)
        if x_scales is not None:
            acc = add_eight_bit_product(acc, rows, groups, values, W)
        else:
            weights = unpack_k_tile(rows, groups, k_tile, W, DTYPE, not W.scale_per_row)
            acc = finish_dot(dot(weights, values, acc, W.ptx), W.ptx)
        inputs += W.tile_k
        rows += W.num_rows * W.num_words
        if groups is not None:
            groups += GROUP_STEP
    result = acc.to(tl.float32)
    if factors is not None:
        result *= tl.load(factors + index * W.num_rows + row)[:, None]
    if output_scales is not None:
        result = rotate_outputs(result, output_scales + index * W.num_rows + row, DTYPE)
    if x_scales is not None:
        result *= tl.load(x_scales + tokens)[None, :]
    if bias is not None:
        result += tl.load(bias + index * W.num_rows + row)[:, None]
    return result


@triton.jit(do_not_specialize=["num_tokens"])
def heads_kernel(
    x: tl.tensor, words: tl.tensor, groups: tl.tensor, factors: tl.tensor, bias: tl.tensor, out: tl.tensor,
    num_tokens: int, x_stride: int, head_stride: int, W: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a tile of one head's outputs by tokens. `out` is [tokens, heads, outputs]."""
    await_inputs(ISA)
    outputs, head = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    token = tl.minimum(tokens, num_tokens - 1).to(tl.int64)
    x += head * head_stride
    result = multiply_stacked(x, None, token, x_stride, words, groups, factors, None, bias, head, outputs, W, OUTPUTS)
    out += (token * tl.num_programs(1) + head)[None, :] * W.num_rows + outputs[:, None]
    tl.store(out, result, (tokens[None, :] < num_tokens) & (outputs[:, None] < W.num_rows))


def linear_heads(x: Tensor, weights: TritonWeight, tile: LinearTile, isa: Isa) -> Tensor:
    """The sums are short, so a W8A8 weight would gain nothing from 8-bit inputs, and takes floats."""
    (num_tokens, num_heads, _), layout, order = x.shape, weights.layout, weights.column_order
    if layout.kind == "trellis":
        raise ValueError("MLA's matrices for each head cannot be trellis weights.")
    if order is not None:
        x = x.gather(2, order.clamp_min(0).long().expand(num_tokens, -1, -1)).masked_fill(order < 0, 0)
    out = x.new_empty(num_tokens, num_heads, layout.num_rows)
    heads_kernel[-(-layout.num_rows // tile.outputs), num_heads, -(-num_tokens // tile.tokens)](
        x, weights.words, weights.groups, weights.factors, weights.bias, out, num_tokens, x.stride(0), x.stride(1),
        layout, tile.tokens, tile.outputs, **chained_options(isa, tile.warps, tile.stages),
    )  # fmt: skip
    return out
