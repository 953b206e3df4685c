"""MoE. The choices stay on the GPU and every grid follows from shapes, so a step can be captured.

A pair is a token and the rank of one of its choices. Each expert gets a list of its pairs, and a program with an empty
list reads no weight.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.operands import PackedExperts
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.fusion import (
    PROGRAM_COLUMNS,
    GemmInput,
    InputFormat,
    input_format_of,
    prepare_input,
    source_columns,
    stack_index,
)
from nybble.kernels.triton.packing import TritonLayout, TritonWeight
from nybble.kernels.triton.primitives import await_inputs, chained_options
from nybble.kernels.triton.rotation import rotate_inputs
from nybble.kernels.triton.small_ops import activate
from nybble.kernels.triton.stacked_linear import multiply_stacked
from nybble.kernels.triton.tiles import LinearTile

PAIRS_PER_SCAN = 512


@triton.jit(do_not_specialize=["num_tokens"])
def list_pairs_kernel(
    chosen: tl.tensor, lists: tl.tensor, counts: tl.tensor, num_tokens: int, TOP_K: tl.constexpr, PAIRS: tl.constexpr,
    ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one expert. `lists` is [experts, tokens]."""
    await_inputs(ISA)
    expert, count = tl.program_id(0), 0
    for first in range(0, num_tokens * TOP_K, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        is_own = (tl.load(chosen + pairs, pairs < num_tokens * TOP_K, other=-1) == expert).to(tl.int32)
        tl.store(lists + expert * num_tokens + count + tl.cumsum(is_own, 0) - 1, pairs, is_own > 0)
        count += tl.sum(is_own)
    tl.store(counts + expert, count)


@triton.jit
def prepare_pairs_kernel(
    x: tl.tensor, chosen: tl.tensor, slots: tl.tensor, orders: tl.tensor, rotations: tl.tensor, out: tl.tensor,
    stride: int, PAIRS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """Each pair's inputs, in the column order of its expert, or rotated for it."""
    await_inputs(ISA)
    pair, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = stack_index(chosen, slots, pair) * WIDTH
    sources, inside = source_columns(None if orders is None else orders + first, columns, WIDTH)
    values = tl.load(x + pair // PAIRS_PER_ROW * stride + sources, inside, other=0.0)
    if rotations is not None:
        values, columns = rotate_inputs(values.to(tl.float32), rotations + first, columns, WIDTH)
    tl.store(out + pair * WIDTH + columns, values, columns < WIDTH)


@triton.jit(do_not_specialize=["num_tokens"])
def experts_kernel(
    x: tl.tensor, x_scales: tl.tensor, words: tl.tensor, groups: tl.tensor, factors: tl.tensor,
    output_scales: tl.tensor, bias: tl.tensor, slots: tl.tensor, lists: tl.tensor, counts: tl.tensor, out: tl.tensor,
    num_tokens: int, x_stride: int, out_stride: int, PAIRS_PER_ROW: tl.constexpr, W: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some outputs of one expert, for all of its pairs. `out` is [pairs, outputs]."""
    await_inputs(ISA)
    if x_scales is not None and W.kind == "fp8":
        x, words = x.to(tl.pointer_type(tl.float8e4nv)), words.to(tl.pointer_type(tl.float8e4nv))
    outputs, expert = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1).to(tl.int64)
    count, index = tl.load(counts + expert), expert
    if slots is not None:
        index = tl.load(slots + expert).to(tl.int64)
        count = tl.where(index < 0, 0, count)
    for first in range(0, count, TOKENS):
        places = first + tl.arange(0, TOKENS)
        pair = tl.load(lists + expert * num_tokens + tl.minimum(places, count - 1)).to(tl.int64)
        source = pair // PAIRS_PER_ROW
        result = multiply_stacked(
            x, x_scales, source, x_stride, words, groups, factors, output_scales, bias, index, outputs, W, OUTPUTS
        )
        inside = (places[None, :] < count) & (outputs[:, None] < W.num_rows)
        tl.store(out + pair[None, :] * out_stride + outputs[:, None], result, inside)


@triton.jit
def sum_pairs_kernel(
    results: tl.tensor, chosen: tl.tensor, slots: tl.tensor, shares: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(ISA)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        result = tl.load(results + pair * WIDTH + columns, columns < WIDTH, other=0.0)
        if slots is not None:  # nothing has written the results of an expert that has no slot
            result = tl.where(tl.load(slots + tl.load(chosen + pair)) < 0, 0.0, result.to(tl.float32))
        total += result * tl.load(shares + pair)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def count_experts(experts: PackedExperts) -> int:
    return len(experts.down.words if experts.slots is None else experts.slots)


def moe(
    x: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts, tile_of: Callable[[TritonLayout], LinearTile],
    isa: Isa,
) -> Tensor:  # fmt: skip
    (num_tokens, top_k), num_pairs = chosen.shape, chosen.numel()
    num_experts, down, slots = count_experts(experts), experts.down.layout, experts.slots
    small = chained_options(isa)
    counts, lists = chosen.new_empty(num_experts), chosen.new_empty(num_experts, num_tokens)
    list_pairs_kernel[(num_experts,)](chosen, lists, counts, num_tokens, top_k, PAIRS_PER_SCAN, **small)

    def multiply(inputs: Tensor | GemmInput, pairs_per_row: int, weight: TritonWeight, out: Tensor) -> Tensor:
        layout, tile, scales = weight.layout, tile_of(weight.layout), None
        if isinstance(inputs, GemmInput):
            inputs = inputs.values
        elif weight.column_order is not None or weight.input_scales is not None:
            prepared = inputs.new_empty(num_pairs, layout.width)
            prepare_pairs_kernel[num_pairs, -(-layout.width // PROGRAM_COLUMNS)](
                inputs, chosen, slots, weight.column_order, weight.input_scales, prepared, inputs.stride(0),
                pairs_per_row, layout.width, PROGRAM_COLUMNS, **small,
            )  # fmt: skip
            inputs, pairs_per_row = prepared, 1
        elif layout.eight_bit_inputs and tile.tokens > 16:  # with fewer, reading the weights takes all the time
            inputs, scales = prepare_input(inputs, input_format_of(weight))
        experts_kernel[-(-layout.num_rows // tile.outputs), num_experts](
            inputs, scales, weight.words, weight.groups, weight.factors, weight.output_scales, weight.bias, slots,
            lists, counts, out, num_tokens, inputs.stride(0), out.stride(0), pairs_per_row, layout, tile.tokens,
            tile.outputs, **chained_options(isa, tile.warps, tile.stages),
        )  # fmt: skip
        return out

    gate_up = x.new_empty(num_pairs, down.num_inputs * (2 if experts.is_gated else 1))
    for weight, part in zip(experts.gate_up, gate_up.chunk(len(experts.gate_up), 1), strict=True):
        multiply(x, top_k, weight, part)
    gate, up = gate_up.chunk(2, 1) if experts.is_gated else (gate_up, None)
    rotations = experts.down.input_scales
    hidden_format = InputFormat() if rotations is None else InputFormat(rotation=rotations, experts=(chosen, slots))
    hidden = activate(gate, up, experts.activation, hidden_format, False, x.dtype, isa)
    results = multiply(hidden, 1, experts.down, x.new_empty(num_pairs, down.num_rows))
    out = x.new_empty(num_tokens, down.num_rows)
    sum_pairs_kernel[num_tokens, -(-down.num_rows // PROGRAM_COLUMNS)](
        results, chosen, slots, shares, out, top_k, down.num_rows, PROGRAM_COLUMNS, **small
    )
    return out
