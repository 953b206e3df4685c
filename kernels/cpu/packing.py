"""Repacks weights into panels: runs of outputs that lie side by side in vector lanes.

csrc/panels.h has the layout of the codes, and csrc/scales.h that of the scales. csrc/trellis.h has a trellis weight's.
"""

import ctypes
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nybble.kernels.backend import KernelChoice
from nybble.kernels.cpu import calls
from nybble.kernels.cpu.arena import Arena
from nybble.kernels.cpu.calls import Native
from nybble.kernels.layout import round_up, split_scales, widen_groups, widened
from nybble.kernels.memory import allocate, allocate_to_fill, stack_parts
from nybble.kernels.trellis import level_table
from nybble.kernels.weights import (
    SUPER_BLOCK,
    CodebookWeight,
    DenseWeight,
    Fp8Weight,
    IntegerWeight,
    Kind,
    QuantizedWeight,
    TrellisWeight,
    Weight,
    WeightSpec,
    ZeroPoint,
    row_slices,
)

CHUNK = 32  # columns that are stored together, and inputs that share an int8 scale
HALF_CHUNK = 16  # the kernels can change scale this often
ROUND_COARSELY = 2  # COARSELY in csrc/linear_rounded.h
FP8_GROUP = 64  # FP8 values that share a step when they are held as int8


@dataclass(frozen=True, slots=True)
class CpuWeight:
    out_features: int
    in_features: int
    kind: Kind
    tensors: tuple[Tensor, ...]  # keeps alive what the descriptor points at
    descriptor: ctypes.Structure  # a `struct weight`, or for experts a `struct stack`


@dataclass(frozen=True)
class CpuLayout:
    """How one back end stores and multiplies one weight."""

    spec: WeightSpec  # an FP8 weight whose inputs are rounded is held as an integer one
    native: Native
    rounds_inputs: bool
    rounds_coarsely: bool = False

    @classmethod
    def of(cls, spec: WeightSpec, native: Native, may_round_inputs: bool, coarsely: bool = False) -> Self:
        rounds_inputs = may_round_inputs and spec.kind != "dense" and widened(spec, HALF_CHUNK) == spec
        if spec.kind == "fp8" and rounds_inputs:
            is_per_row = spec.num_groups == 1
            group_size = min(FP8_GROUP, spec.group_size) if is_per_row else math.gcd(FP8_GROUP, spec.group_size)
            spec = replace(spec, kind="integer", group_size=group_size, zero_point="middle")
        return cls(spec, native, rounds_inputs, rounds_inputs and coarsely)

    @property
    def stored(self) -> WeightSpec:
        return widened(self.spec, HALF_CHUNK)

    def parts(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each tensor of a quantized weight."""
        spec, outputs = self.stored, self.native.panel_outputs
        num_panels, row_bytes = -(-spec.out_features // outputs), round_up(spec.in_features, CHUNK) * spec.bits // 8
        parts: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "codes": ((num_panels, outputs * row_bytes), torch.uint8)
        }
        per_group = num_panels, spec.num_groups, outputs
        if spec.kind == "trellis":
            sizes = {"factors": spec.out_features, "output_scales": spec.out_features, "input_scales": spec.in_features}
            sizes["codebook"] = len(level_table(spec.bits))
            parts |= {name: ((size,), torch.float32) for name, size in sizes.items()}
        elif spec.scale_bits:
            parts["records"] = (num_panels, spec.num_super_blocks, outputs * _record_bytes(spec)), torch.uint8
        else:
            parts["scales"] = per_group, torch.float16
            parts["factors"] = (num_panels, 1, outputs), torch.float32
            if _zero_point(spec) == "stored":
                parts["zeros"] = per_group, torch.uint8
            if _zero_point(spec) == "offset":
                parts["offsets"] = per_group, torch.float16
        if spec.kind == "codebook":
            parts["codebook"] = (17,), torch.float32
        if spec.reordered:
            parts["column_order"] = (spec.in_features,), torch.int32
        return parts

    def kernel(self) -> KernelChoice:
        spec = self.spec
        if spec.kind == "dense":
            return KernelChoice("dense rows, float32 inputs", spec.out_features * spec.in_features * spec.bits // 8)
        num_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts().values())
        inputs = "int8" if self.rounds_inputs else "float32"
        return KernelChoice(f"fused, {inputs} inputs", num_bytes, self.rounds_inputs)


def _zero_point(spec: WeightSpec) -> ZeroPoint:
    return spec.zero_point if spec.kind == "integer" else "middle"


def _record_bytes(spec: WeightSpec) -> int:
    """Of one output's two-level scales and offsets in one super-block."""
    num_levels = 2 if _zero_point(spec) == "offset" else 1
    num_bits = num_levels * SUPER_BLOCK // spec.group_size * spec.scale_bits
    return 2 * num_levels + round_up(num_bits, 32) // 8


def pack(weight: Weight, bias: Tensor | None, layout: CpuLayout, arena: Arena) -> CpuWeight:
    parts, spec = _parts(weight, bias, layout, arena.allocate), layout.spec
    return CpuWeight(spec.out_features, spec.in_features, spec.kind, tuple(parts.values()), _describe(parts, layout))


def pack_experts(
    experts: Iterable[tuple[Weight, Tensor | None]], count: int, layout: CpuLayout, arena: Arena
) -> CpuWeight:
    parts = stack_parts((_parts(*expert, layout, allocate) for expert in experts), count, arena.allocate)
    strides = {name: part.stride(0) for name, part in parts.items()}
    strides["codes"] *= parts["codes"].itemsize
    descriptor = calls.StackStruct(first=_describe(parts, layout), **strides)
    spec = layout.spec
    return CpuWeight(spec.out_features, spec.in_features, spec.kind, tuple(parts.values()), descriptor)


def _parts(weight: Weight, bias: Tensor | None, layout: CpuLayout, empty: Callable[..., Tensor]) -> dict[str, Tensor]:
    if isinstance(weight, DenseWeight):
        parts = {"codes": weight.values.contiguous()}
    else:
        parts = {name: empty(shape, dtype) for name, (shape, dtype) in layout.parts().items()}
        if isinstance(weight, TrellisWeight):
            _fill_trellis(parts, weight, layout)
        else:
            is_converted = isinstance(weight, Fp8Weight) and layout.rounds_inputs
            _fill(parts, _fp8_as_int8(weight, layout) if is_converted else weight, layout)
    if bias is not None:
        parts["bias"] = empty((layout.spec.out_features,), torch.float32).copy_(bias)
    return parts


def _describe(parts: dict[str, Tensor], layout: CpuLayout) -> ctypes.Structure:
    spec = layout.spec
    element = calls.ELEMENTS[str(parts["codes"].dtype).removeprefix("torch.")] if spec.kind == "dense" else 0
    return calls.WeightStruct(
        kind=calls.KINDS[spec.kind],
        bits=spec.bits,
        zero_point=calls.ZERO_POINTS[_zero_point(spec)],
        scale_bits=spec.scale_bits,
        element=element,
        round_inputs=ROUND_COARSELY if layout.rounds_coarsely else layout.rounds_inputs,
        out_features=spec.out_features,
        in_features=spec.in_features,
        num_columns=layout.stored.in_features,
        group_size=layout.stored.group_size,
        num_groups=spec.num_groups,
        **{name: part.data_ptr() for name, part in parts.items()},
    )


def _fp8_as_int8(weight: QuantizedWeight, layout: CpuLayout) -> IntegerWeight:
    spec, fp8 = layout.spec, weight.codes.contiguous()
    codes = allocate_to_fill(fp8.shape, torch.uint8)
    steps = allocate_to_fill((spec.out_features, spec.num_groups), torch.float32)
    call = calls.Fp8ToInt8(num_rows=spec.out_features, width=spec.in_features, group_size=spec.group_size)
    call.fp8, call.codes, call.steps = fp8.data_ptr(), codes.data_ptr(), steps.data_ptr()
    layout.native.run(call)
    steps *= weight.scales[:, torch.arange(0, spec.in_features, spec.group_size) // weight.group_size]
    return IntegerWeight(
        codes=codes, scales=steps, group_size=spec.group_size, bits=8, column_order=weight.column_order
    )


def _fill(parts: dict[str, Tensor], weight: QuantizedWeight, layout: CpuLayout) -> None:
    spec, outputs = layout.spec, layout.native.panel_outputs
    # Widening makes a copy, so it takes a few rows at a time.
    slices = row_slices(spec.out_features, layout.stored.in_features, outputs)
    for rows in [slice(0, spec.out_features)] if layout.stored == spec else slices:
        piece = widen_groups(weight.rows(rows), HALF_CHUNK)
        _pack_rows(parts, piece, rows.start // outputs, layout)
    if not spec.scale_bits:
        for rows in row_slices(spec.out_features, spec.num_groups, outputs):
            _write_scales(parts, weight.rows(rows), rows)
    if isinstance(weight, CodebookWeight):
        levels = weight.codebook.where(torch.arange(16) < 2**spec.bits, 0)
        parts["codebook"].copy_(torch.cat([levels, _int8_multiplier(levels)]))
    if piece.column_order is not None:
        parts["column_order"].copy_(piece.column_order)


def _fill_trellis(parts: dict[str, Tensor], weight: TrellisWeight, layout: CpuLayout) -> None:
    _pack_rows(parts, weight, 0, layout)
    parts["factors"].copy_(weight.scales[:, 0])
    parts["output_scales"].copy_(weight.output_scales)
    parts["input_scales"].copy_(weight.input_scales)
    parts["codebook"].copy_(level_table(weight.bits))


def _pack_rows(parts: dict[str, Tensor], piece: QuantizedWeight, first_panel: int, layout: CpuLayout) -> None:
    """Their codes, and their scales if those have two levels."""
    sources = piece.row_tensors if piece.scale_bits else {"codes": piece.codes}
    sources = {name: source.contiguous() for name, source in sources.items()}
    target = _describe({name: parts[name][first_panel:] for name in ("codes", "records") if name in parts}, layout)
    target.out_features = len(piece.codes)
    layout.native.run(calls.Pack(weight=target, **{name: source.data_ptr() for name, source in sources.items()}))


def _write_scales(parts: dict[str, Tensor], piece: QuantizedWeight, rows: slice) -> None:
    tensors = piece.row_tensors
    names = [name for name in ("scales", "offsets") if name in parts]
    factors, values = split_scales(torch.cat([tensors[name] for name in names], 1))
    _write_panels(parts["factors"], rows, factors[:, None])
    for name, part in zip(names, values.chunk(len(names), 1), strict=True):
        _write_panels(parts[name], rows, part)
    if "zeros" in parts:
        _write_panels(parts["zeros"], rows, tensors["zeros"])


def _int8_multiplier(codebook: Tensor) -> Tensor:
    """[1]: the one that leaves the levels nearest to integers within ±127.

    One that makes them integers within ±15 comes first, as for E2M1: the kernels multiply those faster.
    """
    peaks = torch.cat([torch.arange(1, 16), torch.linspace(64, 127, 63 * 8 + 1)])[:, None]
    shares = codebook / codebook.abs().max().clamp_min(1e-30)
    errors = ((shares * peaks).round() / peaks - shares).norm(dim=1)
    is_exact = errors < 1e-6
    best = is_exact.int().argmax() if is_exact.any() else errors[15:].argmin() + 15
    return peaks[best] / codebook.abs().max().clamp_min(1e-30)


def _write_panels(panels: Tensor, rows: slice, values: Tensor) -> None:
    """Copy [rows, groups] into [panels, groups, outputs], with zeros past the last row."""
    _, num_groups, outputs = panels.shape
    padded = torch.nn.functional.pad(values, (0, 0, 0, -len(values) % outputs)).reshape(-1, outputs, num_groups)
    panels[rows.start // outputs :][: len(padded)] = padded.transpose(1, 2)
