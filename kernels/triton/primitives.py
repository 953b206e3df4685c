"""What the kernels share: launch options, programmatic dependent launch, some small steps, and the tensor-core dot."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nybble.kernels.triton.device import Isa


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}[dtype]


def launch_options(warps: int = 4, stages: int = 3) -> dict[str, object]:
    """Fused multiply-add is asked for by name: Triton 3.9 warns if it is not, and 3.10 turns it off."""
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}


def chained_options(isa: Isa, warps: int = 4, stages: int = 3) -> dict[str, object]:
    """Only for a kernel that takes ISA, and whose first statement is `await_inputs`."""
    options = launch_options(warps, stages if isa.pipelined else 1) | {"ISA": isa}
    return options | {"launch_pdl": True} if isa.chained else options


@triton.jit
def await_inputs(ISA: tl.constexpr) -> None:
    """Waits for the launch before this one, and then lets the next be set up, which hides its latency."""
    if ISA.chained:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def soft_capped(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """LIMIT * tanh(x / LIMIT)."""
    return (2.0 * tl.sigmoid(x * (2.0 / LIMIT)) - 1.0) * LIMIT


@triton.jit
def two_runs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def four_runs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(tl.join(a, b), tl.join(c, d)), (0, 3, 2, 1)), (a.shape[0], 4 * a.shape[1]))


@triton.jit
def codebook_byte(nibbles: tl.tensor, FIRST: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """The lowest nibble's byte, of the 16 that start at this word of the weight's codebook."""
    lower = tl.where(nibbles & 4 == 0, W.codebook[FIRST], W.codebook[FIRST + 1])
    upper = tl.where(nibbles & 4 == 0, W.codebook[FIRST + 2], W.codebook[FIRST + 3])
    return tl.where(nibbles & 8 == 0, lower, upper) >> (nibbles & 3) * 8 & 0xFF


@triton.jit
def spread(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each run of SIZE columns times a Hadamard matrix, by butterflies. See `CacheSpec.hadamard_size`."""
    for level in tl.static_range(SIZE.bit_length() - 1):
        pairs = x.reshape(x.shape[0], x.shape[1] >> (level + 1), 2, 1 << level)
        sums = tl.sum(pairs, 2, keep_dims=True)
        x = tl.where(tl.arange(0, 2)[None, None, :, None] == 0, sums, sums - 2 * pairs).reshape(x.shape)
    return x if SIZE == 1 else x * SIZE**-0.5


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """acc + a @ b in float32. NVIDIA's default would round float32 operands to 11 bits; three passes do not."""
    return tl.dot(a, b, acc, input_precision="tf32x3" if PTX and a.dtype == tl.float32 else None)


@triton.jit
def finish_dot(acc: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """An opaque use of a dot's result, which makes Hopper wait for it.

    Otherwise the dot runs on into the loop's next trip, which overwrites the registers that hold its first operand
    (triton-lang/triton#9433). Only a GPU shows the garbage.
    """
    if PTX:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=False, pack=1)
    return acc


@triton.jit
def in_shared_memory(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """An opaque copy of a dot's 16-bit operand, so that it goes through shared memory as it is now.

    Otherwise the bytes that it was decoded from do, unpipelined, and are decoded again for each dot that reads it.
    """
    if PTX and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x
