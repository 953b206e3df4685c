"""The norm with its residual, and the gated activation. Both compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.triton.tiles import launch_options, row_warps

SILU_COLUMNS = 1024


@triton.jit
def add_norm_kernel(
    x: tl.tensor, residual: tl.tensor, gain: tl.tensor, out: tl.tensor, x_stride: int, residual_stride: int, eps: float,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    residual += token * residual_stride + columns
    total = tl.load(x + token * x_stride + columns, inside, other=0.0).to(tl.float32)
    if ADD:
        total += tl.load(residual, inside, other=0.0)
    tl.store(residual, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out + token * WIDTH + columns, normed * tl.load(gain + columns, inside, other=0.0), inside)


def add_norm(x: Tensor, residual: Tensor | None, gain: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    num_tokens, width = x.shape
    total = x.new_empty(x.shape, dtype=torch.float32) if residual is None else residual
    out, columns = x.new_empty(x.shape, dtype=dtype), triton.next_power_of_2(width)
    add_norm_kernel[(num_tokens,)](
        x, total, gain, out, x.stride(0), total.stride(0), eps, width, columns, residual is not None,
        **launch_options(row_warps(columns)),
    )  # fmt: skip
    return out, total


@triton.jit
def gated_silu_kernel(
    gate_up: tl.tensor, out: tl.tensor, stride: int, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate_up += token * stride + columns
    gate = tl.load(gate_up, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def gated_silu(gate_up: Tensor) -> Tensor:
    num_tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    gated_silu_kernel[num_tokens, -(-width // SILU_COLUMNS)](
        gate_up, out, gate_up.stride(0), width, SILU_COLUMNS, **launch_options()
    )
    return out
