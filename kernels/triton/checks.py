"""Checks the calls of a model's real steps. Their packed weights and fused inputs are decoded with torch's own ops."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nybble.kernels import trellis
from nybble.kernels.backend import CACHE_CODE_LIMITS, Backend
from nybble.kernels.checks import OpChecker
from nybble.kernels.triton.eight_bit import SHIFTED_FP8_UNIT
from nybble.kernels.triton.fusion import GemmInput
from nybble.kernels.triton.packing import TritonWeight
from nybble.kernels.triton.trellis_unpacking import LEVEL_UNIT
from nybble.kernels.weights import TrellisWeight, WeightSpec

# Wider than for random weights: a trained one has outliers, and a false alarm would slow every step.
ROUNDING = {torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.float32: 2e-3}
EIGHT_BIT_ROUNDING = 8e-2
NUM_RUNS_ON_GPU = 20


@dataclass(frozen=True)
class DecodedWeight:
    """Stands where the reference's own packed weight does."""

    packed: TritonWeight
    dtype: torch.dtype  # of the activations, and so of a codebook's levels

    @property
    def spec(self) -> WeightSpec:
        layout = self.packed.layout
        return WeightSpec(layout.kind, layout.num_rows, layout.num_inputs, layout.bits, layout.num_inputs)

    @property
    def bias(self) -> Tensor | None:
        return self.packed.bias

    def experts(self) -> "list[DecodedWeight]":
        stacks = {name: value for name, value in vars(self.packed).items() if isinstance(value, Tensor)}
        return [
            DecodedWeight(replace(self.packed, **dict(zip(stacks, parts, strict=True))), self.dtype)
            for parts in zip(*stacks.values(), strict=True)
        ]

    def rows(self, index: slice | Tensor) -> Tensor:
        """These rows in float32."""
        weight, layout = self.packed, self.packed.layout
        if layout.kind == "trellis":
            return _trellis_rows(weight, index).dequantize()
        values = self._levels(weight.words[:, index].transpose(0, 1)).flatten(1)
        if weight.groups is not None and weight.factors is not None:
            entries = self._group_values(weight.groups[:, index].T.contiguous())
            scales, others = entries[..., :1], entries[..., 1:]
            values = values.unflatten(1, (entries.shape[1], -1))
            if layout.zero_point == "offset":
                values = values * scales + others
            elif layout.zero_point == "stored":
                values = (values - (others - 1024)) * scales
            else:
                values = (values - (2 ** (layout.bits - 1) if layout.zero_point else 0)) * scales
            values = values.flatten(1) * weight.factors[index, None]
        return _in_input_order(values[:, : layout.width], weight)

    def _group_values(self, words: Tensor) -> Tensor:
        """[rows, groups, values] float32."""
        layout, count = self.packed.layout, self.packed.layout.tile_k // self.packed.layout.group
        halves = words.flatten().clone().view(torch.int16).view(len(words), -1)
        halves, units = halves.tensor_split([halves.shape[1] - 2 * layout.num_super_blocks], 1)
        halves = halves.unflatten(1, (-1, 2 * layout.num_group_words))
        if layout.num_super_blocks:
            values = _fields(halves, range(0, 16, layout.value_bits), 2**layout.value_bits - 1) + layout.lowest_value
        else:
            values = halves.view(torch.float16)
        values = values[..., : count * layout.group_values].float()
        if layout.num_super_blocks:
            units = units.view(torch.float16).unflatten(1, (-1, 1, 2))
            values = values.reshape(len(words), layout.num_super_blocks, -1, 2) * units
        return values.reshape(len(words), -1, layout.group_values)

    def _levels(self, words: Tensor) -> Tensor:
        layout = self.packed.layout
        if layout.kind == "fp8":
            return words.view(torch.float8_e4m3fn).float() / (1 if layout.native_fp8 else SHIFTED_FP8_UNIT)
        if layout.kind == "dense" or layout.eight_bit_inputs:
            return words.float()
        field_bits = 4 if layout.bits <= 4 else 8
        low_bits = field_bits if layout.bits == field_bits else field_bits // 2
        low, high = words.int().tensor_split([layout.tile_k * low_bits // 16], -1)
        codes = _plane(low, low_bits, field_bits)
        if layout.bits > low_bits:
            codes |= _plane(high, layout.bits - low_bits, field_bits) << low_bits
        if layout.kind == "integer":
            return codes.float()
        planes = torch.tensor(layout.codebook, dtype=torch.int32, device=words.device).view(torch.uint8).view(2, 16)
        levels = planes.T.flatten().view(torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float16)
        return levels.float()[codes]


def _fields(words: Tensor, shifts: range, mask: int) -> Tensor:
    return torch.cat([(words >> shift) & mask for shift in shifts], -1)


def _plane(words: Tensor, num_bits: int, field_bits: int) -> Tensor:
    """These bits of each column's code."""
    return _fields(_fields(words, range(0, field_bits, num_bits), -1), range(0, 16, field_bits), 2**num_bits - 1)


def _trellis_rows(weight: TritonWeight, index: slice | Tensor) -> TrellisWeight:
    """Of whole blocks."""
    assert weight.factors is not None and weight.output_scales is not None and weight.input_scales is not None
    bits, words = weight.layout.bits, weight.words[:, index].transpose(0, 1)
    lower, upper = words.tensor_split([weight.layout.tile_k // trellis.WORD], -1)
    symbols = _fields(lower[..., None], range(0, 32, 2), 3)
    if bits > 2:
        if bits == 3:
            upper = _fields(upper[..., None], range(0, 32, 16), 0xFFFF).flatten(-2)
            upper = upper & 0x3333 | (upper & 0xCCCC) << 14
        nibbles = _fields(upper[..., None], range(0, 32, 4), 15)
        flags = _fields(nibbles[..., None], range(2), 5).flatten(-2)
        symbols |= (~flags & 1) << (bits - 1)
        if bits == 4:
            symbols |= (flags ^ flags << 2) & 4
    return TrellisWeight(
        codes=symbols.flatten(1).to(torch.uint8),
        bits=bits,
        scales=weight.factors[index, None] / LEVEL_UNIT,
        output_scales=weight.output_scales[index],
        input_scales=weight.input_scales,
    )


def _rotated_for(weight: TritonWeight | None, inputs: Tensor) -> Tensor:
    """As a trellis weight takes them. They are compared so, since undoing small scales would magnify their rounding."""
    if weight is None or weight.input_scales is None:
        return inputs
    words = trellis.rotate(inputs * weight.input_scales).unflatten(1, (weight.layout.num_k_tiles, -1, 4, 2, 2))
    return words.permute(0, 1, 5, 3, 2, 4).flatten(1)


def _in_input_order(columns: Tensor, weight: TritonWeight | None) -> Tensor:
    """From the weight's own order of columns, which may have padding."""
    if weight is None or weight.column_order is None:
        return columns
    order = weight.column_order.long()
    inputs = columns.new_empty(len(columns), weight.layout.num_inputs)
    inputs[:, order[order >= 0]] = columns[:, order >= 0]
    return inputs


class StartupChecker(OpChecker):
    exact = False  # the vendor's GEMM need not repeat bit for bit
    cache_rounding = EIGHT_BIT_ROUNDING

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, NUM_RUNS_ON_GPU if backend.device.type == "cuda" else 1)
        self._rounding = ROUNDING[backend.dtype]

    def _reference_weight(self, weight: TritonWeight) -> DecodedWeight | list[DecodedWeight]:
        decoded = DecodedWeight(weight, self.backend.dtype)
        return decoded.experts() if weight.words.ndim == 4 else decoded

    def _allowed(self, weight: TritonWeight | None) -> float:
        return self._rounding + (EIGHT_BIT_ROUNDING if weight and weight.layout.eight_bit_inputs else 0)

    def _quantized_for(self, next_weight: TritonWeight | None, values: Tensor) -> Tensor:
        """Beside one large channel, rounding to INT8 rightly moves the others a long way."""
        if next_weight is None or not (next_weight.layout.eight_bit_inputs and next_weight.layout.kind == "integer"):
            return _rotated_for(next_weight, values)
        steps = values.abs().amax(1, keepdim=True).clamp_min(1e-12) / CACHE_CODE_LIMITS["int8"]
        return (values / steps).round() * steps

    def _floats(self, x: Tensor | GemmInput, next_weight: TritonWeight | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return _rotated_for(next_weight, x.sum(0) if x.ndim == 3 else super()._floats(x))  # split-K partials
        values = super()._floats(x.values.view(torch.float8_e4m3fn) if x.values.dtype == torch.uint8 else x.values)
        return _in_input_order(values if x.scales is None else values * x.scales[:, None], next_weight)

    def _fill(self, x: Tensor | GemmInput, next_weight: TritonWeight | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return super()._fill(x)
        if next_weight and next_weight.input_scales is not None:
            inputs = super()._fill(x.values)
            x.values.copy_(_rotated_for(next_weight, inputs))
            return inputs
        self._fill_codes(x.values, x.scales)
        if next_weight and next_weight.column_order is not None:
            x.values.masked_fill_(next_weight.column_order < 0, 0)  # as the op before leaves the padding
        return self._floats(x, next_weight)
