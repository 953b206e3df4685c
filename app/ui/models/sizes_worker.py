"""What each model would take here at each precision, by the engine's own planner. No weight is read."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from nybble.app.hosting.library import QUANTIZATIONS, STORED
from nybble.app.ui.models.sizes import Fit, SizeEstimate, SizeQuery
from nybble.engine.draft_choice import DraftChoice
from nybble.engine.machine import Memory
from nybble.engine.model_files import open_tokenizer
from nybble.engine.offload.choice import SizedModel, choose_offload
from nybble.engine.options import EngineOptions
from nybble.engine.sizing import device_memory, plan_memory, step_bytes
from nybble.engine.startup import PendingModel, backend_for, cache_specs, open_checkpoint
from nybble.engine.vision import GetTokenizer, PendingVision
from nybble.errors import NybbleError, OptionError
from nybble.kernels.backend import Backend, CacheSpec
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.ollama import Modelfile
from nybble.models.checkpoint.source import Source
from nybble.models.config import ModelConfig
from nybble.models.families import build_model, config_of
from nybble.models.layers.decoder import CausalLM
from nybble.models.link import bind
from nybble.models.tokenization.files import PROCESSOR_FILES
from nybble.models.tokenization.gguf.build import TEMPLATE_KEY
from nybble.models.tokenization.ollama.modelfile import choose_template
from nybble.quant.footprint import Footprint, footprint_of_config
from nybble.quant.formats import WeightReader


class Sized(NamedTuple):
    model: CausalLM
    footprint: Footprint
    cache_specs: list[CacheSpec]
    on_disk: tuple[PendingModel, PendingVision] | None


def run(queries: Sequence[SizeQuery], held_bytes: int, on_progress: Callable[[SizeEstimate], None]) -> None:
    """`held_bytes` are the loaded model's, which it would give back."""
    for query in queries:
        logging.disable(logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore"):  # they are for whoever loads the model
                estimate = _examine(query, held_bytes)
        except NybbleError as error:
            estimate = SizeEstimate(problem=str(error))
        finally:
            logging.disable(logging.NOTSET)
        on_progress(estimate)


def _examine(query: SizeQuery, held_bytes: int) -> SizeEstimate:
    options, name = query.options, query.source
    checkpoint = None if query.config else open_checkpoint(name, options, download_weights=False)
    config = config_of(checkpoint.config if checkpoint else query.config or {}, name, options.model_impl)
    backend = backend_for(config, options)
    memory = device_memory(backend.device)
    memory = replace(memory, free_bytes=min(memory.free_bytes + held_bytes, memory.total_bytes))
    get_tokenizer = cache(lambda: open_tokenizer(name, checkpoint.source, options, None) if checkpoint else None)
    size = partial(_size, checkpoint, get_tokenizer, config, backend)
    footprint = size(options).footprint
    reader = WeightReader(checkpoint) if checkpoint else None
    stored_bytes = 2 * footprint.num_weights + footprint.vector_bytes // 2  # a suggestion's, in 16 bits
    if checkpoint:
        stored_bytes = sum(tensor.num_bytes for tensor in checkpoint.store.tensors.values())
    methods = [None] if reader and reader.format else [None, *QUANTIZATIONS]
    return SizeEstimate(
        format=reader.format_name if reader else "plain",
        num_weights=footprint.num_weights,
        stored_bytes=stored_bytes,
        has_chat_template=checkpoint is None or _has_chat_template(checkpoint.source),
        context=config.rope.context_length,
        context_note=config.context_note,
        free_bytes=memory.free_bytes,
        is_on_gpu=backend.device.type != "cpu",
        fits={method or STORED: _fit(size, replace(options, quantization=method), memory) for method in methods},
    )


def _has_chat_template(source: Source) -> bool:
    """Loading the tokenizer to ask it would take seconds."""
    if source.gguf_name:
        choice = choose_template(source.modelfile or Modelfile(), source.gguf)
        return not choice.is_refusal and (choice.template is not None or TEMPLATE_KEY in source.gguf.metadata)
    settings = (source.read_json(name) or {} for name in ("tokenizer_config.json", *PROCESSOR_FILES))
    return source.has("chat_template.jinja") or any(file.get("chat_template") for file in settings)


def _size(
    checkpoint: Checkpoint | None,
    get_tokenizer: GetTokenizer,
    config: ModelConfig,
    backend: Backend,
    options: EngineOptions,
) -> Sized:
    if checkpoint:
        pending = PendingModel(checkpoint, config, backend, options)
        vision = PendingVision(pending, get_tokenizer, options)
        return Sized(pending.model, pending.footprint, pending.cache_specs, (pending, vision))
    model = build_model(config)
    bind(model, backend)
    footprint = footprint_of_config(model, backend, options.quantization)
    return Sized(model, footprint, cache_specs(model, footprint.cache_dtype(options.kv_cache_dtype)), None)


def _fit(size: Callable[[EngineOptions], Sized], options: EngineOptions, memory: Memory) -> Fit:
    vision, drafts = None, []
    try:
        model, footprint, specs, on_disk = size(options)
        if on_disk:
            target, vision = on_disk
            choice = DraftChoice(target, vision, vision.with_room(options), memory, download_weights=False)
            options, drafts = choice.options, choice.models[1:]
    except NybbleError as error:
        return Fit(0, 0, str(error))
    models, weight_bytes = [model], footprint.num_bytes
    sized = [SizedModel(model, footprint, list(specs))]
    for draft in drafts:
        sized.append(SizedModel(draft.model, draft.footprint, draft.cache_specs))
        models.append(draft.model)
        specs += draft.cache_specs
        weight_bytes += draft.footprint.num_bytes
    try:
        offload = choose_offload(sized, options, memory, vision)
        options = offload.defaults(options)
        plan_with = partial(plan_memory, models, weight_bytes, specs, options, memory, None, offload=offload)
        plan = vision.fit(plan_with) if vision else plan_with()
    except OptionError as error:
        is_too_large = weight_bytes + step_bytes(model, options) >= memory.free_bytes
        return Fit(weight_bytes, 0, None if is_too_large else str(error))
    return Fit(plan.weight_bytes, plan.limits.max_model_len, offloaded_bytes=plan.offloaded_bytes)
