"""What some weights need done to their inputs first, so that the GEMM's own loads stay wide and contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.triton.eight_bit import encode_rows
from nybble.kernels.triton.tiles import launch_options, row_warps

REORDER_COLUMNS = 1024


@triton.jit
def reorder_columns_kernel(
    x: tl.tensor, order: tl.tensor, out: tl.tensor, x_stride: int, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sources = tl.load(order + columns, columns < WIDTH, other=-1)
    values = tl.load(x + token * x_stride + sources, sources >= 0, other=0.0)
    tl.store(out + token * WIDTH + columns, values, columns < WIDTH)


def reorder_columns(x: Tensor, order: Tensor) -> Tensor:
    """x[:, order], with zeros where the order is -1."""
    num_tokens, width = len(x), len(order)
    out = x.new_empty(num_tokens, width)
    reorder_columns_kernel[num_tokens, -(-width // REORDER_COLUMNS)](
        x, order, out, x.stride(0), width, REORDER_COLUMNS, **launch_options()
    )
    return out


@triton.jit
def round_to_eight_bits_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, x_stride: int, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + token[:, None] * x_stride + columns, columns < WIDTH, other=0.0).to(tl.float32)
    rounded, scale = encode_rows(values, codes.dtype.element_ty == tl.uint8)
    tl.store(codes + token[:, None] * WIDTH + columns, rounded, columns < WIDTH)
    tl.store(scales + token, scale)


def round_to_eight_bits(x: Tensor, fp8: bool) -> tuple[Tensor, Tensor]:
    """E4M3 bytes or INT8, and a float32 scale for each token."""
    num_tokens, width = x.shape
    codes = x.new_empty(x.shape, dtype=torch.uint8 if fp8 else torch.int8)
    scales = x.new_empty(num_tokens, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    round_to_eight_bits_kernel[(num_tokens,)](
        x, codes, scales, x.stride(0), width, columns, **launch_options(row_warps(columns))
    )
    return codes, scales
