"""Which tensors the output holds, and so its exact size, before any of them is computed."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.weights import CodebookWeight, Fp8Weight, IntegerWeight, QuantizedWeight
from nybble.models.checkpoint import lora
from nybble.models.layers.linear import Embedding, Linear, LMHead
from nybble.models.layers.moe import Experts
from nybble.quant.calibration.mapping import HEAD
from nybble.quant.calibration.sensitivity import MAX_BLOCK
from nybble.quant.methods.rtn import NF4_LEVELS
from nybble.quant.pipeline.plan import QuantizePlan, Specs
from nybble.quant.writers import WRITERS
from nybble.quant.writers.base import Skipped, Storage
from nybble.quant.writers.shards import Entry, file_bytes, split_into_shards

TOWER = re.compile(r"(?:model\.)?(layers\.\d+|[^.]+)")  # an MTP layer may be numbered on from the last


def encoded(plan: QuantizePlan, name: str, weight: QuantizedWeight, storage: Storage) -> dict[str, Tensor]:
    tensors = plan.writer.tensors(weight, storage, plan.model.stored_dtype)
    name = plan.model.published_name(name)
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def module_entries(plan: QuantizePlan, name: str, storage: Storage) -> list[Entry]:
    """Without their values."""
    outline = _outline(plan.format, storage, plan.model.stored_dtype)
    name = plan.model.published_name(name)
    return [Entry.of(f"{name}.{suffix}", tensor) for suffix, tensor in outline.items()]


def output_shards(plan: QuantizePlan, specs: Specs) -> dict[str, list[Entry]]:
    """Entries that are copied from the source have their values. The others, which the pipeline makes, have none."""
    return split_into_shards([*_entries(plan, specs)], plan.options.max_shard_size)


def output_bytes(plan: QuantizePlan, specs: Specs) -> int:
    return sum(map(file_bytes, output_shards(plan, specs).values()))


def disk_bytes(plan: QuantizePlan, num_tokens: int) -> int:
    """About the most that the workspace ever holds."""
    mapping, config = plan.model.mapping, plan.model.config
    source_bytes = sum(stored.num_bytes for stored in plan.model.source.checkpoint.store.tensors.values())
    peak = 2 * min(plan.options.target_size or output_bytes(plan, plan.uniform()), source_bytes)
    shared_width = sum(2 * spec.num_kv_heads * spec.head_dim for spec in mapping.shared_kv.values())
    stream = 4 * (config.residual_size + shared_width) * num_tokens

    def sensitivity(part: list[Linear] | Experts) -> int:
        if isinstance(part, Experts):
            return stream // 2
        heights = [matrix.height for linear in part for matrix in mapping.matrices(linear)]
        return sum(4 * height * min(height, MAX_BLOCK) for height in heights)

    if plan.needs_sensitivity:
        per_layer = (sum(map(sensitivity, parts)) for parts in mapping.parts)
        peak = max(peak, config.num_layers * max(stream // 2, *per_layer))
    return peak + 2 * len(plan.method.streams) * stream


def quantization_config(plan: QuantizePlan, specs: Specs) -> dict[str, Any]:
    model, published = plan.model, plan.model.published_name
    storages = plan.storages(specs)
    # Routers and other small matrices, whose errors would cost much.
    unquantized = [
        name
        for linear in model.mapping.native.find(Linear)
        if not isinstance(linear, Embedding | LMHead)
        for matrix in model.mapping.matrices(linear)
        if matrix.name not in storages
        for name in matrix.spellings
    ]
    towers = {found[1] for found in map(TOWER.match, model.source.foreign_tensors()) if found}
    skipped = Skipped([published(name) for name in unquantized], sorted(towers))
    modules = {published(name): storage for name, storage in storages.items()}
    return plan.writer.settings(modules, skipped, model.stored_dtype)


def _entries(plan: QuantizePlan, specs: Specs) -> Iterator[Entry]:
    model, storages = plan.model, plan.storages(specs)
    in_layers = set(model.mapping.native.model.layers.modules())
    for name, tensor in model.mapping.tensors.items():
        module, published = name.removesuffix(".weight"), model.published_name(name)
        if module in storages:
            yield from module_entries(plan, module, storages[module])
        elif tensor.module in in_layers:  # a method may change it
            yield Entry.of(published, torch.empty(tensor.shape, dtype=model.stored(name).dtype, device="meta"))
        elif module != HEAD or not plan.is_tied:
            stored = model.stored(name)
            if model.source.checkpoint.adapter and module in (model.embedding, HEAD):
                stored = lora.rounded(stored, model.stored_dtype)  # merged, it is float32, which would double its size
            yield Entry.copying(published, stored)
    for name, stored in model.source.foreign_tensors().items():
        yield Entry.copying(name, stored)


@cache
def _outline(format_name: str, storage: Storage, dtype: torch.dtype) -> dict[str, Tensor]:
    spec = storage.spec
    scales = torch.empty(spec.out_features, spec.num_groups, device="meta")
    fields: dict = {
        "codes": torch.empty(spec.out_features, spec.in_features, dtype=torch.uint8, device="meta"),
        "scales": scales,
        "bits": spec.bits,
        "group_size": spec.group_size,
        "eight_bit_inputs": spec.eight_bit_inputs,
    }
    weight: QuantizedWeight
    if spec.kind == "integer":
        weight = IntegerWeight(**fields, zeros=scales.to(torch.uint8))
    else:
        weight = Fp8Weight(**fields) if spec.kind == "fp8" else CodebookWeight(**fields, codebook=NF4_LEVELS)
    return WRITERS[format_name].tensors(weight, storage, dtype)
