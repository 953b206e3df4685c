"""The values that each group may take in one of ggml's block types: a level times a scale, plus an offset."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from nybble.kernels.weights import SUPER_BLOCK, CodebookWeight, IntegerWeight, QuantizedWeight
from nybble.quant.formats.ggml import BLOCK_TYPES, BlockType
from nybble.quant.methods.grid import extremes, float16_scales, reciprocal


@dataclass(frozen=True)
class GgmlSpec:
    name: str
    column_order: tuple[int, ...] | None = None  # the weight's columns as the file has them, where blocks span others

    @property
    def block_type(self) -> BlockType:
        return BLOCK_TYPES[self.name]

    @property
    def bits(self) -> int:
        return self.block_type.template.bits

    @property
    def group_size(self) -> int:
        return self.block_type.template.group_size

    @property
    def has_offsets(self) -> bool:
        return self.block_type.template.zero_point == "offset"

    @property
    def zero_code(self) -> int:
        return 0 if self.has_offsets else 2 ** (self.bits - 1)

    @cached_property
    def levels(self) -> list[float]:
        """In rising order. llama.cpp writes no -128, which a kernel that negates bytes cannot take."""
        return list(self.block_type.levels or range(max(-self.zero_code, -127), 2**self.bits - self.zero_code))

    @property
    def step(self) -> float:
        """Between levels, on average."""
        return (self.levels[-1] - self.levels[0]) / (len(self.levels) - 1)

    def table(self, device: torch.device) -> Tensor | None:
        """The levels, unless they are just the whole numbers in their range."""
        return torch.tensor(self.levels, dtype=torch.float32, device=device) if self.block_type.levels else None

    def groups(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, self.group_size))

    def spanning(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The scales that just reach each group's values, and the middle of those values."""
        low, high = extremes(self.groups(values))
        lowest, highest = self.levels[0], self.levels[-1]
        if self.has_offsets:
            return (high - low) / highest, (high + low) / 2
        # There is one more level below zero than above. A negative scale turns it to the side that needs it.
        top = min(highest + self.step / 2, -lowest)
        upright, turned = torch.maximum(low / lowest, high / top), torch.maximum(high / -lowest, low / -top)
        return upright.where(upright <= turned, -turned), (high + low) / 2

    def noise(self, values: Tensor) -> Tensor:
        """[N, groups]: the squared error that a weight can expect."""
        return (self.spanning(values)[0][..., 0] * self.step).square() / 12


@dataclass(frozen=True)
class Stored:
    """How a type keeps its scales, or its offsets: as float16, or as small multiples of a super-block's float16."""

    multiples: range | None = None
    units: Tensor | None = None  # [N, super-blocks, 1]

    @classmethod
    def reaching(cls, spec: GgmlSpec, values: Tensor) -> Self:
        """values: [N, groups, 1], all of one sign if the type's multiples have none."""
        template = spec.block_type.template
        if not template.scale_bits:
            return cls()
        blocks = values.view(len(values), -1, SUPER_BLOCK // spec.group_size)
        peaks, multiples = blocks.gather(2, blocks.abs().argmax(2, keepdim=True)), template.scale_range
        return cls(multiples, float16_scales(peaks / (multiples[0] or multiples[-1])))

    def nearest(self, values: Tensor) -> Tensor:
        if self.units is None:
            return float16_scales(values)
        return (self._multiples(values) * self.units).view_as(values)

    def fields(self, name: str, values: Tensor) -> dict[str, Tensor]:
        if self.units is None:
            return {name: values[..., 0]}
        return {name: self._multiples(values).flatten(1).to(torch.int8), f"super_{name}": self.units[..., 0].half()}

    def _multiples(self, values: Tensor) -> Tensor:
        """Only 0 becomes 0: a group with a scale can still round to zero, and can take up the others' errors."""
        assert self.multiples and self.units is not None
        exact = values.reshape(*self.units.shape[:2], -1) * reciprocal(self.units)
        return exact.abs().round_().clamp_min_(1).mul_(exact.sign()).clamp_(self.multiples[0], self.multiples[-1])


@dataclass(frozen=True)
class BlockGrid:
    """A scale of 0 marks a group that must stay all zero."""

    spec: GgmlSpec
    stored_scales: Stored
    stored_offsets: Stored
    scales: Tensor  # [N, groups, 1] float32, each exactly as a file has it
    offsets: Tensor  # likewise. Zeros in a type that has none

    @property
    def middles(self) -> Tensor:
        """Halfway between each group's ends, in a type with offsets."""
        return self.offsets + self.scales * (self.spec.levels[-1] / 2)

    def moved(self, scales: Tensor, middles: Tensor) -> Self:
        """As near to these as the type can store."""
        grid = replace(self, scales=self.stored_scales.nearest(scales))
        if not self.spec.has_offsets:
            return grid
        offsets = (middles - grid.scales * (self.spec.levels[-1] / 2)) * (grid.scales != 0)
        return replace(grid, offsets=self.stored_offsets.nearest(offsets))

    def less_offsets(self, values: Tensor) -> Tensor:
        return (self.spec.groups(values) - self.offsets).flatten(1) if self.spec.has_offsets else values

    def levels(self, values: Tensor) -> Tensor:
        """The nearest level to each of [N, K] values."""
        exact = (self.spec.groups(self.less_offsets(values)) * reciprocal(self.scales)).flatten(1)
        table = self.spec.table(values.device)
        if table is None:
            return exact.round_().clamp_(self.spec.levels[0], self.spec.levels[-1])
        return table[_nearest_index(exact, table)]

    def values(self, levels: Tensor) -> Tensor:
        return torch.addcmul(self.offsets, self.spec.groups(levels), self.scales).flatten(1)

    def per_group(self) -> Tensor:
        """[4, N, groups]: the scale, its reciprocal, and the lowest and the highest level."""
        ends = [torch.full_like(self.scales, self.spec.levels[end]) for end in (0, -1)]
        return torch.stack([self.scales, reciprocal(self.scales), *ends])[..., 0]

    def encode(self, levels: Tensor) -> QuantizedWeight:
        """What reading the blocks of a file would give."""
        spec, table = self.spec, self.spec.table(levels.device)
        fields: dict[str, Any] = self.stored_scales.fields("scales", self.scales)
        if spec.has_offsets:
            fields |= self.stored_offsets.fields("offsets", self.offsets)
        fields |= {"bits": spec.bits, "group_size": spec.group_size, "scale_bits": spec.block_type.template.scale_bits}
        if table is None:
            return IntegerWeight(codes=(levels + spec.zero_code).to(torch.uint8), **fields)
        return CodebookWeight(codes=_nearest_index(levels, table).to(torch.uint8), codebook=table, **fields)


def _nearest_index(values: Tensor, table: Tensor) -> Tensor:
    return torch.bucketize(values, (table[1:] + table[:-1]) / 2, out_int32=True)
