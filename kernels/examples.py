"""Batches and random weights, for checking and timing ops apart from the engine."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.backend import Batch, Drafts
from nybble.kernels.trellis import level_table
from nybble.kernels.weights import (
    SUPER_BLOCK,
    CodebookWeight,
    DenseWeight,
    Fp8Weight,
    IntegerWeight,
    TrellisWeight,
    Weight,
    WeightSpec,
)

GROUP = 128
INT4, INT8 = WeightSpec("integer", 0, 0, 4, GROUP), WeightSpec("integer", 0, 0, 8, GROUP)
PER_ROW = 2**30
# Each takes its size from `sized`.
WEIGHT_TYPES = {
    "int4": INT4,
    "int4-act-order": replace(INT4, group_size=32, reordered=True),
    "int3": replace(INT4, bits=3, group_size=64),
    "int8": INT8,
    "fp8": WeightSpec("fp8", 0, 0, 8, PER_ROW),
    "codebook": WeightSpec("codebook", 0, 0, 4, 64),
    "dense": WeightSpec("dense", 0, 0, 16, PER_ROW),
    "int8-w8a8": WeightSpec("integer", 0, 0, 8, PER_ROW, eight_bit_inputs=True),
    "fp8-w8a8": WeightSpec("fp8", 0, 0, 8, PER_ROW, eight_bit_inputs=True),
}
# What GGUF's blocks become, under the name of one that does.
GGUF_TYPES = {
    "q4_k": WeightSpec("integer", 0, 0, 4, 32, zero_point="offset", scale_bits=6),
    "q6_k": WeightSpec("integer", 0, 0, 6, 16, zero_point="middle", scale_bits=8),
    "q5_k": WeightSpec("integer", 0, 0, 5, 32, zero_point="offset", scale_bits=6),
    "q3_k": WeightSpec("integer", 0, 0, 3, 16, zero_point="middle", scale_bits=6),
    "q2_k": WeightSpec("integer", 0, 0, 2, 16, zero_point="offset", scale_bits=4),
    "q8_0": WeightSpec("integer", 0, 0, 8, 32, zero_point="middle"),
    "q5_0": WeightSpec("integer", 0, 0, 5, 32, zero_point="middle"),
    "q4_0": WeightSpec("integer", 0, 0, 4, 32, zero_point="middle"),
    "q2_0": WeightSpec("integer", 0, 0, 2, 64, zero_point="middle"),
    "q5_1": WeightSpec("integer", 0, 0, 5, 32, zero_point="offset"),
    "q4_1": WeightSpec("integer", 0, 0, 4, 32, zero_point="offset"),
    "iq4_xs": WeightSpec("codebook", 0, 0, 4, 32, scale_bits=6),
    "iq2_xxs": WeightSpec("codebook", 0, 0, 3, 32, scale_bits=6),
    "iq2_s": WeightSpec("codebook", 0, 0, 3, 16, scale_bits=6),
    "nvfp4": WeightSpec("codebook", 0, 0, 4, 16),
}
TRELLIS_TYPES = {f"trellis{bits}": WeightSpec("trellis", 0, 0, bits, PER_ROW) for bits in (2, 3, 4)}
ALL_TYPES = WEIGHT_TYPES | GGUF_TYPES | TRELLIS_TYPES


def sized(spec: WeightSpec, out_features: int, in_features: int) -> WeightSpec:
    if spec.scale_bits and in_features % SUPER_BLOCK:  # a file holds such rows in blocks of 32
        spec = replace(spec, group_size=32, scale_bits=0)
    return replace(
        spec, out_features=out_features, in_features=in_features, group_size=min(spec.group_size, in_features)
    )


def random_weight(spec: WeightSpec) -> Weight:
    """Its outputs are about as large as its inputs."""
    shape, groups = (spec.out_features, spec.in_features), (spec.out_features, spec.num_groups)
    if spec.kind == "dense":
        return DenseWeight(torch.randn(shape, dtype=torch.float16) * spec.in_features**-0.5)
    codes = torch.randint(2**spec.bits, shape, dtype=torch.uint8)
    if spec.kind == "trellis":
        return _random_trellis(codes, spec.bits)
    common: dict[str, Any] = {
        "scale_bits": spec.scale_bits,
        "group_size": spec.group_size,
        "column_order": torch.randperm(spec.in_features) if spec.reordered else None,
        "eight_bit_inputs": spec.eight_bit_inputs,
    }
    common["scales"], common["super_scales"] = _random_group_values(spec, 1)
    if spec.kind == "fp8":
        return Fp8Weight(codes=codes & 0xFE, **common)  # the NaN codes are odd
    if spec.kind == "codebook":
        return CodebookWeight(codes=codes, codebook=4 * torch.randn(16), bits=spec.bits, **common)
    middle = 2 ** (spec.bits - 1)
    if spec.zero_point == "middle":
        return IntegerWeight(codes=codes, bits=spec.bits, **common)
    if spec.zero_point == "offset":
        offsets, super_offsets = _random_group_values(spec, -middle)
        return IntegerWeight(codes=codes, offsets=offsets, super_offsets=super_offsets, bits=spec.bits, **common)
    lowest_zero = middle if spec.eight_bit_inputs else middle - 1
    zeros = torch.randint(lowest_zero, middle + 1, groups, dtype=torch.uint8)
    return IntegerWeight(codes=codes, zeros=zeros, bits=spec.bits, **common)


def _random_trellis(codes: Tensor, bits: int) -> TrellisWeight:
    num_rows, width = codes.shape
    scales, outputs, inputs = ((torch.rand(size) + 0.5) * torch.randn(size).sign() for size in (num_rows, *codes.shape))
    scales /= level_table(bits).std() * width**0.5
    return TrellisWeight(codes=codes, bits=bits, scales=scales[:, None], output_scales=outputs, input_scales=inputs)


def _random_group_values(spec: WeightSpec, factor: int) -> tuple[Tensor, Tensor | None]:
    """Scales times `factor`, in one level or two."""
    groups = spec.out_features, spec.num_groups
    if not spec.scale_bits:
        return random_scales(groups, spec).float() * factor, None
    values = spec.scale_range
    floats = random_scales((spec.out_features, spec.num_super_blocks), spec) * (2 * factor / values.stop)
    return torch.randint(values.start, values.stop, groups, dtype=torch.int8), floats


def random_scales(shape: tuple[int, int], spec: WeightSpec) -> Tensor:
    return ((torch.rand(shape) + 0.5) * 3.3 / (2**spec.bits * spec.in_features**0.5)).half()


def example_batch(chunks: Sequence[range], table: Sequence[int], block_size: int, device: torch.device) -> Batch:
    """Each chunk is a range of positions. They share one block table, and have the states 0, 1 and so on."""
    positions = [position for chunk in chunks for position in chunk]
    lengths = [chunk.stop for chunk in chunks]
    integers = {
        "token_ids": [0] * len(positions),
        "positions": positions,
        "slots": [table[position // block_size] * block_size + position % block_size for position in positions],
        "chunk_starts": list(accumulate(map(len, chunks), initial=0)),
        "lengths": lengths,
        "table_starts": [0] * len(chunks),
        "block_tables": table,
        "states": range(len(chunks)),
    }
    tensors: dict = {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in integers.items()}
    longest = max(lengths)
    return Batch(**tensors, longest_chunk=max(map(len, chunks)), longest_sequence=longest, longest_decode=longest)


def drafting_batch(chunks: Sequence[range], counts: Sequence[int], as_decodes: bool, device: torch.device) -> Batch:
    """For recurrent layers. Each chunk ends in so many drafted tokens. `as_decodes` cuts them as `Drafts` says."""
    parts, rows = list[range](), list[tuple[int, int, int]]()
    for state, (chunk, count) in enumerate(zip(chunks, counts, strict=True)):
        pieces = [range(position, position + 1) for position in chunk] if as_decodes else [chunk]
        parts += pieces
        rows += [(state, len(chunk), count), *[(state, 0, 0)] * (len(pieces) - 1)]
    states, *drafts = torch.tensor(rows, dtype=torch.int32, device=device).T.contiguous()
    return replace(example_batch(parts, [0], 2**20, device), states=states, drafts=Drafts(*drafts))
