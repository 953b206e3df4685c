"""A linear layer for many tokens: the weight is unpacked into the workspace, and the vendor's GEMM multiplies it.

The fused kernel unpacks a weight again for each tile of tokens, and must wait for every dot (see `finish_dot`).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.packing import TritonWeight
from nybble.kernels.triton.primitives import await_inputs, chained_options
from nybble.kernels.triton.rotation import rotate_outputs
from nybble.kernels.triton.unpacking import dequantize_k_tile

ROWS = 64
GEMM_ROWS = 256  # a part of a weight is a whole number of the vendor's widest tiles, where it can be


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def unpack_kernel(
    words: tl.tensor, groups: tl.tensor, factors: tl.tensor, output_scales: tl.tensor, out: tl.tensor, first_row: int,
    num_rows: int, W: tl.constexpr, ROWS: tl.constexpr, ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one K-tile of some rows. `out` is [rows, width], with its columns in the weight's own order."""
    await_inputs(ISA)
    k_tile, outputs = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row = first_row + tl.minimum(outputs, num_rows - 1)
    values = dequantize_k_tile(words, groups, factors, k_tile, row, W, out.dtype.element_ty)
    if output_scales is not None:
        values = rotate_outputs(values, output_scales + row, out.dtype.element_ty)
    columns = k_tile * W.tile_k + tl.arange(0, W.tile_k)[None, :]
    tl.store(out + outputs[:, None] * W.width + columns, values, (outputs[:, None] < num_rows) & (columns < W.width))


def unpacked_linear(x: Tensor, weight: TritonWeight, out: Tensor, workspace: Tensor, isa: Isa) -> Tensor:
    """x: [tokens, width], in the weight's input format. A weight that outgrows the workspace goes in equal parts."""
    layout, numbers = weight.layout, workspace.view(x.dtype)
    max_rows = len(numbers) // layout.width
    multiple = GEMM_ROWS if max_rows >= GEMM_ROWS else ROWS if layout.kind == "trellis" else 1
    num_parts = -(-layout.num_rows // (max_rows // multiple * multiple))
    part_rows = -(-layout.num_rows // (num_parts * multiple)) * multiple
    for first_row in range(0, layout.num_rows, part_rows):
        num_rows = min(part_rows, layout.num_rows - first_row)
        rows, part = slice(first_row, first_row + num_rows), numbers[: num_rows * layout.width].view(num_rows, -1)
        unpack_kernel[layout.num_k_tiles, -(-num_rows // ROWS)](
            weight.words, weight.groups, weight.factors, weight.output_scales, part, first_row, num_rows, layout, ROWS,
            **chained_options(isa),
        )  # fmt: skip
        vendor_gemm(x, part, None if weight.bias is None else weight.bias[rows], out[:, rows])
    return out


def vendor_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias.to(x.dtype), x, weight.T, out=out)
