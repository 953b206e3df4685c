"""The five weight types: what a format reader hands to a back end, one layer at a time.

A weight is [N, K], outputs by inputs. Codes take a byte each here, and only until a back end has packed them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor

from nybble.kernels import trellis

Kind = Literal["dense", "integer", "fp8", "codebook", "trellis"]
# As the files of the weights cache and of tuned tiles spell them.
STORED_KINDS = {"dense": "dense", "integer": "integer", "fp8": "fp8", "codebook": "table", "trellis": "trellis"}
# What an integer code is measured from: a whole number for each group, the middle code, or a float for each group.
ZeroPoint = Literal["stored", "middle", "offset"]
SUPER_BLOCK = 256  # the columns whose two-level scales share a float
SHARED_FIELDS = ("column_order", "codebook", "input_scales")  # the tensors that all rows of a weight have in common

# Row-by-row work goes in slices of this many weights, so that its temporaries stay in the L2 cache.
SLICE_ELEMENTS = 2**18


def row_slices(num_rows: int, width: int, multiple: int = 1) -> Iterator[slice]:
    step = max(SLICE_ELEMENTS // width // multiple, 1) * multiple
    return (slice(start, min(start + step, num_rows)) for start in range(0, num_rows, step))


@dataclass(frozen=True)
class WeightSpec:
    """A weight without its values: enough to name its kernel and count its bytes."""

    kind: Kind
    out_features: int
    in_features: int
    bits: int
    group_size: int  # at most in_features, and exactly that for dense weights; the last group may be short
    reordered: bool = False
    eight_bit_inputs: bool = False
    zero_point: ZeroPoint = "stored"  # of integer weights
    scale_bits: int = 0  # of two-level scales and offsets: 4, 6 or 8. With 0, each is a float

    @property
    def num_groups(self) -> int:
        return -(-self.in_features // self.group_size)

    @property
    def row_multiple(self) -> int:
        """The outputs that cannot be taken apart."""
        return trellis.BLOCK if self.kind == "trellis" else 1

    @property
    def num_super_blocks(self) -> int:
        return self.in_features // SUPER_BLOCK if self.scale_bits else 0

    @property
    def scale_range(self) -> range:
        """Of two-level scales and offsets. Beside offsets, scales have no sign."""
        lowest = 0 if self.zero_point == "offset" else -(2 ** (self.scale_bits - 1))
        return range(lowest, lowest + 2**self.scale_bits)

    def __str__(self) -> str:
        if self.kind == "dense":
            return f"dense {self.bits}-bit"
        if self.kind == "trellis":
            return f"{self.bits}-bit trellis"
        name = {"integer": f"INT{self.bits}", "fp8": "FP8", "codebook": f"{self.bits}-bit codebook"}[self.kind]
        groups = "per row" if self.num_groups == 1 else f"groups of {self.group_size}"
        offsets = ", offsets" if self.zero_point == "offset" else ""
        scales = f", {self.scale_bits}-bit scales" if self.scale_bits else ""
        order = ", act-order" if self.reordered else ""
        inputs = ", W8A8" if self.eight_bit_inputs else ""
        return f"{name}, {groups}{offsets}{scales}{order}{inputs}"


@dataclass(frozen=True)
class DenseWeight:
    values: Tensor  # [N, K] float16, bfloat16 or float32

    @property
    def row_tensors(self) -> dict[str, Tensor]:
        return {"values": self.values}

    @property
    def spec(self) -> WeightSpec:
        num_rows, width = self.values.shape
        return WeightSpec("dense", num_rows, width, 8 * self.values.itemsize, width)

    def rows(self, index: slice | Tensor) -> Self:
        return replace(self, values=self.values[index])

    def dequantize(self) -> Tensor:
        return self.values.float()

    def dequantize_rows(self, index: slice | Tensor) -> Tensor:
        return self.rows(index).dequantize()


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """W[n, column_order[k]] = level(codes[n, k]) * scales[n, k // group_size].

    Two-level scales are small integers, times one of `super_scales` for each SUPER_BLOCK of columns. K is then whole
    super-blocks, a group has 16 or 32 columns, and there are no `zeros`.
    """

    codes: Tensor  # [N, K] uint8
    scales: Tensor  # [N, groups] float32, of either sign. Two-level ones are int8: see `scale_range`
    group_size: int
    bits: int
    column_order: Tensor | None = None  # [K] int64; act-order checkpoints are sorted so that groups are contiguous
    eight_bit_inputs: bool = False  # W8A8: the checkpoint was made for inputs rounded to the type of its codes
    scale_bits: int = 0
    super_scales: Tensor | None = None  # [N, super-blocks] float16

    KIND: ClassVar[Kind]
    ROW_FIELDS: ClassVar[tuple[str, ...]] = ("codes", "scales", "super_scales")

    @property
    def row_tensors(self) -> dict[str, Tensor]:
        """Those with a row for each output."""
        return {name: tensor for name in self.ROW_FIELDS if (tensor := getattr(self, name)) is not None}

    @property
    def spec(self) -> WeightSpec:
        num_rows, width = self.codes.shape
        return WeightSpec(
            self.KIND,
            num_rows,
            width,
            self.bits,
            group_size=min(self.group_size, width),
            reordered=self.column_order is not None,
            eight_bit_inputs=self.eight_bit_inputs,
            scale_bits=self.scale_bits,
        )

    def rows(self, index: slice | Tensor) -> Self:
        tensors: dict = {name: tensor[index] for name, tensor in self.row_tensors.items()}
        return replace(self, **tensors)

    def float_scales(self) -> Tensor:
        """[N, groups] float32, with two levels multiplied out. That is exact."""
        return _multiplied_out(self.scales, self.super_scales)

    def dequantize(self) -> Tensor:
        """The float32 matrix. Call it on a few `rows` at a time."""
        values = self._values()
        if self.column_order is None:
            return values
        return torch.empty_like(values).index_copy_(1, self.column_order, values)

    def dequantize_rows(self, index: slice | Tensor) -> Tensor:
        """Any rows of the float32 matrix, even those that `rows` cannot take apart."""
        return self.rows(index).dequantize()

    def _values(self) -> Tensor:
        return self._levels().mul_(self._per_column(self.float_scales()))

    def _levels(self) -> Tensor:
        raise NotImplementedError

    def _per_column(self, per_group: Tensor) -> Tensor:
        width = self.codes.shape[1]
        return per_group[:, :, None].expand(-1, -1, min(self.group_size, width)).flatten(1)[:, :width]


@dataclass(frozen=True, kw_only=True)
class IntegerWeight(QuantizedWeight):
    """Codes of 2 to 6 bits or of 8, less a zero point: `zeros`, or else the middle code.

    With `offsets` there is no zero point, and a value is code * scale + offset. With `eight_bit_inputs` every zero
    is 128.
    """

    zeros: Tensor | None = None  # [N, groups] uint8
    offsets: Tensor | None = None  # [N, groups] float32. Two-level ones are int8
    super_offsets: Tensor | None = None  # [N, super-blocks] float16

    KIND = "integer"
    ROW_FIELDS = (*QuantizedWeight.ROW_FIELDS, "zeros", "offsets", "super_offsets")

    @property
    def spec(self) -> WeightSpec:
        if self.zeros is not None:
            return super().spec
        return replace(super().spec, zero_point="middle" if self.offsets is None else "offset")

    def zero_points(self) -> Tensor:
        """[N, groups] uint8, stored or not."""
        if self.zeros is not None:
            return self.zeros
        zero = 2 ** (self.bits - 1) if self.offsets is None else 0
        return torch.full_like(self.scales, zero, dtype=torch.uint8)

    def _values(self) -> Tensor:
        if self.offsets is None:
            return super()._values()
        return super()._values().add_(self._per_column(_multiplied_out(self.offsets, self.super_offsets)))

    def _levels(self) -> Tensor:
        return self.codes.float().sub_(self._per_column(self.zero_points().float()))


@dataclass(frozen=True, kw_only=True)
class Fp8Weight(QuantizedWeight):
    """E4M3 bytes, never the two NaN codes. A scale per tensor or per block is repeated for each of its rows."""

    bits: int = 8

    KIND = "fp8"

    def _levels(self) -> Tensor:
        return self.codes.view(torch.float8_e4m3fn).float()


@dataclass(frozen=True, kw_only=True)
class CodebookWeight(QuantizedWeight):
    """Indices of 3 or 4 bits into a list of values: NF4, FP4, NVFP4, GGUF's IQ types."""

    codebook: Tensor  # [16] float32, of which 3 bits reach the first 8
    bits: int = 4

    KIND = "codebook"

    def _levels(self) -> Tensor:
        return self.codebook[self.codes.int()]


@dataclass(frozen=True, kw_only=True)
class TrellisWeight(QuantizedWeight):
    """W = diag(output_scales) @ H @ diag(scales) @ levels @ H @ diag(input_scales), with one of `scales` for each row.

    The codes are symbols of 2, 3 or 4 bits. trellis.py says which levels they stand for, and H is its rotation.
    """

    output_scales: Tensor  # [N] float32
    input_scales: Tensor  # [K] float32
    group_size: int = 2**30  # a whole row

    KIND = "trellis"
    ROW_FIELDS = ("codes", "scales", "output_scales")

    def __post_init__(self) -> None:
        shape = len(self.output_scales), len(self.input_scales)
        if self.bits not in trellis.MAGNITUDES:
            raise ValueError(f"A trellis weight has 2, 3 or 4 bits, not {self.bits}.")
        if not trellis.fits_trellis(*shape):
            raise ValueError(f"A trellis weight's sides are multiples of {trellis.BLOCK}, and this one is {shape}.")

    def rows(self, index: slice | Tensor) -> Self:
        """Only whole blocks: the rotation mixes the rows of each."""
        chosen = self._row_numbers(index)
        if not torch.equal(chosen, _whole_blocks(chosen[:: trellis.BLOCK] // trellis.BLOCK)):
            raise ValueError(f"A trellis weight's rows can be taken or reordered only in blocks of {trellis.BLOCK}.")
        return super().rows(index)

    def dequantize_rows(self, index: slice | Tensor) -> Tensor:
        chosen = self._row_numbers(index)
        blocks, places = (chosen // trellis.BLOCK).unique(return_inverse=True)
        return self.rows(_whole_blocks(blocks)).dequantize()[places * trellis.BLOCK + chosen % trellis.BLOCK]

    def _row_numbers(self, index: slice | Tensor) -> Tensor:
        return torch.arange(len(self.codes), device=index.device if isinstance(index, Tensor) else "cpu")[index]

    def _values(self) -> Tensor:
        rotated_inputs = trellis.rotate(super()._values()).mul_(self.input_scales)
        return trellis.rotate(rotated_inputs.T).T.mul_(self.output_scales[:, None]).contiguous()

    def _levels(self) -> Tensor:
        return trellis.level_table(self.bits).to(self.codes.device)[trellis.level_indices(self.codes)]


def _whole_blocks(blocks: Tensor) -> Tensor:
    """The numbers of their rows."""
    return (blocks[:, None] * trellis.BLOCK + torch.arange(trellis.BLOCK, device=blocks.device)).flatten()


def _multiplied_out(per_group: Tensor, per_super_block: Tensor | None) -> Tensor:
    if per_super_block is None:
        return per_group
    return (per_group.unflatten(1, (per_super_block.shape[1], -1)) * per_super_block.float()[:, :, None]).flatten(1)


Weight = DenseWeight | IntegerWeight | Fp8Weight | CodebookWeight | TrellisWeight


def check_embedding(kind: Kind) -> None:
    if kind == "trellis":
        raise ValueError("A trellis weight cannot be an embedding: its rows are decoded only in whole blocks.")


def can_stack(first: Weight, second: Weight) -> bool:
    """Whether one weight can hold the rows of both, with no value changed."""
    if replace(first.spec, out_features=0) != replace(second.spec, out_features=0):
        return False
    if isinstance(first, DenseWeight) and isinstance(second, DenseWeight):
        return first.values.dtype == second.values.dtype
    shared = [name for name in SHARED_FIELDS if getattr(first, name, None) is not None]
    return all(torch.equal(getattr(first, name), getattr(second, name)) for name in shared)


def stack(weights: Sequence[Weight], concatenate: Callable[[list[Tensor]], Tensor] = torch.cat) -> Weight:
    first = weights[0]
    if len(weights) == 1:
        return first
    stacked: dict = {name: concatenate([getattr(weight, name) for weight in weights]) for name in first.row_tensors}
    return replace(first, **stacked)
