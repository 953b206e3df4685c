"""Which tensors a safetensors output holds, and so its exact size, before any of them is computed."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.weights import CodebookWeight, Fp8Weight, IntegerWeight, QuantizedWeight, TrellisWeight
from nybble.models.checkpoint import lora
from nybble.models.layers.linear import Embedding, Linear, LMHead
from nybble.quant.calibration.mapping import HEAD
from nybble.quant.methods.rtn import NF4_LEVELS
from nybble.quant.pipeline.checkpoint_plan import CheckpointPlan
from nybble.quant.pipeline.plan import Specs
from nybble.quant.pipeline.stacked_experts import with_stacked_experts
from nybble.quant.writers import WRITERS
from nybble.quant.writers.base import Skipped, Storage
from nybble.quant.writers.shards import Entry, file_bytes, split_into_shards

TOWER = re.compile(r"(?:model\.)?(layers\.\d+|[^.]+)")  # an MTP layer may be numbered on from the last


def encoded(plan: CheckpointPlan, name: str, weight: QuantizedWeight, storage: Storage) -> dict[str, Tensor]:
    tensors = plan.writer.tensors(weight, storage, plan.model.stored_dtype)
    name = plan.model.published_name(name)
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def module_entries(plan: CheckpointPlan, name: str, storage: Storage) -> list[Entry]:
    """Without their values."""
    outline = _outline(plan.format, storage, plan.model.stored_dtype)
    name = plan.model.published_name(name)
    return [Entry.of(f"{name}.{suffix}", tensor) for suffix, tensor in outline.items()]


def output_shards(plan: CheckpointPlan, specs: Specs, made: Mapping[str, Entry]) -> dict[str, list[Entry]]:
    """`made` is what the pipeline has made. Without it, quantized weights have no values."""
    entries = [made.get(entry.name, entry) for entry in _entries(plan, specs)]
    if plan.defaults.stacks_experts:
        entries = with_stacked_experts(entries, plan.model)
    return split_into_shards(entries, plan.options.max_shard_size)


def output_bytes(plan: CheckpointPlan, specs: Specs) -> int:
    return sum(map(file_bytes, output_shards(plan, specs, {}).values()))


def quantization_config(plan: CheckpointPlan, specs: Specs) -> dict[str, Any]:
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


def _entries(plan: CheckpointPlan, specs: Specs) -> Iterator[Entry]:
    model, storages = plan.model, plan.storages(specs)
    for name in model.mapping.tensors:
        module, published = name.removesuffix(".weight"), model.published_name(name)
        if module in storages:
            yield from module_entries(plan, module, storages[module])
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
    elif spec.kind == "trellis":
        weight = TrellisWeight(**fields, output_scales=scales[:, 0], input_scales=fields["codes"][0].float())
    else:
        weight = Fp8Weight(**fields) if spec.kind == "fp8" else CodebookWeight(**fields, codebook=NF4_LEVELS)
    return WRITERS[format_name].tensors(weight, storage, dtype)
