"""A trellis weight's two rotations. The op that makes its inputs rotates them, and the GEMM rotates its own outputs."""

import triton
import triton.language as tl

from nybble.kernels import trellis
from nybble.kernels.triton.primitives import spread

BLOCK = tl.constexpr(trellis.BLOCK)


@triton.jit
def rotate_inputs(values: tl.tensor, scales: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Whole blocks of one token's inputs. Returns them in the order of `trellis_unpacking.py`, and their columns."""
    BLOCKS: tl.constexpr = values.shape[0] // BLOCK
    values *= tl.load(scales + columns, columns < WIDTH, other=0.0)
    values = spread(values.reshape(BLOCKS, BLOCK), BLOCK.value)
    values = values.reshape(BLOCKS, 4, 4, 2, 2).permute(0, 4, 2, 1, 3).reshape(BLOCKS * BLOCK)
    if WIDTH // BLOCK % 2 == 0:  # a K-tile is two blocks, whose runs of 8 columns take turns
        columns = columns & ~0x78 | (columns & 0x38) << 1 | (columns & 0x40) >> 3
        columns = tl.max_contiguous(tl.multiple_of(columns, 8), 8)
    return values, columns


@triton.jit
def rotate_outputs(values: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 [outputs, any], in whole blocks. `scales` points at each output's, and DTYPE is the activations'.

    The tensor cores take the values as a sum of bfloat16 terms, each of which keeps 8 more bits.
    """
    BLOCKS: tl.constexpr = values.shape[0] // BLOCK
    COLUMNS: tl.constexpr = values.shape[1]
    common = tl.arange(0, BLOCK)[:, None] & tl.arange(0, BLOCK)[None, :]
    is_odd = 0x6996 >> ((common ^ common >> 4) & 15) & 1  # the constant lists the parities of a nibble
    hadamard = (0x3E00 | is_odd << 15).to(tl.int16).to(tl.bfloat16, bitcast=True)  # 1/8, with that sign
    rest = values.reshape(BLOCKS, BLOCK, COLUMNS).permute(1, 0, 2).reshape(BLOCK, BLOCKS * COLUMNS)
    rotated = tl.zeros(rest.shape, tl.float32)
    for _ in tl.static_range(3 if DTYPE.is_fp32() else 2):
        term = rest.to(tl.bfloat16)
        rotated = tl.dot(hadamard, term, rotated)
        rest -= term.to(tl.float32)
    return rotated.reshape(BLOCK, BLOCKS, COLUMNS).permute(1, 0, 2).reshape(values.shape) * tl.load(scales)[:, None]
