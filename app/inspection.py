"""What a checkpoint is and what it would take here, from its headers alone."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from nybble.engine.options import EngineOptions
from nybble.engine.sizing import announce_context, device_memory, plan_memory, step_bytes
from nybble.engine.startup import describe_draft, describe_target
from nybble.errors import OptionError
from nybble.models.layers.linear import Embedding, Linear, LMHead
from nybble.models.layers.moe import ExpertsLinear
from nybble.quant.formats.gguf import sizes_by_type
from nybble.quant.load import Loader


def inspect_model(name: str, options: EngineOptions) -> dict[str, Any]:
    target = describe_target(name, options, download_weights=False)
    footprint = target.footprint
    model, backend = target.model, target.model.backend
    kinds = Counter(
        (_role(target, linear), *kind)
        for linear, specs in footprint.specs.items()
        for kind in dict.fromkeys((str(spec), backend.choose_kernel(spec).name) for spec in specs)
    )
    draft = describe_draft(options, backend, download_weights=False)
    both = [target, draft] if draft else [target]
    specs = [spec for pending in both for spec in pending.cache_specs]
    memory = device_memory(backend.device)
    weight_bytes = sum(pending.footprint.num_bytes for pending in both)
    try:
        plan = plan_memory([pending.model for pending in both], weight_bytes, specs, options, memory)
        announce_context(plan, options)
        limits, problem = plan.limits, None
    except OptionError as error:
        limits, problem = None, str(error)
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
        "bits_per_weight_with_head": round(8 * footprint.num_bytes / footprint.num_weights, 2),
        "backend": backend.name,
        "hardware": backend.describe(),
        "layers": [
            {"layer": role, "count": count, "type": kind, "kernel": kernel}
            for (role, kind, kernel), count in sorted(kinds.items())
        ],
        "gguf_types": [asdict(size) for size in sizes_by_type(gguf, backend)] if gguf else [],
        "weight_bytes": weight_bytes,
        "memory_needed_bytes": weight_bytes + step_bytes(model, options),
        "kv_cache_dtype": footprint.cache_dtype(options.kv_cache_dtype),
        "kv_cache_bytes_per_token": sum(spec.bytes_per_token for spec in specs),
        "free_bytes": memory.free_bytes,
        "context_length": model.config.rope.context_length,
        "max_model_len": limits.max_model_len if limits else 0,
        "kv_cache_tokens": limits.num_blocks * limits.block_size if limits else 0,
        "problem": problem,
    }


def _role(loader: Loader, linear: Linear) -> str:
    if isinstance(linear, LMHead):
        return "head and embedding" if loader.is_tied else "head"
    if isinstance(linear, Embedding):
        return "embedding"
    name = loader.names[linear].rpartition(".")[2]
    return f"experts.{name}" if isinstance(linear, ExpertsLinear) else name
