"""E4M3 and INT8 codes to and from floats, in registers. Only the hardware cast needs a GPU with an FP8 type."""

import triton
import triton.language as tl

from nybble.kernels.backend import CACHE_CODE_LIMITS

FP8_LIMIT, INT8_LIMIT = tl.constexpr(CACHE_CODE_LIMITS["fp8"]), tl.constexpr(CACHE_CODE_LIMITS["int8"])
SHIFTED_FP8_UNIT = 256.0  # what `decode_fp8` divides by on a GPU without FP8


@triton.jit
def decode_fp8(codes: tl.tensor, NATIVE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """E4M3 bytes as float16, exactly. Without NATIVE the result is divided by 256, and is finite for every byte.

    A shift by 7 lines exponent and mantissa up with float16's, whose bias is 8 higher. prmt extends two bytes' signs,
    which fills bits 15 and 14, and the mask clears bit 14. Left to itself, the compiler goes one byte at a time.
    """
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif not PTX:
        values = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
    else:
        values = tl.inline_asm_elementwise(
            """{ .reg .b32 t; prmt.b32 t, $2, 0, 0x9180; shl.b32 t, t, 7; and.b32 $0, t, 0xbf80bf80;
            prmt.b32 t, $2, 0, 0xb3a2; shl.b32 t, t, 7; and.b32 $1, t, 0xbf80bf80; }""",
            "=&r,=&r,r", [codes], dtype=tl.float16, is_pure=True, pack=4,
        )  # fmt: skip
    return values


@triton.jit
def decode_int8(codes: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Signed bytes as float16, without the slow conversion instruction: 0x6400 | (code + 128) is 1152 + code."""
    if PTX:
        biased = tl.inline_asm_elementwise(
            """{ .reg .b32 t; xor.b32 t, $2, 0x80808080;
            prmt.b32 $0, t, 0x64646464, 0x4140; prmt.b32 $1, t, 0x64646464, 0x4342; }""",
            "=&r,=&r,r", [codes], dtype=tl.float16, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        biased = (codes.to(tl.int16) + 0x6480).to(tl.float16, bitcast=True)
    return biased - 1152.0


@triton.jit
def _encode_fp8(x: tl.tensor) -> tl.tensor:
    """float32 within the limit, rounded to nearest even. Integer arithmetic gives the same bytes on every GPU."""
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15  # near 2**14, float32's step is E4M3's smallest
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def peaks_of_rows(x: tl.tensor) -> tl.tensor:
    """Above zero, and NaN for a row that is not finite, which `max` alone would skip."""
    return tl.maximum(tl.max(tl.abs(x), 1), 1e-12) + tl.sum(x * 0.0, 1)


@triton.jit
def round_to_int8(levels: tl.tensor) -> tl.tensor:
    """Near 1.5 * 2**23 float32's step is 1, so the sum rounds to nearest even and its low byte is the code."""
    return (levels + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def encode_rows(x: tl.tensor, FP8: tl.constexpr) -> tl.tuple:
    """float32 [rows, width] as E4M3 bytes or INT8, and a scale for each row. A non-finite row has a NaN scale."""
    LIMIT: tl.constexpr = FP8_LIMIT if FP8 else INT8_LIMIT
    scale = tl.div_rn(peaks_of_rows(x), LIMIT)
    levels = tl.minimum(tl.maximum(tl.div_rn(x, scale[:, None]), -LIMIT), LIMIT)
    return _encode_fp8(levels) if FP8 else round_to_int8(levels), scale
