"""Sums, norms and activations. All compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.operands import Activation, Norm
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.fusion import (
    PROGRAM_COLUMNS,
    GemmInput,
    InputFormat,
    load_sum,
    source_columns,
    stack_index,
    store_inputs,
    strides_of,
)
from nybble.kernels.triton.primitives import await_inputs, chained_options, soft_capped
from nybble.kernels.triton.tiles import row_warps


@triton.jit
def _inverse_rms(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


@triton.jit
def add_norm_kernel(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, bias: tl.tensor, post_norm: tl.tensor, order: tl.tensor,
    rotation: tl.tensor, out: tl.tuple, residual_stride: int, eps: float, post_eps: float, scale: float, stride: int,
    split_stride: int, SPLITS: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr, ADD: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(ISA)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    sources, inside = source_columns(order, columns, OUT_WIDTH)
    residual += token * residual_stride + sources
    total = load_sum(x + token * stride + sources, inside, split_stride, SPLITS)
    if post_norm is not None:
        total *= _inverse_rms(total, post_eps, WIDTH) * tl.load(post_norm + sources, inside, other=0.0)
    if ADD:
        total += tl.load(residual, inside, other=0.0)
    total *= scale
    tl.store(residual, total, inside)
    if bias is not None:
        total = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    norm_weight += token % GROUPS * WIDTH
    normed = total * _inverse_rms(total, eps, WIDTH) * tl.load(norm_weight + sources, inside, other=0.0)
    if bias is not None:
        normed += tl.load(bias + sources, inside, other=0.0)
    store_inputs(normed, rotation, out, token, columns, OUT_WIDTH)


def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, input_format: InputFormat, dtype: torch.dtype, isa: Isa
) -> tuple[Tensor | GemmInput, Tensor]:
    num_tokens, width = x.shape[-2:]
    total = x.new_empty(num_tokens, width, dtype=torch.float32) if residual is None else residual
    out = input_format.empty(x, num_tokens, width, dtype)
    out_width = out.values.shape[1]
    columns = triton.next_power_of_2(out_width)
    num_groups = len(norm.weight) if norm.weight.ndim == 2 else 1
    add_norm_kernel[(num_tokens,)](
        x, total, norm.weight, norm.bias, norm.post_norm, input_format.order, input_format.rotation, (*out,),
        total.stride(0), norm.eps, norm.post_eps or norm.eps, norm.scale, *strides_of(x), width, out_width, columns,
        num_groups, residual is not None, **chained_options(isa, row_warps(columns)),
    )  # fmt: skip
    return input_format.finished(out), total


@triton.jit
def add_kernel(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, x_scale: float, y_scale: float, x_stride: int, x_split_stride: int,
    X_SPLITS: tl.constexpr, y_stride: int, y_split_stride: int, Y_SPLITS: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(ISA)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = load_sum(x + token * x_stride + columns, columns < WIDTH, x_split_stride, X_SPLITS) * x_scale
    if y is not None:
        total += load_sum(y + token * y_stride + columns, columns < WIDTH, y_split_stride, Y_SPLITS) * y_scale
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def add(x: Tensor, y: Tensor | None, x_scale: float, y_scale: float, dtype: torch.dtype, isa: Isa) -> Tensor:
    num_tokens, width = x.shape[-2:]
    out = x.new_empty(num_tokens, width, dtype=dtype)
    add_kernel[num_tokens, -(-width // PROGRAM_COLUMNS)](
        x, y, out, x_scale, y_scale, *strides_of(x), *strides_of(x if y is None else y), width, PROGRAM_COLUMNS,
        **chained_options(isa),
    )  # fmt: skip
    return out


@triton.jit
def _activated(x: tl.tensor, up: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """`where` keeps a NaN, which `minimum` and `maximum` would drop."""
    if F.name == "clamped_silu":
        x = tl.where(x > F.limit, F.limit, x)
        up = tl.where(up > F.limit, F.limit, tl.where(up < -F.limit, -F.limit, up)) + 1.0
    if F.name == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif F.name == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    elif F.name == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif F.name == "relu2":
        x = tl.where(x < 0.0, 0.0, x * x)
    elif F.name == "sigmoid":
        x = tl.sigmoid(x)
    elif F.name == "soft_cap":
        x = soft_capped(x, F.limit)
    elif F.name != "identity":
        x *= tl.sigmoid(x * F.slope)
    return x * up


@triton.jit
def activate_kernel(
    gate: tl.tensor, up: tl.tensor, order: tl.tensor, rotation: tl.tensor, chosen: tl.tensor, slots: tl.tensor,
    out: tl.tuple, gate_stride: int, gate_split_stride: int, GATE_SPLITS: tl.constexpr, up_stride: int,
    up_split_stride: int, UP_SPLITS: tl.constexpr, F: tl.constexpr, ONE_GATE: tl.constexpr, OUT_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(ISA)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sources, inside = source_columns(order, columns, OUT_WIDTH)
    gate += token * gate_stride + (sources * 0 if ONE_GATE else sources)
    factors = 1.0 if up is None else load_sum(up + token * up_stride + sources, inside, up_split_stride, UP_SPLITS)
    values = _activated(load_sum(gate, inside, gate_split_stride, GATE_SPLITS), factors, F)
    if chosen is not None:
        rotation += stack_index(chosen, slots, token) * OUT_WIDTH
    store_inputs(tl.where(inside, values, 0.0), rotation, out, token, columns, OUT_WIDTH)


def activate(
    gate: Tensor,
    up: Tensor | None,
    activation: Activation,
    input_format: InputFormat,
    in_place: bool,
    dtype: torch.dtype,
    isa: Isa,
) -> Tensor | GemmInput:
    wide = gate if up is None else up
    num_tokens, width = wide.shape[-2:]
    out = GemmInput(gate) if in_place else input_format.empty(gate, num_tokens, width, dtype)
    out_width = out.values.shape[1]
    columns = input_format.program_columns(out_width)
    activate_kernel[num_tokens, -(-out_width // columns)](
        gate, up, input_format.order, input_format.rotation, *input_format.experts, (*out,), *strides_of(gate),
        *strides_of(wide), activation, gate.shape[-1] == 1, out_width, columns,
        **chained_options(isa, row_warps(columns)),
    )  # fmt: skip
    return input_format.finished(out)
