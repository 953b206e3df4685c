"""The norm with its residual, and the gated activation. Both compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.triton.card import Isa
from nybble.kernels.triton.handoff import Form, Inputs, load_sum, source_columns, store_inputs, strides_of
from nybble.kernels.triton.launch import await_inputs, chained_options
from nybble.kernels.triton.tiles import row_warps


@triton.jit
def add_norm_kernel(
    x: tl.tensor, residual: tl.tensor, gain: tl.tensor, order: tl.tensor, out: tl.tuple, residual_stride: int,
    eps: float, stride: int, split_stride: int, SPLITS: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, ADD: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(ISA)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    sources, inside = source_columns(order, columns, OUT_WIDTH)
    residual += token * residual_stride + sources
    total = load_sum(x + token * stride + sources, inside, split_stride, SPLITS)
    if ADD:
        total += tl.load(residual, inside, other=0.0)
    tl.store(residual, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    store_inputs(normed * tl.load(gain + sources, inside, other=0.0), out, token, columns, OUT_WIDTH)


def add_norm(
    x: Tensor, residual: Tensor | None, gain: Tensor, eps: float, form: Form, dtype: torch.dtype, isa: Isa
) -> tuple[Tensor | Inputs, Tensor]:
    num_tokens, width = x.shape[-2:]
    total = x.new_empty(num_tokens, width, dtype=torch.float32) if residual is None else residual
    out = form.empty(x, num_tokens, width, dtype)
    columns = triton.next_power_of_2(out_width := out.values.shape[1])
    add_norm_kernel[(num_tokens,)](
        x, total, gain, form.order, (*out,), total.stride(0), eps, *strides_of(x), width, out_width, columns,
        residual is not None, **chained_options(isa, row_warps(columns)),
    )  # fmt: skip
    return form.finished(out), total


@triton.jit
def gated_silu_kernel(
    gate_up: tl.tensor, order: tl.tensor, out: tl.tuple, stride: int, split_stride: int, SPLITS: tl.constexpr,
    WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(ISA)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sources, inside = source_columns(order, columns, OUT_WIDTH)
    gate_up += token * stride + sources
    gate, up = load_sum(gate_up, inside, split_stride, SPLITS), load_sum(gate_up + WIDTH, inside, split_stride, SPLITS)
    store_inputs(gate * tl.sigmoid(gate) * up, out, token, columns, OUT_WIDTH)


def gated_silu(gate_up: Tensor, form: Form, dtype: torch.dtype, isa: Isa) -> Tensor | Inputs:
    num_tokens, width = gate_up.shape[-2], gate_up.shape[-1] // 2
    out = form.empty(gate_up, num_tokens, width, dtype)
    columns = form.program_columns(out_width := out.values.shape[1])
    gated_silu_kernel[num_tokens, -(-out_width // columns)](
        gate_up, form.order, (*out,), *strides_of(gate_up), width, out_width, columns,
        **chained_options(isa, row_warps(columns)),
    )  # fmt: skip
    return form.finished(out)
