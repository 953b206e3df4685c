"""Looks rows up in a weight that is packed for the GEMM, so that a tied head and embedding share one copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.triton.packing import TritonWeight
from nybble.kernels.triton.primitives import launch_options
from nybble.kernels.triton.unpacking import dequantize_k_tile
from nybble.kernels.weights import check_embedding

TOKENS = 16


@triton.jit(do_not_specialize=["token_ids", "num_tokens"])
def embed_kernel(
    token_ids: tl.tensor, words: tl.tensor, groups: tl.tensor, factors: tl.tensor,
    column_order: tl.tensor, out: tl.tensor, num_tokens: int, out_stride: int, W: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one K-tile of a few tokens."""
    tokens, k_tile = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    row = tl.load(token_ids + tokens, tokens < num_tokens, other=0)
    values = dequantize_k_tile(words, groups, factors, k_tile, row, W, out.dtype.element_ty)
    columns = k_tile * W.tile_k + tl.arange(0, W.tile_k)
    inside = columns < W.width
    if column_order is not None:
        columns = tl.load(column_order + columns, inside, other=-1)
        inside = columns >= 0
    out += tokens.to(tl.int64)[:, None] * out_stride + columns[None, :]
    tl.store(out, values, (tokens[:, None] < num_tokens) & inside[None, :])


def embed(token_ids: Tensor, weight: TritonWeight, dtype: torch.dtype) -> Tensor:
    check_embedding(weight.layout.kind)
    num_tokens, layout = len(token_ids), weight.layout
    out = token_ids.new_empty(num_tokens, layout.num_inputs, dtype=dtype)
    embed_kernel[-(-num_tokens // TOKENS), layout.num_k_tiles](
        token_ids, weight.words, weight.groups, weight.factors, weight.column_order, out, num_tokens,
        out.stride(0), layout, TOKENS, **launch_options(),
    )  # fmt: skip
    return out
