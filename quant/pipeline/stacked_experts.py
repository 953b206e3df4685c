"""A layer's experts as one tensor for each projection, which is how transformers holds them."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from nybble.models.layers.moe import ExpertsLinear
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.writers.shards import Entry

ENDINGS = {"weight": "", "bias": "_bias", "blocks": "_blocks", "scales": "_scales"}  # by an expert's own suffix


def with_stacked_experts(entries: Sequence[Entry], model: LayerwiseModel) -> list[Entry]:
    """`entries` has each expert's matrices apart. A stack is read an expert at a time."""
    mapping, by_name = model.mapping, {entry.name: entry for entry in entries}
    for linear in mapping.native.find(ExpertsLinear):
        experts = [mapping.matrices(linear, index) for index in range(linear.num_experts)]
        names = [[model.published_name(matrix.name) for matrix in matrices] for matrices in experts]
        for suffix, ending in ENDINGS.items():
            if f"{names[0][0]}.{suffix}" in by_name:
                parts = [[by_name.pop(f"{name}.{suffix}") for name in own] for own in names]
                name = model.published_name(mapping.names[linear]) + ending
                by_name[name] = _stack(name, parts, linear, is_transposed=linear.is_transposed and suffix == "weight")
    return list(by_name.values())


def _stack(name: str, experts: list[list[Entry]], linear: ExpertsLinear, is_transposed: bool) -> Entry:
    first = experts[0][0]
    shape = linear.out_features, *first.shape[1:]
    shape = shape[::-1] if is_transposed else shape
    return Entry(name, first.dtype, (len(experts), *shape), partial(_pieces, experts, linear, is_transposed))


def _pieces(experts: list[list[Entry]], linear: ExpertsLinear, is_transposed: bool) -> Iterator[Tensor]:
    for parts in experts:
        rows = torch.cat([torch.cat([*map(torch.flatten, part.pieces())]).view(part.shape) for part in parts])
        rows = rows[linear.row_order().argsort()] if linear.row_order else rows
        yield rows.T if is_transposed else rows
