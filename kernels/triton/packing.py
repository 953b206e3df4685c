"""Repacks a weight at load, so that a tile is one contiguous read and unpacks straight into tensor-core registers."""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels import trellis
from nybble.kernels.layout import round_up, split_scales, widen_groups, widened
from nybble.kernels.memory import allocate, stack_parts
from nybble.kernels.triton.device import Gpu
from nybble.kernels.triton.eight_bit import SHIFTED_FP8_UNIT
from nybble.kernels.triton.trellis_unpacking import LEVEL_UNIT
from nybble.kernels.weights import (
    CodebookWeight,
    DenseWeight,
    Kind,
    QuantizedWeight,
    TrellisWeight,
    Weight,
    WeightSpec,
    ZeroPoint,
    row_slices,
)

SMALLEST_GROUP = 16
MAX_PADDING = 1.25
MAX_GGUF_PADDING = 1.025  # these weights must stay within a tenth of their file's size
GPU_SLICE_ELEMENTS = 2**23  # in smaller slices, packing would wait for its launches


class TritonLayout(NamedTuple):
    """How a weight is stored. Kernels take it as one compile-time constant."""

    kind: Kind
    bits: int
    num_rows: int
    num_inputs: int
    width: int  # the inputs, and the padding of any widened groups
    tile_k: int  # the columns that one trip round the main loop multiplies
    num_k_tiles: int
    num_words: int  # in one row of a K-tile
    group: int  # divides `tile_k`; a longer group repeats its scale
    scale_per_row: bool  # every K-tile reads the same scale
    zero_point: ZeroPoint | None  # None if the codes are not unsigned integers
    group_values: int  # 1 for a scale alone, or 2 with a zero or an offset
    value_bits: int  # 16 for floats, and 4 or 8 for the integers of two-level scales
    lowest_value: int  # of those integers, which are stored from 0 up
    num_group_words: int  # in one row of a K-tile
    num_super_blocks: int
    reordered: bool
    eight_bit_inputs: bool  # and the GPU multiplies in 8 bits
    native_fp8: bool
    via_float16: bool  # bfloat16 has too few bits for a byte, and AMD has no fast arithmetic in it
    ptx: bool
    # Eight int32: the low bytes of the sixteen 16-bit levels, then the high bytes. Or a trellis code's magnitudes.
    codebook: tuple[int, ...] = ()


@dataclass(frozen=True)
class TritonWeight:
    layout: TritonLayout
    bias: Tensor | None
    words: Tensor  # [K-tiles, N, words]: bit fields, or whole bytes or floats
    groups: Tensor | None = None  # [K-tiles * group words + super-blocks, N] int32: see `_pack_groups`
    factors: Tensor | None = None  # [N] float32: multiplies all the scales of a row
    column_order: Tensor | None = None  # [width] int32: the input that each column takes, or -1 for padding
    input_scales: Tensor | None = None  # [K] float32: of a trellis weight, before the inputs' rotation
    output_scales: Tensor | None = None  # [N] float32: after the outputs' rotation

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def _choose_tile_k(spec: WeightSpec) -> int:
    """Narrower K-tiles keep a small weight from being mostly padding, and a dense tile within shared memory."""
    if spec.kind == "trellis":  # no padding, which `rotate_inputs` relies on
        return math.gcd(spec.in_features, 2 * trellis.BLOCK)
    width, choices = spec.in_features, (64,) if spec.kind == "dense" else (128, 64)
    is_like_gguf = spec.group_size <= 32 and (spec.kind == "codebook" or spec.zero_point != "stored")
    max_padding = MAX_GGUF_PADDING if is_like_gguf else MAX_PADDING
    return next((tile_k for tile_k in choices if round_up(width, tile_k) <= max_padding * width), 32)


def choose_layout(spec: WeightSpec, dtype: torch.dtype, gpu: Gpu) -> TritonLayout:
    stored = widened(spec, SMALLEST_GROUP)
    width, tile_k = stored.in_features, _choose_tile_k(stored)
    bits = min(spec.bits, dtype.itemsize * 8)
    group = tile_k if spec.num_groups == 1 else math.gcd(stored.group_size, tile_k)
    eight_bit_inputs = spec.eight_bit_inputs and group == tile_k and (spec.kind == "integer" or gpu.has_fp8)
    word_bits = bits if eight_bit_inputs else {"integer": 16, "codebook": 16, "trellis": 32}.get(spec.kind, bits)
    zero_point = spec.zero_point if spec.kind == "integer" and not eight_bit_inputs else None
    group_values = 2 if zero_point in ("stored", "offset") else 1
    value_bits = round_up(spec.scale_bits, 4) or 16
    return TritonLayout(
        kind=spec.kind,
        bits=bits,
        num_rows=spec.out_features,
        num_inputs=spec.in_features,
        width=width,
        tile_k=tile_k,
        num_k_tiles=-(-width // tile_k),
        num_words=tile_k * bits // word_bits,
        group=group,
        scale_per_row=spec.num_groups == 1 and zero_point != "offset",
        zero_point=zero_point,
        group_values=group_values,
        value_bits=value_bits,
        lowest_value=spec.scale_range.start if spec.scale_bits else 0,
        num_group_words=-(-(tile_k // group * group_values * value_bits) // 32),
        num_super_blocks=spec.num_super_blocks,
        reordered=stored.reordered,
        eight_bit_inputs=eight_bit_inputs,
        native_fp8=spec.kind == "fp8" and gpu.has_fp8,
        via_float16=dtype == torch.bfloat16 and (bits == 8 or (spec.kind in ("integer", "trellis") and gpu.is_amd)),
        ptx=gpu.isa.ptx,
        codebook=_pack_magnitudes(bits) if spec.kind == "trellis" else (),
    )


def _pack_magnitudes(bits: int) -> tuple[int, ...]:
    """Fewer than 32 are there several times."""
    return struct.unpack("<8i", bytes(trellis.MAGNITUDES[bits]) * 2 ** (4 - bits))


def _shapes(layout: TritonLayout, dense_dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    integer_dtype = torch.int8 if layout.eight_bit_inputs else torch.int16
    word_dtype = {"dense": dense_dtype, "fp8": torch.uint8, "trellis": torch.int32}.get(layout.kind, integer_dtype)
    shapes: dict = {"words": ((layout.num_k_tiles, layout.num_rows, layout.num_words), word_dtype)}
    if layout.kind == "trellis":
        shapes["factors"] = shapes["output_scales"] = (layout.num_rows,), torch.float32
        shapes["input_scales"] = (layout.width,), torch.float32
    elif layout.kind != "dense":
        num_group_words = 1 if layout.scale_per_row else layout.num_k_tiles * layout.num_group_words
        shapes["groups"] = (num_group_words + layout.num_super_blocks, layout.num_rows), torch.int32
        shapes["factors"] = (layout.num_rows,), torch.float32
    if layout.reordered:
        shapes["column_order"] = (layout.width,), torch.int32
    return shapes


def count_bytes(layout: TritonLayout) -> int:
    shapes = _shapes(layout, torch.float32 if layout.bits == 32 else torch.float16)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())


def _fields(codes: Tensor, shifts: range) -> Tensor:
    """Cut the last axis into equal runs, and lay run i into the words at shifts[i]."""
    runs = codes.unflatten(-1, (len(shifts), -1)).unbind(-2)
    words = torch.zeros_like(runs[0])
    for run, shift in zip(runs, shifts, strict=True):
        words |= run << shift
    return words


def _pack_codes(codes: Tensor, layout: TritonLayout) -> Tensor:
    """[rows, K-tiles, tile_k] codes as [rows, K-tiles, words]. `unpacking.py` is the inverse.

    Codes become the nibbles or the bytes of words. Those that fill neither are stored as one or two bit planes of such
    words, each folded so that no bit is idle.
    """
    if layout.kind == "fp8":
        return codes
    if layout.eight_bit_inputs:
        return (codes ^ 0x80).view(torch.int8)
    field_bits = 4 if layout.bits <= 4 else 8
    low_bits = field_bits if layout.bits == field_bits else field_bits // 2

    def folded(plane: Tensor, num_bits: int) -> Tensor:
        return _fields(_fields(plane.short(), range(0, 16, field_bits)), range(0, field_bits, num_bits))

    if layout.bits == low_bits:
        return folded(codes, low_bits)
    return torch.cat([folded(codes & 2**low_bits - 1, low_bits), folded(codes >> low_bits, layout.bits - low_bits)], -1)


def _pack_symbols(symbols: Tensor, bits: int) -> Tensor:
    """[rows, K-tiles, tile_k] trellis symbols as [rows, K-tiles, words]. `trellis_unpacking.py` is the inverse.

    First come the two low bits of each 16 symbols, as the hash takes them. Then the same 16 have a word with a nibble
    for each two: whether they are negative, and whether their magnitudes are in the table's upper half. At 3 bits
    there are only signs, and the upper half of that word is folded into the lower.
    """
    symbols = symbols.unflatten(-1, (-1, trellis.WORD)).int()
    lower = _fields(symbols & 3, range(0, 32, 2)).squeeze(-1)
    if bits == 2:
        return lower
    negative = symbols >> (bits - 1) ^ 1
    flags = negative if bits == 3 else negative | (symbols >> 2 & 1 ^ negative) << 2
    upper = _fields(flags[..., ::2] | flags[..., 1::2] << 1, range(0, 32, 4)).squeeze(-1)
    return torch.cat([lower, upper if bits == 4 else (upper | upper >> 14).short().view(torch.int32)], -1)


def _group_words(values: Tensor, layout: TritonLayout) -> Tensor:
    """[rows, groups, values] int16 as [rows, words] int32. 16-bit loads would go through shared memory."""
    values = values.view(len(values), -1, layout.tile_k // layout.group * layout.group_values)
    values = functional.pad(values, (0, -values.shape[-1] % (32 // layout.value_bits)))
    return _fields(values, range(0, 16, layout.value_bits)).view(torch.int32).flatten(1)


def _pack_groups(weight: QuantizedWeight, layout: TritonLayout) -> tuple[Tensor, Tensor]:
    """The rows' factors, and their words: [rows, K-tiles * group words + super-blocks].

    A group has a float16 scale, and then float16(1024 + zero) or a float16 offset, if it has either. Two-level values
    are fields of half words instead, as codes are. A super-block's word has the float16 that multiplies each half.
    """
    tensors = weight.row_tensors
    names = ("scales", "offsets") if layout.zero_point == "offset" else ("scales",)
    floats = torch.stack([tensors[f"super_{name}" if layout.num_super_blocks else name] for name in names], -1)
    factors, halves = split_scales(floats.flatten(1).float())
    halves = halves.view(floats.shape)
    if layout.num_super_blocks:
        integers = torch.stack([tensors[name] for name in names], -1).short() - layout.lowest_value
        super_words = halves.expand(-1, -1, 2).contiguous().view(torch.int32).flatten(1)
        return factors, torch.cat([_group_words(integers, layout), super_words], 1)
    if layout.zero_point == "stored":
        halves = torch.cat([halves, tensors["zeros"].half()[..., None] + 1024], -1)
    if not layout.scale_per_row:
        first_columns = torch.arange(0, layout.num_k_tiles * layout.tile_k, layout.group, device=halves.device)
        halves = halves[:, (first_columns // weight.group_size).clamp_max(halves.shape[1] - 1)]
    return factors, _group_words(halves.view(torch.int16), layout)


def _pack_codebook(codebook: Tensor, dtype: torch.dtype) -> tuple[tuple[int, ...], float]:
    """The levels, brought to at most 1 so that a scaled one cannot overflow, and what they were divided by.

    Eight levels are there twice, so that a nibble's top bit does not matter.
    """
    codebook = codebook.repeat(16 // len(codebook))
    unit = 2.0 ** math.frexp(float(codebook.abs().max()))[1]
    levels = (codebook / unit).to(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16)
    return tuple(levels.view(torch.uint8).view(16, 2).T.flatten().view(torch.int32).tolist()), unit


def _in_k_tiles(values: Tensor, layout: TritonLayout) -> Tensor:
    padding = layout.num_k_tiles * layout.tile_k - layout.width
    return functional.pad(values, (0, padding)).unflatten(1, (-1, layout.tile_k))


def allocate_tensors(
    layout: TritonLayout, device: torch.device, dense_dtype: torch.dtype = torch.float16
) -> dict[str, Tensor]:
    return {name: allocate(shape, dtype, device) for name, (shape, dtype) in _shapes(layout, dense_dtype).items()}


def _packing_slices(layout: TritonLayout, gpu: Gpu) -> Iterator[slice]:
    min_rows = 1 if gpu.device.type == "cpu" else -(-GPU_SLICE_ELEMENTS // layout.width)
    return row_slices(layout.num_rows, layout.width, min_rows)


def _pack_trellis(weight: TrellisWeight, layout: TritonLayout, gpu: Gpu) -> dict[str, Tensor]:
    """The rotated inputs are 16-bit floats, so their scales are brought to about 1, whatever size they were given."""
    tensors = allocate_tensors(layout, gpu.device)
    for rows in _packing_slices(layout, gpu):
        symbols = _in_k_tiles(weight.codes[rows].to(gpu.device), layout)
        tensors["words"][:, rows] = _pack_symbols(symbols, layout.bits).transpose(0, 1)
    unit = 2.0 ** math.frexp(float(weight.input_scales.abs().median()))[1]
    tensors["input_scales"][:] = weight.input_scales / unit
    tensors["factors"][:] = weight.scales[:, 0] * (unit * LEVEL_UNIT)
    tensors["output_scales"][:] = weight.output_scales
    return tensors


def _pack_quantized(weight: QuantizedWeight, layout: TritonLayout, unit: float, gpu: Gpu) -> dict[str, Tensor]:
    """The kernel will decode each level divided by `unit`."""
    tensors = allocate_tensors(layout, gpu.device)
    for rows in _packing_slices(layout, gpu):
        part = widen_groups(weight.rows(rows), SMALLEST_GROUP)
        uploaded: dict = {name: tensor.to(gpu.device) for name, tensor in part.row_tensors.items()}
        part = replace(part, **uploaded)
        tensors["words"][:, rows] = _pack_codes(_in_k_tiles(part.codes, layout), layout).transpose(0, 1)
        factors, group_words = _pack_groups(part, layout)
        tensors["groups"][:, rows] = group_words.T
        tensors["factors"][rows] = factors * unit
    if part.column_order is not None:
        tensors["column_order"][:] = part.column_order
    return tensors


def pack(weight: Weight, bias: Tensor | None, dtype: torch.dtype, gpu: Gpu) -> TritonWeight:
    layout = choose_layout(weight.spec, dtype, gpu)
    unit = SHIFTED_FP8_UNIT if layout.kind == "fp8" and not layout.native_fp8 else 1.0
    if isinstance(weight, CodebookWeight):
        codebook, unit = _pack_codebook(weight.codebook[: 2**weight.bits], dtype)
        layout = layout._replace(codebook=codebook)
    if isinstance(weight, DenseWeight):  # values take the activations' type, unless that would widen them
        dense_dtype = dtype if layout.bits == 8 * dtype.itemsize else weight.values.dtype
        tensors = allocate_tensors(layout, gpu.device, dense_dtype)
        for rows in row_slices(layout.num_rows, layout.width):
            tensors["words"][:, rows] = _in_k_tiles(weight.values[rows], layout).transpose(0, 1)
    elif isinstance(weight, TrellisWeight):
        tensors = _pack_trellis(weight, layout, gpu)
    else:
        tensors = _pack_quantized(weight, layout, unit, gpu)
    return TritonWeight(layout, None if bias is None else bias.contiguous().to(gpu.device), **tensors)


def pack_experts(
    experts: Iterable[tuple[Weight, Tensor | None]], count: int, dtype: torch.dtype, gpu: Gpu
) -> TritonWeight:
    """Each tensor gets a leading dimension."""
    layouts = set()

    def tensors() -> Iterator[dict[str, Tensor]]:
        for weight, bias in experts:
            packed = pack(weight, bias, dtype, gpu)
            layouts.add(packed.layout)
            yield packed.tensors

    stacks = stack_parts(tensors(), count, partial(allocate, device=gpu.device))
    [layout] = layouts
    return TritonWeight(layout, stacks.pop("bias", None), **stacks)
