"""One K-tile of trellis codes as levels, in registers. kernels/trellis.py defines the code.

A thread decodes whole words of 16 symbols, so a tile's columns come out in another order, and `rotation.py` puts the
inputs in that order too. Of a word's weights, the even ones come first, and each pair of columns has a run of its own:
weight 4q + 2h + g of word j is in column (4g + q) * 2 * words + 2j + h. Triton 3.6 needs eight words side by side to
keep that in registers.
"""

import triton
import triton.language as tl

from nybble.kernels import trellis
from nybble.kernels.triton.primitives import codebook_byte, two_runs

WORD, MULTIPLIER = tl.constexpr(trellis.WORD), tl.constexpr(trellis.MULTIPLIER)
LEVEL_UNIT = 2.0**9  # what the levels come out divided by


@triton.jit
def _prmt(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of four nibbles picks one of eight bytes. With its top bit set it gives 0, for a byte under 128."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], dtype=tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def _in_register(VALUE: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """An instruction takes only one constant, and the assembler would move any other to a register for each use.

    This hides the value from it, by adding bit 0 of the mask of later lanes, which is never set.
    """
    return tl.inline_asm_elementwise(
        f"{{ .reg .b32 t; mov.b32 t, %lanemask_gt; lop3.b32 $0, t, 1, {VALUE}, 0xea; }}",
        "=r,r", [like], dtype=tl.uint32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _magnitudes(indices: tl.tensor, FIRST: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """A byte for each of four nibbles, from the 16 magnitudes that start at this word of the codebook."""
    found = _prmt(_in_register(W.codebook[FIRST], indices), W.codebook[FIRST + 1], indices)
    if W.bits > 2:
        found |= _prmt(_in_register(W.codebook[FIRST + 2], indices), W.codebook[FIRST + 3], indices ^ 0x8888)
    return found


@triton.jit
def _side_by_side(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.join(first, second).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def _two_levels(magnitudes: tl.tensor, signs: tl.tensor, SELECTOR: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """A sign's byte above a magnitude's is a subnormal float. 2**15, or 2**124 in bfloat16, makes it a normal one."""
    FACTOR: tl.constexpr = 0x7D807D80 if HALF.is_bf16() else 0x78007800
    MULTIPLY: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if HALF.is_bf16() else "mul.f16x2 $0, $1, $2;"
    pair = tl.inline_asm_elementwise(
        MULTIPLY, "=r,r,r,r", [_prmt(magnitudes, signs, SELECTOR), FACTOR, 0], dtype=tl.uint32, is_pure=True, pack=1
    )
    return _side_by_side(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(HALF, bitcast=True)


@triton.jit
def _portable_level(fields: tl.tuple, RIGHT: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Of the nibble at this bit, in float16."""
    indices, negative, halves = fields
    index = (indices >> RIGHT).to(tl.int32)
    magnitude = codebook_byte(index, 0, W)
    if W.bits == 4:
        magnitude = tl.where(halves >> RIGHT & 4 == 0, magnitude, codebook_byte(index, 4, W))
    return (magnitude | (negative >> RIGHT << 15).to(tl.int32)).to(tl.int16).to(tl.float16, bitcast=True) * 2.0**15


@triton.jit
def _four_levels(fields: tl.tuple, RIGHT: tl.constexpr, W: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Of the four nibbles from this bit on."""
    if W.ptx:
        indices, negative, halves = fields
        magnitudes = _magnitudes(indices >> RIGHT, 0, W)
        signs = _prmt(_in_register(0x8000, indices), 0, negative >> RIGHT)
        if W.bits == 4:
            halves = halves & 0x44444444 | _in_register(0x32103210, indices)
            magnitudes = _prmt(magnitudes, _magnitudes(indices >> RIGHT, 4, W), halves >> RIGHT)
        first, second = _two_levels(magnitudes, signs, 0x5140, HALF), _two_levels(magnitudes, signs, 0x7362, HALF)
    else:
        first = _side_by_side(_portable_level(fields, RIGHT, W), _portable_level(fields, RIGHT + 4, W))
        second = _side_by_side(_portable_level(fields, RIGHT + 8, W), _portable_level(fields, RIGHT + 12, W))
    return two_runs(first, second)


@triton.jit
def _eight_levels(nibbles: tl.tensor, upper: tl.tensor, W: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """A nibble is a symbol's two low bits above its hash. Beside it, `upper` has the sign and the table's half.

    The negative levels mirror the positive ones, so flipping their bits gives the index of a magnitude.
    """
    negative = (~nibbles >> 3 if W.bits == 2 else upper) & 0x11111111
    indices = nibbles ^ negative * 15
    if W.bits == 2:
        indices &= 0x77777777
    fields = indices, negative, upper
    return two_runs(_four_levels(fields, 0, W, HALF), _four_levels(fields, 16, W, HALF))


@triton.jit
def unpack_trellis_tile(rows: tl.tensor, k_tile: tl.tensor, W: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """`rows` points at each row's first word in the K-tile. `packing._pack_symbols` says what follows."""
    WORDS: tl.constexpr = W.tile_k // WORD
    places = tl.arange(0, WORDS)[None, :]
    words = rows[:, None] + places
    lower = tl.load(words).to(tl.uint32, bitcast=True)
    earlier = words - tl.where(places == 0, W.num_rows * W.num_words - WORDS + 1, 1)
    before = tl.load(earlier, places + k_tile > 0, other=0).to(tl.uint32, bitcast=True)
    hashes = lower * MULTIPLIER + tl.umulhi(before, MULTIPLIER)
    if W.bits == 3:
        signs = tl.load((rows + WORDS).to(tl.pointer_type(tl.uint16))[:, None] + places).to(tl.uint32)
        upper = signs | signs << 14
    else:
        upper = tl.load(words + WORDS).to(tl.uint32, bitcast=True) if W.bits == 4 else lower
    even = _eight_levels(lower << 2 & 0xCCCCCCCC | hashes & 0x33333333, upper, W, HALF)
    odd = _eight_levels(lower & 0xCCCCCCCC | hashes >> 2 & 0x33333333, upper >> 1, W, HALF)
    return two_runs(even, odd)
