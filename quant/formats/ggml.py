"""ggml's block types, which GGUF files hold. Each becomes a weight type with the same values.

A decoder takes [blocks, bytes], and returns the weight's tensors with a row for each block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from nybble.kernels.memory import allocate_to_fill
from nybble.kernels.weights import CodebookWeight, IntegerWeight, Weight, WeightSpec, ZeroPoint
from nybble.models.checkpoint.gguf.tensor_types import TENSOR_TYPES
from nybble.quant.formats.fp4 import E2M1_MAGNITUDES

Fields = dict[str, Array]
STORED = {stored.name: stored for stored in TENSOR_TYPES.values()}
SLICE_BYTES = 2**18  # the temporaries of so many stay in the L2 cache
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockType:
    name: str
    template: WeightSpec
    decoder: Callable[[Array], Fields]
    levels: Sequence[float] = ()  # of a codebook

    @property
    def num_weights(self) -> int:
        """In a block."""
        return STORED[self.name].block_size

    @property
    def num_bytes(self) -> int:
        return STORED[self.name].block_bytes

    def spec(self, out_features: int, in_features: int) -> WeightSpec:
        return replace(self.template, out_features=out_features, in_features=in_features)

    def decode(self, rows: Tensor) -> Weight:
        """`rows` is [N, bytes of whole blocks]."""
        blocks, step = rows.contiguous().numpy().reshape(-1, self.num_bytes), SLICE_BYTES // self.num_bytes
        arrays = {
            name: allocate_to_fill((len(blocks), sample.shape[1]), getattr(torch, sample.dtype.name)).numpy()
            for name, sample in self.decoder(blocks[:1]).items()
        }
        for start in range(0, len(blocks), step):
            for name, values in self.decoder(blocks[start : start + step]).items():
                arrays[name][start : start + step] = values
        fields: dict[str, Any] = {name: torch.from_numpy(array).view(len(rows), -1) for name, array in arrays.items()}
        spec = self.template
        fields |= {"bits": spec.bits, "group_size": spec.group_size, "scale_bits": spec.scale_bits}
        if not self.levels:
            return IntegerWeight(**fields)
        codebook = torch.zeros(16)
        codebook[: len(self.levels)] = torch.tensor(self.levels)
        return CodebookWeight(codebook=codebook, **fields)


def _cut(blocks: Array, *sizes: int) -> list[Array]:
    """The members of a block's struct. The last takes the bytes that are left."""
    bounds = pairwise([0, *accumulate(sizes), blocks.shape[1]])
    return [_as_element(blocks[:, start:end]).copy().view(np.uint8) for start, end in bounds]


def _as_element(rows: Array) -> Array:
    """numpy moves a few bytes many times faster as one element than as a row."""
    return rows.view(f"V{rows.shape[1]}")


def _unpack(data: Array, bits: int, run: int = 1) -> Array:
    """Each `run` bytes hold that many fields in their lowest bits, the next as many in the bits above, and so on."""
    runs = [_as_element(_field(data, shift, bits).reshape(-1, run)) for shift in range(0, 8, bits)]
    return np.hstack(runs).view(np.uint8).reshape(len(data), -1)


def _field(data: Array, shift: int, bits: int) -> Array:
    return (data >> shift if shift else data) & (2**bits - 1)


def _fields_of_words(words: Array, shifts: Sequence[int], bits: int) -> Array:
    return np.stack([_field(words, shift, bits) for shift in shifts], -1).reshape(len(words), -1)


def _float(data: Array) -> Array:
    return data.view(np.float16).astype(np.float32)


def _q8_0(blocks: Array) -> Fields:
    scale, codes = _cut(blocks, 2)
    return {"codes": codes ^ 128, "scales": _float(scale)}


def _q4_0(blocks: Array) -> Fields:
    scale, codes = _cut(blocks, 2)
    return {"codes": _unpack(codes, 4, 16), "scales": _float(scale)}


def _q4_1(blocks: Array) -> Fields:
    scale, offset, codes = _cut(blocks, 2, 2)
    return {"codes": _unpack(codes, 4, 16), "scales": _float(scale), "offsets": _float(offset)}


def _q5_0(blocks: Array) -> Fields:
    scale, high, low = _cut(blocks, 2, 4)
    return {"codes": _unpack(low, 4, 16) + 16 * _bits(high), "scales": _float(scale)}


def _q5_1(blocks: Array) -> Fields:
    scale, offset, high, low = _cut(blocks, 2, 2, 4)
    return {"codes": _unpack(low, 4, 16) + 16 * _bits(high), "scales": _float(scale), "offsets": _float(offset)}


def _bits(data: Array) -> Array:
    return np.unpackbits(data.reshape(-1), bitorder="little").reshape(len(data), -1)


def _q1_0(blocks: Array) -> Fields:
    scale, is_positive = _cut(blocks, 2)
    return {"codes": 1 + 2 * _bits(is_positive), "scales": _float(scale)}


def _from_minus_one(codes: Array, scale: Array) -> Fields:
    """Levels from -1 to 2. Mirrored, they have the middle code for a zero point."""
    return {"codes": 3 - codes, "scales": -_float(scale)}


def _q2_0(blocks: Array) -> Fields:
    scale, codes = _cut(blocks, 2)
    return _from_minus_one(_unpack(codes, 2), scale)


def _tq2_0(blocks: Array) -> Fields:
    codes, scale = _cut(blocks, 64)
    return _from_minus_one(_unpack(codes, 2, 32), scale)


def _tq1_0(blocks: Array) -> Fields:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    *runs, scale = _cut(blocks, 32, 16, 4)
    shifted = [run * 3**digit for run, count in zip(runs, (5, 5, 4), strict=True) for digit in range(count)]
    return _from_minus_one((np.hstack(shifted).astype(np.uint16) * 3 >> 8).astype(np.uint8), scale)


def _two_levels(codes: Array, scales: Array, super_scale: Array) -> Fields:
    return {"codes": codes, "scales": scales.astype(np.int8), "super_scales": super_scale.view(np.float16)}


def _less_minimums(minimums: Array, super_minimum: Array) -> Fields:
    return {"offsets": minimums.view(np.int8), "super_offsets": -super_minimum.view(np.float16)}


def _q2_k(blocks: Array) -> Fields:
    pairs, codes, scale, minimum = _cut(blocks, 16, 64, 2)
    return _two_levels(_unpack(codes, 2, 32), pairs & 15, scale) | _less_minimums(pairs >> 4, minimum)


def _q3_k(blocks: Array) -> Fields:
    high, low, low_scales, high_scales, scale = _cut(blocks, 32, 64, 8, 4)
    scales = _unpack(low_scales, 4, 8) + 16 * _unpack(high_scales, 2, 4) - 32
    return _two_levels(_unpack(low, 2, 32) + 4 * _unpack(high, 1, 32), scales, scale)


def _with_six_bit_pairs(codes: Array, head: Array) -> Fields:
    """Four groups have the low bits of eight bytes. Four more have nibbles, and the top bits of those bytes."""
    floats, scales, minimums, nibbles = np.ascontiguousarray(head.view(np.uint32).T)
    scales, minimums = (
        np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], 1).view(np.uint8)
        for first, low in ((scales, nibbles), (minimums, nibbles >> 4))
    )
    scale, minimum = floats.view(np.uint16).reshape(-1, 2, 1).swapaxes(0, 1)
    return _two_levels(codes, scales, scale) | _less_minimums(minimums, minimum)


def _q4_k(blocks: Array) -> Fields:
    head, codes = _cut(blocks, 16)
    return _with_six_bit_pairs(_unpack(codes, 4, 32), head)


def _q5_k(blocks: Array) -> Fields:
    head, high, low = _cut(blocks, 16, 32)
    return _with_six_bit_pairs(_unpack(low, 4, 32) + 16 * _unpack(high, 1, 32), head)


def _q6_k(blocks: Array) -> Fields:
    low, high, scales, scale = _cut(blocks, 128, 64, 16)
    return _two_levels(_unpack(low, 4, 64) + 16 * _unpack(high, 2, 32), scales, scale)


def _iq4_xs(blocks: Array) -> Fields:
    scale, high_scales, low_scales, codes = _cut(blocks, 2, 2, 4)
    return _two_levels(_unpack(codes, 4, 16), _unpack(low_scales, 4) + 16 * _unpack(high_scales, 2) - 32, scale)


def _mxfp4(blocks: Array) -> Fields:
    exponent, codes = _cut(blocks, 1)
    return {"codes": _unpack(codes, 4, 16), "scales": _floats_of(exponent, torch.float8_e8m0fnu)}


def _nvfp4(blocks: Array) -> Fields:
    scales, codes = _cut(blocks, 4)
    # ggml has no sign bit here, and takes E4M3's NaN for zero.
    return {"codes": _unpack(codes, 4, 8), "scales": np.nan_to_num(_floats_of(scales & 127, torch.float8_e4m3fn))}


def _floats_of(data: Array, dtype: torch.dtype) -> Array:
    return torch.from_numpy(data).view(dtype).float().numpy()


@cache
def _lattice(name: str) -> Array:
    """[points, 4 or 8 weights]: the rank of each weight's magnitude."""
    from gguf import quants

    points = getattr(quants, name)
    points.init_grid()
    return np.searchsorted(points.grid_map, points.grid[0, 0]).astype(np.uint8)


def _look_up(name: str, indices: Array) -> Array:
    return _lattice(name).take(indices, axis=0).reshape(len(indices), -1)


def _with_parity(signs: Array) -> Array:
    """Of eight signs seven are stored, since an even number is negative."""
    odd = np.array([byte.bit_count() % 2 for byte in range(128)], np.uint8)
    return _bits(signs.astype(np.uint8) + 128 * odd[signs])


def _signs_and_scales(words: Array) -> tuple[Array, Array]:
    return _with_parity(_fields_of_words(words, (0, 7, 14, 21), 7)), 1 + 2 * (words >> 28)


def _iq2_xxs(blocks: Array) -> Fields:
    scale, groups = _cut(blocks, 2)
    words = groups.view(np.uint32)
    signs, scales = _signs_and_scales(words[:, 1::2])
    return _two_levels(_look_up("IQ2_XXS", words[:, ::2].copy().view(np.uint8)) + 4 * signs, scales, scale)


def _iq2_xs(blocks: Array) -> Fields:
    scale, points, scales = _cut(blocks, 2, 64)
    words = points.view(np.uint16)
    codes = _look_up("IQ2_XS", words & 511) + 4 * _with_parity(words >> 9)
    return _two_levels(codes, 1 + 2 * _unpack(scales, 4), scale)


def _iq2_s(blocks: Array) -> Fields:
    scale, low, signs, high, scales = _cut(blocks, 2, 32, 32, 8)
    codes = _look_up("IQ2_S", _index(low, _unpack(high, 2))) + 4 * _bits(signs)
    return _two_levels(codes, 1 + 2 * _unpack(scales, 4), scale)


def _iq3_xxs(blocks: Array) -> Fields:
    scale, points, words = _cut(blocks, 2, 64)
    signs, scales = _signs_and_scales(words.view(np.uint32))
    return _two_levels(_look_up("IQ3_XXS", points) + 8 * signs, scales, scale)


def _iq3_s(blocks: Array) -> Fields:
    scale, low, high, signs, scales = _cut(blocks, 2, 64, 8, 32)
    codes = _look_up("IQ3_S", _index(low, _bits(high))) + 8 * _bits(signs)
    return _two_levels(codes, 1 + 2 * _unpack(scales, 4), scale)


def _iq1_s(blocks: Array) -> Fields:
    scale, low, groups = _cut(blocks, 2, 32)
    words = groups.view(np.uint16)
    points = _look_up("IQ1_S", _index(low, _fields_of_words(words, (0, 3, 6, 9), 3)))
    is_lowered = (words >> 15).astype(np.uint8)
    return _two_levels(points + 4 * is_lowered.repeat(32, 1), 1 + 2 * _field(words, 12, 3), scale)


def _iq1_m(blocks: Array) -> Fields:
    """The block's scale is spread over the top nibbles of the four words that hold the groups' scales."""
    low, high, scales = _cut(blocks, 32, 16)
    nibbles, words = _unpack(high, 4), scales.view(np.uint16)
    scale = (words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(1, np.uint16, keepdims=True)
    codes = _look_up("IQ1_S", _index(low, nibbles & 7)) + 4 * (nibbles >> 3).repeat(8, 1)
    return _two_levels(codes, 1 + 2 * _fields_of_words(words, (0, 3, 6, 9), 3), scale)


def _index(low: Array, high: Array) -> Array:
    return low + (high.astype(np.uint16) << 8)


def _integer(bits: int, group_size: int, zero_point: ZeroPoint = "middle", scale_bits: int = 0) -> WeightSpec:
    return WeightSpec("integer", 0, 0, bits, group_size, zero_point=zero_point, scale_bits=scale_bits)


def _codebook(bits: int, group_size: int, scale_bits: int = 0) -> WeightSpec:
    return WeightSpec("codebook", 0, 0, bits, group_size, scale_bits=scale_bits)


def _signed(magnitudes: Sequence[float], unit: float = 1) -> list[float]:
    return [sign * unit * magnitude for sign in (1, -1) for magnitude in magnitudes]


IQ1_LEVELS = [level + shift for shift in (1 / 8, -1 / 8) for level in (-1, 0, 1, 0)]
IQ2_LEVELS = _signed((8, 25, 43, 0), 1 / 8)
_BLOCK_TYPES = (
    BlockType("Q1_0", _integer(2, 128), _q1_0),
    BlockType("Q2_0", _integer(2, 64), _q2_0),
    BlockType("Q4_0", _integer(4, 32), _q4_0),
    BlockType("Q4_1", _integer(4, 32, "offset"), _q4_1),
    BlockType("Q5_0", _integer(5, 32), _q5_0),
    BlockType("Q5_1", _integer(5, 32, "offset"), _q5_1),
    BlockType("Q8_0", _integer(8, 32), _q8_0),
    BlockType("Q2_K", _integer(2, 16, "offset", 4), _q2_k),
    BlockType("Q3_K", _integer(3, 16, "middle", 6), _q3_k),
    BlockType("Q4_K", _integer(4, 32, "offset", 6), _q4_k),
    BlockType("Q5_K", _integer(5, 32, "offset", 6), _q5_k),
    BlockType("Q6_K", _integer(6, 16, "middle", 8), _q6_k),
    BlockType("TQ1_0", _integer(2, 256), _tq1_0),
    BlockType("TQ2_0", _integer(2, 256), _tq2_0),
    BlockType("IQ1_S", _codebook(3, 32, 6), _iq1_s, IQ1_LEVELS),
    BlockType("IQ1_M", _codebook(3, 16, 6), _iq1_m, IQ1_LEVELS),
    BlockType("IQ2_XXS", _codebook(3, 32, 6), _iq2_xxs, IQ2_LEVELS),
    BlockType("IQ2_XS", _codebook(3, 16, 6), _iq2_xs, IQ2_LEVELS),
    BlockType("IQ2_S", _codebook(3, 16, 6), _iq2_s, IQ2_LEVELS),
    BlockType("IQ3_XXS", _codebook(4, 32, 6), _iq3_xxs, _signed((4, 12, 20, 28, 36, 44, 52, 62), 1 / 4)),
    BlockType("IQ3_S", _codebook(4, 32, 6), _iq3_s, _signed(range(1, 16, 2))),
    BlockType("IQ4_NL", _codebook(4, 32), _q4_0, IQ4_LEVELS),
    BlockType("IQ4_XS", _codebook(4, 32, 6), _iq4_xs, IQ4_LEVELS),
    BlockType("MXFP4", _codebook(4, 32), _mxfp4, _signed(E2M1_MAGNITUDES)),
    BlockType("NVFP4", _codebook(4, 16), _nvfp4, _signed(E2M1_MAGNITUDES)),
)
BLOCK_TYPES = {block_type.name: block_type for block_type in _BLOCK_TYPES}
