"""Weights stay bit-packed, and are expanded a few rows at a time."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nybble.kernels.bits import pack_fields, packed_bytes, unpack_fields
from nybble.kernels.memory import allocate
from nybble.kernels.weights import DenseWeight, Weight, WeightSpec, row_slices


@dataclass(frozen=True)
class ReferenceWeight:
    spec: WeightSpec
    stored: Weight  # its codes and two-level scales are bit streams
    bias: Tensor | None

    def rows(self, index: slice | Tensor) -> Tensor:
        """These rows in float32."""
        part = self.stored.rows(index)
        if isinstance(part, DenseWeight):
            return part.dequantize()
        tensors: dict = {name: _unpack_groups(values, self.spec) for name, values in _group_tensors(part).items()}
        return replace(part, codes=unpack_fields(part.codes, part.bits, self.spec.in_features), **tensors).dequantize()

    def to(self, device: torch.device) -> "ReferenceWeight":
        moved: dict = {name: value.to(device) for name, value in vars(self.stored).items() if isinstance(value, Tensor)}
        return ReferenceWeight(
            self.spec, replace(self.stored, **moved), None if self.bias is None else self.bias.to(device)
        )


def _group_tensors(weight: Weight) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weight.row_tensors.items() if name in ("scales", "offsets")}


def _has_16_bit_scales(spec: WeightSpec) -> bool:
    """As GGUF's blocks and MXFP4 do."""
    return spec.group_size == 32 if spec.kind == "codebook" else spec.zero_point != "stored"


def _pack_groups(values: Tensor, spec: WeightSpec) -> Tensor:
    """With no value changed."""
    if spec.scale_bits:
        return pack_fields((values.short() - spec.scale_range.start).to(torch.uint8), spec.scale_bits)
    narrower = (values.half(), values.bfloat16()) if _has_16_bit_scales(spec) else ()
    return next((narrow for narrow in narrower if torch.equal(narrow.float(), values)), values)


def _unpack_groups(values: Tensor, spec: WeightSpec) -> Tensor:
    if spec.scale_bits:
        return unpack_fields(values, spec.scale_bits, spec.num_groups).short() + spec.scale_range.start
    return values.float()


def count_bytes(spec: WeightSpec) -> int:
    if spec.kind == "dense":
        return spec.out_features * spec.in_features * spec.bits // 8
    scale_bits = spec.scale_bits or (16 if _has_16_bit_scales(spec) else 32)
    scale_bytes = packed_bytes(spec.num_groups, scale_bits) + 2 * spec.num_super_blocks
    row_bytes = packed_bytes(spec.in_features, spec.bits) + scale_bytes
    if spec.kind == "trellis":
        return spec.out_features * (row_bytes + 4) + 4 * spec.in_features
    if spec.kind == "integer":
        row_bytes += {"stored": spec.num_groups, "middle": 0, "offset": scale_bytes}[spec.zero_point]
    order_bytes = 8 * spec.in_features if spec.reordered else 0
    codebook_bytes = 64 if spec.kind == "codebook" else 0
    return spec.out_features * row_bytes + order_bytes + codebook_bytes


def pack(weight: Weight, bias: Tensor | None, device: torch.device) -> ReferenceWeight:
    spec = weight.spec
    tensors: dict = {name: value for name, value in vars(weight).items() if isinstance(value, Tensor)}
    if not isinstance(weight, DenseWeight):
        tensors["codes"] = pack_fields(weight.codes, weight.bits)
        tensors |= {name: _pack_groups(values, spec) for name, values in _group_tensors(weight).items()}
        tensors = {name: allocate(value.shape, value.dtype).copy_(value) for name, value in tensors.items()}
    return ReferenceWeight(spec, replace(weight, **tensors), bias).to(device)


def linear(x: Tensor, weight: ReferenceWeight, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), weight.spec.out_features) if out is None else out
    x = x.float()
    for rows in row_slices(weight.spec.out_features, weight.spec.in_features, weight.spec.row_multiple):
        bias = None if weight.bias is None else weight.bias[rows]
        out[:, rows] = torch.nn.functional.linear(x, weight.rows(rows), bias)
    return out
