"""One K-tile of packed rows as a [rows, tile_k] tile of floats, in registers.

Field i of word j holds column i * words + j, so each field comes out as a run of whole columns. Putting runs side by
side then only renames registers. The PTX works on two words at once, a pairing that the compiler does not find,
so its constants are repeated, times 0x10001. AMD's GPUs take the portable code beside it.
A tile must be built from loads and constants alone: an `arange` or a scalar sends it through shared memory.
"""

import triton
import triton.language as tl

from nybble.kernels.triton.eight_bit import decode_fp8, decode_int8
from nybble.kernels.triton.primitives import codebook_byte, four_runs, two_runs
from nybble.kernels.triton.trellis_unpacking import unpack_trellis_tile
from nybble.kernels.weights import SUPER_BLOCK

SUPER_BLOCK_COLUMNS = tl.constexpr(SUPER_BLOCK)


@triton.jit
def _as_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _load_words(rows: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(rows[:, None] + FIRST + tl.arange(0, COUNT)[None, :])


@triton.jit
def _shifted(words: tl.tensor, RIGHT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """To the left, if RIGHT is negative. The bits that come in are garbage."""
    OPCODE: tl.constexpr = "shr.u32" if RIGHT > 0 else "shl.b32"
    DISTANCE: tl.constexpr = RIGHT if RIGHT > 0 else -RIGHT
    if RIGHT != 0 and PTX:
        words = tl.inline_asm_elementwise(
            f"{OPCODE} $0, $1, {DISTANCE};", "=r,r", [words], dtype=tl.int16, is_pure=True, pack=2
        )
    elif RIGHT != 0:
        words = words >> DISTANCE if RIGHT > 0 else words << DISTANCE
    return words


@triton.jit
def _merged(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The mask's bits of `words`, and the rest of `others`. lop3 0xe2 is (a & b) | (c & ~b)."""
    MASKS: tl.constexpr = MASK * 0x10001
    if PTX:
        words = tl.inline_asm_elementwise(
            f"lop3.b32 $0, $1, {MASKS}, $2, 0xe2;", "=r,r,r", [words, others], dtype=tl.int16, is_pure=True, pack=2
        )
    else:
        words = words & MASK | others & ~MASK
    return words


@triton.jit
def _unfolded(
    plane: tl.tensor, RIGHT: tl.constexpr, BITS: tl.constexpr, FOLDS: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """A run of words for each fold of a bit plane. The first is shifted by RIGHT, and each other by BITS more."""
    if FOLDS == 1:
        words = _shifted(plane, RIGHT, PTX)
    else:
        HALF: tl.constexpr = FOLDS // 2
        words = two_runs(
            _unfolded(plane, RIGHT, BITS, HALF, PTX), _unfolded(plane, RIGHT + HALF * BITS, BITS, HALF, PTX)
        )
    return words


@triton.jit
def _load_fields(rows: tl.tensor, FIELD_BITS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Words with a code in each nibble or byte. Above a code that does not fill its field there is garbage."""
    LOW_BITS: tl.constexpr = FIELD_BITS if W.bits == FIELD_BITS else FIELD_BITS // 2
    HIGH_BITS: tl.constexpr = W.bits - LOW_BITS
    LOW_WORDS: tl.constexpr = W.tile_k * LOW_BITS // 16
    words = _unfolded(_load_words(rows, 0, LOW_WORDS), 0, LOW_BITS, FIELD_BITS // LOW_BITS, W.ptx)
    if HIGH_BITS > 0:
        high = _load_words(rows, LOW_WORDS, W.num_words - LOW_WORDS)
        high = _unfolded(high, -LOW_BITS, HIGH_BITS, FIELD_BITS // HIGH_BITS, W.ptx)
        words = _merged(words, 0x3333 if FIELD_BITS == 4 else 0x0F0F, high, W.ptx)
    return words


@triton.jit
def _biased(words: tl.tensor, FIRST_BIT: tl.constexpr, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Each word's code q at FIRST_BIT, as the float16 1024 + q or the bfloat16 128 + q. lop3 0xea is (a & b) | c.

    The lowest bit of 1024 (0x6400) is worth 1, as is bit 4 of 64 (0x5400). So float16's odd nibbles need no shift of
    their own, and come out as 64 + q.
    """
    PLACE: tl.constexpr = FIRST_BIT % 8 if DTYPE.is_fp16() else 0
    MASK: tl.constexpr = (2**W.bits - 1) << PLACE
    BIAS: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400 if PLACE == 0 else 0x5400
    MASKS: tl.constexpr = MASK * 0x10001
    BIASES: tl.constexpr = BIAS * 0x10001
    words = _shifted(words, FIRST_BIT - PLACE, W.ptx)
    if W.ptx:
        run = tl.inline_asm_elementwise(
            f"lop3.b32 $0, $1, {MASKS}, {BIASES}, 0xea;", "=r,r", [words], dtype=tl.int16, is_pure=True, pack=2
        )
    else:
        run = words & MASK | BIAS
    return run.to(DTYPE, bitcast=True)


@triton.jit
def _looked_up_nibbles(words: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Each nibble's level, from a codebook in registers: $5 to $11 hold its low bytes and $13 to $19 its high ones.

    prmt picks four bytes out of eight. A nibble's low 3 bits pick within both halves of the codebook, and its top bit
    picks between the two results. A 32-bit operand takes a register for each word of the pair, so every other is idle.
    """
    a, b, c, d = tl.inline_asm_elementwise(
        """{ .reg .b32 index, half, first, second, low, high;
        prmt.b32 index, $4, $4, 0x3120;
        shr.u32 half, index, 1; lop3.b32 half, half, 0x44444444, 0x32103210, 0xea;
        and.b32 index, index, 0x77777777;
        prmt.b32 first, $5, $7, index; prmt.b32 second, $9, $11, index; prmt.b32 low, first, second, half;
        prmt.b32 first, $13, $15, index; prmt.b32 second, $17, $19, index; prmt.b32 high, first, second, half;
        prmt.b32 $0, low, high, 0x6240; prmt.b32 $1, low, high, 0x7351;
        shr.u32 index, index, 16; shr.u32 half, half, 16;
        prmt.b32 first, $5, $7, index; prmt.b32 second, $9, $11, index; prmt.b32 low, first, second, half;
        prmt.b32 first, $13, $15, index; prmt.b32 second, $17, $19, index; prmt.b32 high, first, second, half;
        prmt.b32 $2, low, high, 0x6240; prmt.b32 $3, low, high, 0x7351; }""",
        "=&r,=&r,=&r,=&r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r",
        [words, W.codebook[0], W.codebook[1], W.codebook[2], W.codebook[3],
         W.codebook[4], W.codebook[5], W.codebook[6], W.codebook[7]],
        dtype=(tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=2,
    )  # fmt: skip
    return a.to(DTYPE, bitcast=True), b.to(DTYPE, bitcast=True), c.to(DTYPE, bitcast=True), d.to(DTYPE, bitcast=True)


@triton.jit
def _look_up(words: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The level of each word's lowest nibble."""
    nibbles = words.to(tl.int32)
    return (codebook_byte(nibbles, 0, W) | codebook_byte(nibbles, 4, W) << 8).to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def load_scales(groups: tl.tensor) -> tl.tensor:
    return _as_float16(tl.load(groups)).to(tl.float32)


@triton.jit
def _two_level_value(
    fields: tl.tensor, super_word: tl.tensor, FIRST_BIT: tl.constexpr, W: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The integer at bit 0 or 16, times the float16 there. The PTX makes both products, and is run only once."""
    MASKS: tl.constexpr = (2**W.value_bits - 1) * 0x10001
    BIASES: tl.constexpr = (0x6400 - W.lowest_value) * 0x10001
    if W.ptx and not DTYPE.is_fp32():
        products = tl.inline_asm_elementwise(
            f"""{{ .reg .b32 t, bias; lop3.b32 t, $1, {MASKS}, 0x64006400, 0xea;
            mov.b32 bias, {BIASES}; sub.f16x2 t, t, bias; mul.f16x2 $0, t, $2; }}""",
            "=r,r,r", [fields, super_word], dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
        value = _as_float16(products >> FIRST_BIT)
    else:
        integer = _as_float16((fields & MASKS | 0x64006400) >> FIRST_BIT) - (1024.0 - W.lowest_value)
        value = integer.to(tl.float32) * _as_float16(super_word >> FIRST_BIT).to(tl.float32)
    return value


@triton.jit
def _group_value(groups: tl.tuple, INDEX: tl.constexpr, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, 1]: the K-tile's INDEXth scale, zero or offset. The compiler loads each word once."""
    HALVES: tl.constexpr = 2 * W.num_group_words
    word = tl.load(groups[0] + INDEX % HALVES // 2 * W.num_rows)[:, None]
    if W.num_super_blocks == 0:
        value = _as_float16(word >> INDEX % 2 * 16)
    else:
        fields = word >> INDEX // HALVES * W.value_bits
        value = _two_level_value(fields, tl.load(groups[1])[:, None], INDEX % 2 * 16, W, DTYPE)
    return value


@triton.jit
def _load_groups(
    groups: tl.tuple, FIRST: tl.constexpr, LENGTH: tl.constexpr, BIAS: tl.constexpr, W: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each weight in a run of columns: its scale, and BIAS + zero or its offset. With neither, the scale again."""
    if W.group >= LENGTH:
        INDEX: tl.constexpr = FIRST // W.group * W.group_values
        scale = _group_value(groups, INDEX, W, DTYPE)
        other = _group_value(groups, INDEX + 1, W, DTYPE) if W.group_values == 2 else scale
        if W.zero_point == "stored":
            other -= 1024.0 - BIAS
        elif W.zero_point == "offset" and DTYPE.is_bf16():
            other = other.to(tl.float32) + scale.to(tl.float32) * 2 ** (W.bits - 1)
        scales = tl.broadcast_to(scale.to(DTYPE), (scale.shape[0], LENGTH))
        others = tl.broadcast_to(other.to(DTYPE), (scale.shape[0], LENGTH))
    else:
        left_scales, left_others = _load_groups(groups, FIRST, LENGTH // 2, BIAS, W, DTYPE)
        right_scales, right_others = _load_groups(groups, FIRST + LENGTH // 2, LENGTH // 2, BIAS, W, DTYPE)
        scales, others = two_runs(left_scales, right_scales), two_runs(left_others, right_others)
    return scales, others


@triton.jit
def _finish_run(
    run: tl.tensor, groups: tl.tuple, INDEX: tl.constexpr, BIAS: tl.constexpr, W: tl.constexpr, DTYPE: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The K-tile's INDEXth run of columns: from BIAS + q to q - zero, which is exact, and then perhaps scaled.

    q * scale and an offset mostly cancel, which bfloat16 has too few bits for. There both count from the middle code.
    """
    if DTYPE.is_fp32():
        run = run.to(tl.float32)
    scales, others = _load_groups(groups, INDEX * run.shape[1], run.shape[1], BIAS, W, run.dtype)
    if W.zero_point == "stored":
        run -= others
    elif W.zero_point == "offset":
        run -= BIAS + (2 ** (W.bits - 1) if run.dtype.is_bf16() else 0)
    elif W.zero_point == "middle":
        run -= BIAS + 2 ** (W.bits - 1)
    if SCALE:
        run = run * scales + others if W.zero_point == "offset" else run * scales
    return run


@triton.jit
def unpack_k_tile(
    rows: tl.tensor, groups: tl.tensor, k_tile: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr, SCALE: tl.constexpr
) -> tl.tensor:
    """`rows` points at each row's first word in the K-tile, and `groups` at its first group word there."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() and not W.via_float16 else tl.float16
    EVEN: tl.constexpr = 0 if W.kind == "codebook" else 128 if HALF.is_bf16() else 1024
    ODD: tl.constexpr = 64 if EVEN == 1024 else EVEN
    if W.num_super_blocks > 0:  # their words follow those of the last K-tile
        super_word = (W.num_k_tiles - k_tile) * W.num_group_words + k_tile // (SUPER_BLOCK_COLUMNS // W.tile_k)
        groups = groups, groups + tl.cast(super_word, tl.int64) * W.num_rows
    elif groups is not None:
        groups = (groups,)
    if W.kind == "dense":
        tile = _load_words(rows, 0, W.tile_k)
    elif W.kind == "trellis":
        tile = unpack_trellis_tile(rows, k_tile, W, HALF)
    elif W.kind == "fp8":
        tile = _finish_run(
            decode_fp8(_load_words(rows, 0, W.tile_k), W.native_fp8, W.ptx), groups, 0, 0, W, DTYPE, SCALE
        )
    elif W.eight_bit_inputs:
        tile = _finish_run(decode_int8(_load_words(rows, 0, W.tile_k), W.ptx), groups, 0, 0, W, DTYPE, SCALE)
    elif W.bits > 4:
        words = _load_fields(rows, 8, W)
        a, b = _biased(words, 0, W, HALF), _biased(words, 8, W, HALF)
        tile = two_runs(
            _finish_run(a, groups, 0, EVEN, W, DTYPE, SCALE), _finish_run(b, groups, 1, EVEN, W, DTYPE, SCALE)
        )
    else:
        words = _load_fields(rows, 4, W)
        if W.kind != "codebook":
            a, b = _biased(words, 0, W, HALF), _biased(words, 4, W, HALF)
            c, d = _biased(words, 8, W, HALF), _biased(words, 12, W, HALF)
        elif W.ptx:
            a, b, c, d = _looked_up_nibbles(words, W, HALF)
        else:
            a, b = _look_up(words, W, HALF), _look_up(words >> 4, W, HALF)
            c, d = _look_up(words >> 8, W, HALF), _look_up(words >> 12, W, HALF)
        tile = four_runs(
            _finish_run(a, groups, 0, EVEN, W, DTYPE, SCALE),
            _finish_run(b, groups, 1, ODD, W, DTYPE, SCALE),
            _finish_run(c, groups, 2, EVEN, W, DTYPE, SCALE),
            _finish_run(d, groups, 3, ODD, W, DTYPE, SCALE),
        )
    return tile.to(DTYPE)


@triton.jit
def dequantize_k_tile(
    words: tl.tensor, groups: tl.tensor, factors: tl.tensor, k_tile: tl.tensor, row: tl.tensor, W: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights themselves, for a kernel that multiplies nothing and so cannot apply a row's factor afterwards."""
    rows = words + (k_tile.to(tl.int64) * W.num_rows + row) * W.num_words
    if groups is not None:
        groups += k_tile.to(tl.int64) * (0 if W.scale_per_row else W.num_group_words * W.num_rows) + row
    values = unpack_k_tile(rows, groups, k_tile, W, DTYPE, True)
    if factors is not None:
        values = values.to(tl.float32) * tl.load(factors + row)[:, None]
    return values
