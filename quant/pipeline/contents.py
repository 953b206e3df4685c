"""Which tensors the output holds, and so its exact size, before any of them is computed."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from nybble.kernels.weights import Fp8Weight, IntegerWeight, QuantizedWeight, TableWeight
from nybble.quant.formats.base import FLOATS
from nybble.quant.layerwise.model import EMBEDDING, HEAD
from nybble.quant.methods.nf4 import NF4_LEVELS
from nybble.quant.pipeline.plan import Plan, Specs
from nybble.quant.writers import WRITERS
from nybble.quant.writers.base import Storage
from nybble.quant.writers.shards import Entry, file_bytes, split_into_shards


def encoded(plan: Plan, name: str, weight: QuantizedWeight, storage: Storage) -> dict[str, Tensor]:
    tensors = plan.writer.tensors(weight, storage, plan.model.stored_dtype)
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def module_entries(plan: Plan, name: str, storage: Storage) -> list[Entry]:
    """Without their values."""
    outline = _outline(plan.format, storage, plan.model.stored_dtype)
    return [Entry.of(f"{name}.{suffix}", tensor) for suffix, tensor in outline.items()]


def output_shards(plan: Plan, specs: Specs) -> dict[str, list[Entry]]:
    """Entries that are copied from the source have their values. The others, which the pipeline makes, have none."""
    return split_into_shards([*_entries(plan, specs)], plan.recipe.max_shard_bytes)


def output_bytes(plan: Plan, specs: Specs) -> int:
    return sum(map(file_bytes, output_shards(plan, specs).values()))


def _entries(plan: Plan, specs: Specs) -> Iterator[Entry]:
    model, storages = plan.model, plan.storages(specs)
    # Each parameter's module in the output, and in the source: a tied pair may be stored under either name.
    modules = {EMBEDDING: model.embedding_name}
    if not model.config.tie_word_embeddings:
        modules[HEAD] = HEAD
    parameters = {f"{name}.weight": f"{stored}.weight" for name, stored in modules.items()}
    parameters |= {name: name for name in model.body_parameter_names()}
    for name, stored in parameters.items():
        if (module := name.removesuffix(".weight")) in storages:
            yield from module_entries(plan, module, storages[module])
        else:
            yield Entry.copying(name, model.checkpoint.store.claim(stored, FLOATS))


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
        weight = Fp8Weight(**fields) if spec.kind == "fp8" else TableWeight(**fields, table=NF4_LEVELS)
    return WRITERS[format_name].tensors(weight, storage, dtype)
