"""The int4 cache's codes to and from floats, in registers. `CacheSpec` has their layout.

A byte holds parts of neighbouring dimensions, and in a dot's operand, putting those in order would move them between
threads. So there a tile is decoded in runs: dimensions 0, 4, 8, … of the keys and then 1, 5, 9, …, or the values' even
dimensions and then the odd ones. Attention brings its queries into that order, and its result out of it, once.

A code is decoded at the top of its byte, as an INT8. So it must still be multiplied by a unit.
"""

import triton
import triton.language as tl

from nybble.kernels.backend import INT4_KEY_BITS, INT4_VALUE_BITS
from nybble.kernels.triton.eight_bit import decode_int8, peaks_of_rows, round_to_int8
from nybble.kernels.triton.primitives import four_runs, two_runs

KEY_BITS, VALUE_BITS = tl.constexpr(INT4_KEY_BITS), tl.constexpr(INT4_VALUE_BITS)
KEY_UNIT, VALUE_UNIT = tl.constexpr(2.0 ** (INT4_KEY_BITS - 8)), tl.constexpr(2.0 ** (INT4_VALUE_BITS - 8))


@triton.jit
def _top_bits(codes: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Of each byte, once it is shifted left. The PTX takes four bytes at once, which the compiler does not."""
    MASKS: tl.constexpr = MASK * 0x01010101
    if PTX:
        codes = tl.inline_asm_elementwise(
            f"shl.b32 $0, $1, {SHIFT}; and.b32 $0, $0, {MASKS};", "=r,r", [codes], dtype=tl.int8, is_pure=True, pack=4
        )
    else:
        codes = codes << SHIFT & (MASK - 256)
    return decode_int8(codes, PTX)


@triton.jit
def _fourth_code(first: tl.tensor, second: tl.tensor, third: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """From the planes' low bits. Above it there is garbage. lop3 0xe2 is (a & b) | (c & ~b)."""
    if PTX:
        codes = tl.inline_asm_elementwise(
            """{ .reg .b32 low, high; shl.b32 high, $2, 2; lop3.b32 low, $1, 0x03030303, high, 0xe2;
            shl.b32 high, $3, 4; lop3.b32 $0, low, 0x0f0f0f0f, high, 0xe2; }""",
            "=r,r,r,r", [first, second, third], dtype=tl.int8, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        codes = first & 3 | (second & 3) << 2 | third << 4
    return codes


@triton.jit
def _load_bytes(rows: tl.tensor, STRIDE: tl.constexpr, COUNT: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PADDED)[None, :]
    pointers = rows[:, None] + columns * STRIDE
    return tl.load(pointers) if COUNT == PADDED else tl.load(pointers, columns < COUNT, other=0)


@triton.jit
def load_keys(
    keys: tl.tensor, slot: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr, IN_RUNS: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Float16 [slots, PADDED]."""
    rows = keys + slot * (DIM // 4 * 3)
    a = _load_bytes(rows, 1, DIM // 4, PADDED // 4)
    b = _load_bytes(rows + DIM // 4, 1, DIM // 4, PADDED // 4)
    c = _load_bytes(rows + DIM // 2, 1, DIM // 4, PADDED // 4)
    d = _top_bits(_fourth_code(a, b, c, PTX), 2, 0xFC, PTX)
    a, b, c = _top_bits(a, 0, 0xFC, PTX), _top_bits(b, 0, 0xFC, PTX), _top_bits(c, 0, 0xFC, PTX)
    return four_runs(a, b, c, d) if IN_RUNS else tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def load_values(
    rows: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, IN_RUNS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Float16 [rows, PADDED], from a pointer to each value, whose bytes lie STRIDE apart."""
    codes = _load_bytes(rows, STRIDE, DIM // 2, PADDED // 2)
    even, odd = _top_bits(codes, 4, 0xF0, PTX), _top_bits(codes, 0, 0xF0, PTX)
    return two_runs(even, odd) if IN_RUNS else tl.interleave(even, odd)


@triton.jit
def into_runs(x: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return x.reshape(x.shape[0], x.shape[1] // COUNT, COUNT).permute(0, 2, 1).reshape(x.shape)


@triton.jit
def out_of_runs(x: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return x.reshape(x.shape[0], COUNT, x.shape[1] // COUNT).permute(0, 2, 1).reshape(x.shape)


@triton.jit
def _round_rows(x: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """The codes of each row's even and odd columns, and its scale."""
    LIMIT: tl.constexpr = 2.0 ** (BITS - 1)
    peak = peaks_of_rows(x)
    scale = (tl.where(tl.max(x, 1) == peak, -peak, peak) * (1 / LIMIT)).to(tl.bfloat16)
    levels = tl.minimum(tl.maximum(tl.div_rn(x, scale.to(tl.float32)[:, None]), -LIMIT), LIMIT - 1)
    even, odd = round_to_int8(levels).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return even, odd, scale


@triton.jit
def store_keys(x: tl.tensor, rows: tl.tensor, scales: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> None:
    """`rows` and `scales` point to each key's place."""
    even, odd, scale = _round_rows(x, KEY_BITS)
    first, third = even.reshape(x.shape[0], x.shape[1] // 4, 2).split()
    second, fourth = odd.reshape(x.shape[0], x.shape[1] // 4, 2).split()
    columns = tl.arange(0, x.shape[1] // 4)[None, :]
    pointers, inside = rows[:, None] + columns, live[:, None] & (columns < DIM // 4)
    tl.store(pointers, first << 2 | fourth & 3, inside)
    tl.store(pointers + DIM // 4, second << 2 | fourth >> 2 & 3, inside)
    tl.store(pointers + DIM // 2, third << 2 | fourth >> 4 & 3, inside)
    tl.store(scales, scale, live)


@triton.jit
def store_values(
    x: tl.tensor, rows: tl.tensor, scales: tl.tensor, live: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr
) -> None:
    even, odd, scale = _round_rows(x, VALUE_BITS)
    columns = tl.arange(0, x.shape[1] // 2)[None, :]
    tl.store(rows[:, None] + columns * STRIDE, odd << 4 | even & 15, live[:, None] & (columns < DIM // 2))
    tl.store(scales, scale, live)
