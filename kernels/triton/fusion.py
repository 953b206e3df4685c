"""Split-K partials and fused input quantization, so that neither end of a GEMM needs a launch of its own.

A split-K GEMM leaves [splits, tokens, outputs] for the next kernel to add up. The kernel before a GEMM reorders,
rotates or quantizes the inputs as the weight wants them, so that the GEMM's own loads stay wide and contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.triton.eight_bit import encode_rows
from nybble.kernels.triton.packing import TritonWeight
from nybble.kernels.triton.primitives import launch_options
from nybble.kernels.triton.rotation import rotate_inputs
from nybble.kernels.triton.tiles import row_warps

PROGRAM_COLUMNS = 1024


class GemmInput(NamedTuple):
    """Made for one weight."""

    values: Tensor  # [tokens, width]: floats, INT8, or E4M3 bytes
    scales: Tensor | None = None  # [tokens] float32, if the values are 8-bit


class InputFormat(NamedTuple):
    """How a weight wants its inputs."""

    order: Tensor | None = None  # the input that each column takes, or -1 for a zero
    code_dtype: torch.dtype | None = None
    rotation: Tensor | None = None  # a trellis weight's `input_scales`
    # Where `rotation` is a stack: each row's expert, and each expert's slot if they have slots.
    experts: tuple[Tensor | None, Tensor | None] = (None, None)

    @property
    def is_identity(self) -> bool:
        return self.order is None and self.code_dtype is None and self.rotation is None

    def empty(self, like: Tensor, num_tokens: int, width: int, dtype: torch.dtype) -> GemmInput:
        width = width if self.order is None else len(self.order)
        scales = like.new_empty(num_tokens, dtype=torch.float32) if self.code_dtype else None
        return GemmInput(like.new_empty(num_tokens, width, dtype=self.code_dtype or dtype), scales)

    def program_columns(self, width: int) -> int:
        """A scale follows from its whole row."""
        return triton.next_power_of_2(width) if self.code_dtype else PROGRAM_COLUMNS

    def finished(self, inputs: GemmInput) -> Tensor | GemmInput:
        return inputs.values if self.is_identity else inputs


def input_format_of(weight: TritonWeight | None) -> InputFormat:
    if weight is None:
        return InputFormat()
    code_dtype = weight.words.dtype if weight.layout.eight_bit_inputs else None
    return InputFormat(weight.column_order, code_dtype, weight.input_scales)


def strides_of(x: Tensor) -> tuple[int, int, int]:
    """From token to token, from split to split, and the number of splits."""
    return (x.stride(0), 0, 1) if x.ndim == 2 else (x.stride(1), x.stride(0), len(x))


@triton.jit
def load_sum(pointers: tl.tensor, mask: tl.tensor, split_stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """In float32 and in a fixed order. Atomics would give another rounding on every run."""
    total = tl.load(pointers, mask, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, SPLITS):
        pointers += split_stride
        total += tl.load(pointers, mask, other=0.0)
    return total


@triton.jit
def source_columns(order: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """What each of the inputs' columns is made from, and which are made at all."""
    if order is None:
        sources, inside = columns, columns < WIDTH
    else:
        sources = tl.load(order + columns, columns < WIDTH, other=-1)
        inside = sources >= 0
    return sources, inside


@triton.jit
def stack_index(chosen: tl.tensor, slots: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """Of the pair's expert. One that has no slot gets the first, and its results are never read."""
    index = tl.load(chosen + pair)
    if slots is not None:
        index = tl.maximum(tl.load(slots + index), 0)
    return index.to(tl.int64)


@triton.jit
def store_inputs(
    values: tl.tensor, rotation: tl.tensor, inputs: tl.tuple, token: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    if rotation is not None:
        values, columns = rotate_inputs(values, rotation, columns, WIDTH)
    out = inputs[0] + token * WIDTH + columns
    if inputs[1] is None:
        tl.store(out, values, columns < WIDTH)
    else:
        codes, scale = encode_rows(values[None, :], inputs[0].dtype.element_ty == tl.uint8)
        tl.store(out[None, :], codes, columns[None, :] < WIDTH)
        tl.store(inputs[1] + token + tl.arange(0, 1), scale)


@triton.jit
def prepare_input_kernel(
    x: tl.tensor, order: tl.tensor, rotation: tl.tensor, inputs: tl.tuple, stride: int, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sources, inside = source_columns(order, columns, WIDTH)
    values = tl.load(x + token * stride + sources, inside, other=0.0).to(tl.float32)
    store_inputs(values, rotation, inputs, token, columns, WIDTH)


def prepare_input(x: Tensor, input_format: InputFormat) -> GemmInput:
    """For inputs that no kernel has made for this weight."""
    if input_format.is_identity:
        return GemmInput(x)
    inputs = input_format.empty(x, len(x), x.shape[1], x.dtype)
    width = inputs.values.shape[1]
    columns = input_format.program_columns(width)
    prepare_input_kernel[len(x), -(-width // columns)](
        x, input_format.order, input_format.rotation, (*inputs,), x.stride(0), width, columns,
        **launch_options(row_warps(columns)),
    )  # fmt: skip
    return inputs


@triton.jit
def sum_splits_kernel(
    partial: tl.tensor, out: tl.tensor, out_stride: int, stride: int, split_stride: int, SPLITS: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = load_sum(partial + token * stride + columns, columns < WIDTH, split_stride, SPLITS)
    tl.store(out + token * out_stride + columns, total, columns < WIDTH)


def sum_splits(partial: Tensor, out: Tensor) -> None:
    """For outputs that no kernel will add up."""
    sum_splits_kernel[len(out), -(-out.shape[1] // PROGRAM_COLUMNS)](
        partial, out, out.stride(0), *strides_of(partial), out.shape[1], PROGRAM_COLUMNS, **launch_options()
    )
