"""What a checkpoint is and what it would take here, from its headers alone."""

from collections import Counter
from dataclasses import asdict
from functools import partial
from typing import Any

from nybble.engine.draft_choice import DraftChoice
from nybble.engine.model_files import open_tokenizer
from nybble.engine.options import EngineOptions
from nybble.engine.pooling.startup import PendingPoolingModel
from nybble.engine.sizing import announce_context, device_memory, step_bytes
from nybble.engine.startup import PendingModel, PoolingModelError, describe_target
from nybble.engine.vision import PendingVision
from nybble.errors import OptionError
from nybble.models.layers.linear import Embedding, Linear, LMHead
from nybble.models.layers.moe import ExpertsLinear
from nybble.quant.formats.gguf import sizes_by_type
from nybble.quant.load import Loader


def inspect_model(name: str, options: EngineOptions) -> dict[str, Any]:
    try:
        target = describe_target(name, options, download_weights=False)
    except PoolingModelError as error:
        checkpoint = error.checkpoint
    else:
        return _weight_facts(name, target) | _generation_facts(name, target, options)
    pending = PendingPoolingModel(checkpoint, open_tokenizer(name, checkpoint.source, options, None), options)
    return _weight_facts(name, pending) | _pooling_facts(pending)


def _weight_facts(name: str, target: Loader) -> dict[str, Any]:
    footprint = target.footprint
    model, backend = target.model, target.model.backend
    kinds = Counter(
        (_role(target, linear), *kind)
        for linear, specs in footprint.specs.items()
        for kind in dict.fromkeys((str(spec), backend.choose_kernel(spec).name) for spec in specs)
    )
    projections = footprint.projections
    gguf = target.checkpoint.gguf if target.reader.format else None
    return {
        "model": name,
        "family": model.config.family,
        "model_impl": model.config.impl,
        "format": target.reader.format_name,
        "tool": target.reader.format.tool if target.reader.format else None,
        "converted_to": target.quantization,
        "num_weights": footprint.num_weights,
        "stored_bytes": sum(tensor.num_bytes for tensor in target.checkpoint.store.tensors.values()),
        "bits_per_weight": round(8 * footprint.bytes_of(projections) / footprint.weights_of(projections), 2),
        "bits_per_weight_with_head": round(
            8 * (footprint.num_bytes - footprint.adapter_bytes) / footprint.num_weights, 2
        ),
        "backend": backend.name,
        "hardware": backend.describe(),
        "layers": [
            {"layer": role, "count": count, "type": kind, "kernel": kernel}
            for (role, kind, kernel), count in sorted(kinds.items())
        ],
        "gguf_types": [asdict(size) for size in sizes_by_type(gguf, backend)] if gguf else [],
    }


def _generation_facts(name: str, target: PendingModel, options: EngineOptions) -> dict[str, Any]:
    footprint, model, backend = target.footprint, target.model, target.model.backend
    memory = device_memory(backend.device)
    vision = PendingVision(target, partial(open_tokenizer, name, target.checkpoint.source, options, None), options)
    drafts = DraftChoice(target, vision, vision.with_room(options), memory, download_weights=False)
    specs = [spec for pending in drafts.models for spec in pending.cache_specs]
    weight_bytes = sum(pending.footprint.num_bytes for pending in drafts.models)
    try:
        drafts.offload(memory)
        plan = vision.fit(partial(drafts.plan, memory))
        announce_context(plan, drafts.options)
        limits, problem = plan.limits, None
    except OptionError as error:
        limits, problem = None, str(error)
    options, offload = drafts.options, target.offload
    return {
        "task": "generate",
        "takes_images": vision.info is not None,
        "speculative_model": options.speculative_model or "none",
        "weight_bytes": weight_bytes + vision.num_bytes.weights,
        "offloaded_bytes": offload.num_bytes,
        "offload": offload.describe() if offload else None,
        "memory_needed_bytes": weight_bytes - offload.num_bytes + step_bytes(model, options) + sum(vision.num_bytes),
        "kv_cache_dtype": footprint.cache_dtype(options.kv_cache_dtype),
        "kv_cache_bytes_per_token": sum(spec.bytes_per_token for spec in specs),
        "free_bytes": memory.free_bytes,
        "context_length": model.config.sparse_context or model.config.rope.context_length,
        "context_note": model.config.context_note or None,
        "max_model_len": limits.max_model_len if limits else 0,
        "kv_cache_tokens": limits.num_blocks * limits.block_size if limits else 0,
        "problem": problem,
    }


def _pooling_facts(pending: PendingPoolingModel) -> dict[str, Any]:
    memory, pooling, problem = device_memory(pending.model.backend.device), pending.pooling, None
    try:
        pending.plan_memory(memory)
    except OptionError as error:
        problem = str(error)
    return {
        "task": pooling.task,
        "pooling": list(pending.pooler.modes),
        "dimensions": pooling.dimensions or pending.output_size,
        "prompts": dict(pooling.prompts),
        "weight_bytes": pending.footprint.num_bytes,
        "memory_needed_bytes": pending.footprint.num_bytes + pending.step_bytes + pending.cache_bytes,
        "free_bytes": memory.free_bytes,
        "context_length": pending.context_length,
        "max_model_len": 0 if problem else pending.limits.max_model_len,
        "problem": problem,
    }


def _role(loader: Loader, linear: Linear) -> str:
    if isinstance(linear, LMHead):
        return "head and embedding" if loader.is_tied else "head"
    if isinstance(linear, Embedding):
        return "embedding"
    name = loader.names[linear].rpartition(".")[2]
    return f"experts.{name}" if isinstance(linear, ExpertsLinear) else name
