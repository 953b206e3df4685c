"""What each model would take here at each precision, by the engine's own planner. No weight is read."""

import logging
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from nybble.app.chat.chat_format import detect_chat_format
from nybble.app.hosting.library import QUANTIZATIONS, STORED
from nybble.app.ui.models.sizes import Fit, SizeEstimate, SizeQuery
from nybble.app.ui.models.suggestions import Suggestion
from nybble.engine.draft_choice import DraftChoice
from nybble.engine.machine import Memory
from nybble.engine.model_files import open_tokenizer
from nybble.engine.offload.choice import SizedModel, choose_offload
from nybble.engine.options import EngineOptions
from nybble.engine.pooling.startup import PendingPoolingModel
from nybble.engine.sizing import device_memory, plan_memory, step_bytes
from nybble.engine.startup import PendingModel, backend_for, cache_specs, is_for_pooling, open_checkpoint
from nybble.engine.vision import PendingVision
from nybble.errors import NybbleError, OptionError
from nybble.kernels.backend import Backend, CacheSpec
from nybble.models.families import build_model, config_of
from nybble.models.layers.decoder import CausalLM
from nybble.models.link import bind
from nybble.quant.footprint import Footprint, footprint_of_config
from nybble.quant.load import Loader

ADVISES_DOWNLOAD = re.compile(r"download (it\.|[\w ]+ again)", re.IGNORECASE)  # as the readers do for damaged files
POOLING_ABILITIES = {"embed": "Embeddings", "score": "Reranking"}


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
            estimate = SizeEstimate(str(error), is_damaged=bool(ADVISES_DOWNLOAD.search(str(error))))
        finally:
            logging.disable(logging.NOTSET)
        on_progress(estimate)


def _examine(query: SizeQuery, held_bytes: int) -> SizeEstimate:
    options, name = query.options, query.source
    if query.suggestion:
        return _examine_suggestion(query.suggestion, options, held_bytes)
    checkpoint = open_checkpoint(name, options, download_weights=False)
    get_tokenizer = cache(lambda: open_tokenizer(name, checkpoint.source, options, query.chat_template))
    if is_for_pooling(checkpoint, options):
        return _examine_pooling(PendingPoolingModel(checkpoint, get_tokenizer(), options), held_bytes)
    config = config_of(checkpoint.config, name, options.model_impl)
    backend = backend_for(config, options)

    @cache
    def size(method: str | None) -> Sized:
        chosen = replace(options, quantization=method)
        pending = PendingModel(checkpoint, config, backend, chosen)
        vision = PendingVision(pending, get_tokenizer, chosen)
        return Sized(pending.model, pending.footprint, pending.cache_specs, (pending, vision))

    target, vision = size(None).on_disk  # type: ignore[misc]
    abilities = ["Images"] if vision.info else []
    tokenizer = get_tokenizer() if query.wants_abilities else None
    has_chat_template = bool(tokenizer and tokenizer.has_chat_template)
    if tokenizer and has_chat_template:
        chat_format = detect_chat_format(tokenizer, ())
        abilities += ["Tools"] if chat_format.lists_tools or chat_format.needs_written_calls else []
        abilities += ["Reasoning"] if chat_format.reasoning else []
    memory = _memory(backend, held_bytes)
    methods = [None] if target.reader.format else [None, *QUANTIZATIONS]
    return replace(
        _describe(target, memory),
        has_chat_template=has_chat_template,
        abilities=tuple(abilities),
        fits={method or STORED: _fit(size, method, options, memory) for method in methods},
    )


def _examine_suggestion(suggestion: Suggestion, options: EngineOptions, held_bytes: int) -> SizeEstimate:
    config = config_of(suggestion.config, suggestion.name, options.model_impl)
    backend = backend_for(config, options)
    bind(model := build_model(config), backend)
    memory, stored = _memory(backend, held_bytes), footprint_of_config(model, backend, None)
    other_bytes = 2 * max(suggestion.num_weights - stored.num_weights, 0)  # a vision tower's and a draft head's

    def size(method: str | None) -> Sized:
        footprint = footprint_of_config(model, backend, method)
        footprint.vector_bytes += other_bytes
        return Sized(model, footprint, cache_specs(model, footprint.cache_dtype(options.kv_cache_dtype)), None)

    return SizeEstimate(
        format="plain",
        num_weights=suggestion.num_weights,
        stored_bytes=2 * suggestion.num_weights,
        abilities=suggestion.abilities,
        context=config.rope.context_length,
        free_bytes=memory.free_bytes,
        is_on_gpu=backend.device.type != "cpu",
        fits={method or STORED: _fit(size, method, options, memory) for method in (None, *QUANTIZATIONS)},
    )


def _examine_pooling(pending: PendingPoolingModel, held_bytes: int) -> SizeEstimate:
    """Only as stored: other weights would give other vectors than those that a client has kept."""
    memory = _memory(pending.model.backend, held_bytes)
    try:
        context = pending.plan_memory(memory).limits.max_model_len
    except OptionError:
        context = 0
    return replace(
        _describe(pending, memory),
        abilities=(POOLING_ABILITIES[pending.pooling.task],),
        pools=True,
        context=pending.limits.max_model_len,
        fits={STORED: Fit(pending.footprint.num_bytes, context)},
    )


def _describe(loader: Loader, memory: Memory) -> SizeEstimate:
    return SizeEstimate(
        format=loader.reader.format_name,
        bits=loader.footprint.bits,
        num_weights=loader.footprint.num_weights,
        stored_bytes=sum(tensor.num_bytes for tensor in loader.checkpoint.store.tensors.values()),
        context=loader.model.config.rope.context_length,
        context_note=loader.model.config.context_note,
        free_bytes=memory.free_bytes,
        is_on_gpu=loader.model.backend.device.type != "cpu",
    )


def _memory(backend: Backend, held_bytes: int) -> Memory:
    memory = device_memory(backend.device)
    return replace(memory, free_bytes=min(memory.free_bytes + held_bytes, memory.total_bytes))


def _fit(size: Callable[[str | None], Sized], method: str | None, options: EngineOptions, memory: Memory) -> Fit:
    options, vision, drafts = replace(options, quantization=method), None, []
    try:
        model, footprint, specs, on_disk = size(method)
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
