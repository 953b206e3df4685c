"""Loads the models and gives them their cache. On a GPU, a profile run first shows how much memory is left for it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch

from nybble.display import format_bytes
from nybble.engine.draft_choice import PendingHead
from nybble.engine.drafter import ModelDrafter
from nybble.engine.forward import Forward
from nybble.engine.head_drafter import HeadDrafter
from nybble.engine.head_forward import DraftForward, TargetForward
from nybble.engine.kv_cache import KvCache, tensors_of
from nybble.engine.limits import Limits
from nybble.engine.machine import Memory
from nybble.engine.neighbours import Neighbour, memory_alone, memory_beside
from nybble.engine.offload.choice import MIN_CONTEXT, LargerStepError
from nybble.engine.offload.offloader import Offloader
from nybble.engine.options import MEMORY_OPTIONS, EngineOptions
from nybble.engine.runner import Runner
from nybble.engine.sizing import MemoryPlan, announce_context, batch_limits, device_memory, plan_memory, spare_blocks
from nybble.engine.startup import PendingModel
from nybble.engine.vision import PendingVision
from nybble.engine.warm_up import prepare_kernels, run_largest_steps
from nybble.errors import OptionError
from nybble.models.heads.head import DraftHead

log = logging.getLogger(__name__)

MIB = 2**20
# What a profile run cannot show. These are allowances, and none has been measured on a GPU.
LATER_KERNELS_BYTES, GRAPH_BYTES_PER_LAYER = 128 * MIB, MIB // 8
CACHE_ROUNDING_BYTES = 4 * 2 * MIB  # for a layer: torch rounds each of its tensors up


def load(
    pending_models: Sequence[PendingModel],
    options: EngineOptions,
    vision: PendingVision,
    neighbours: Sequence[Neighbour] = (),
    check: Callable[[MemoryPlan], None] = lambda plan: None,
    may_offload_more: bool = False,
) -> tuple[MemoryPlan, Runner]:
    """`check` may refuse the plan that a profile run has led to."""
    models = [pending.model for pending in pending_models]
    specs = [spec for pending in pending_models for spec in pending.cache_specs]
    backend = models[0].backend
    weight_bytes = sum(pending.footprint.num_bytes for pending in pending_models)
    offload = pending_models[0].offload
    offloader = Offloader(offload, backend, batch_limits(options, backend.device)[1]) if offload else None
    attach = partial(_attach, pending_models, options, offloader)
    plan_in = partial(plan_memory, models, weight_bytes, specs, options, offload=offload)
    free = device_memory(backend.device)
    vision.fit(partial(plan_in, memory_alone(neighbours, free), None))  # other models make room before the tower goes

    def context_in(memory: Memory) -> int:
        return plan_in(memory, None, vision.num_bytes).limits.max_model_len

    fit = partial(plan_in, memory_beside(neighbours, free, context_in, bool(options.max_model_len)))
    plan = fit(None, vision.num_bytes)  # by formula, so that what cannot fit is refused before any weight is read
    if offload and options.cpu_offload_gb is None:
        share = " within --gpu-memory-utilization" if options.gpu_memory_utilization else ""
        log.warning(
            f"The model does not fit in the GPU's {format_bytes(free.free_bytes)} of free memory{share}, so "
            f"{format_bytes(offload.num_bytes)} of its weights go to host memory, which is slower."
        )
    must_profile = is_profiled(backend.device)
    if must_profile:
        empty = tuple(group._replace(num_blocks=0) for group in plan.limits.groups)
        limits = replace(plan.limits, groups=empty, num_states=0, max_model_len=plan.wanted_context)
        unseen = LATER_KERNELS_BYTES + (len(specs) - len(offload.cache_indexes)) * CACHE_ROUNDING_BYTES
        with offloader.idle() if offloader else nullcontext():
            step_bytes = _profile(attach, limits, weight_bytes - offload.num_bytes, backend.device)
        profiled = partial(fit, step_bytes + unseen)
        if may_offload_more and _context_of(profiled) < _least_context(plan, options):
            raise LargerStepError(step_bytes + unseen)
        plan = vision.fit(profiled)
        check(plan)
    announce_context(plan, options)
    runner = attach(plan.limits, not must_profile, vision.spare_rope_rows(plan.limits))
    runner.image_encoder = vision.load(plan.limits)
    if must_profile:
        with backend.stepping():
            runner.cache.prepare_moves()
    return plan, runner


def _least_context(plan: MemoryPlan, options: EngineOptions) -> int:
    """With less, `choose_offload` would take more weights off the GPU."""
    if plan.offloaded_bytes or all(getattr(options, name) is None for name in MEMORY_OPTIONS):
        return min(plan.limits.max_model_len, MIN_CONTEXT)
    return 1 if options.gpu_memory_utilization else 0


def _context_of(plan: Callable[[], MemoryPlan]) -> int:
    with suppress(OptionError):
        return plan().limits.max_model_len
    return 0


def is_profiled(device: torch.device) -> bool:
    return device.type == "cuda"


def peak_bytes(prepare: Callable[[], Runner], work: Callable[[Runner], None], device: torch.device) -> int:
    """What torch held at most in the work, and what the driver took besides, as for the kernels' code."""
    held, free = torch.cuda.memory_reserved(device), device_memory(device).free_bytes
    runner = prepare()
    torch.cuda.empty_cache()  # checking the kernels takes memory that serving does not
    torch.cuda.reset_peak_memory_stats(device)
    work(runner)
    torch.cuda.synchronize(device)
    peak = torch.cuda.max_memory_reserved(device) - held
    taken = free - device_memory(device).free_bytes  # this also gives back what torch has cached
    return peak + max(taken - (torch.cuda.memory_reserved(device) - held), 0)


def graph_bytes(runner: Runner) -> int:
    """The driver's own memory for every graph that can come up. The sampler's are each about as long as two layers."""
    if not (runner.forward.buckets and runner.forward.capturer):
        return 0
    num_layers = sum(forward.model.config.num_layers for forward in runner.forwards)
    num_steps = sum(map(runner.forward.is_captured, runner.forward.buckets.all_shapes()))
    if runner.forward.offloader:
        num_layers -= len(runner.forward.offloader.offload.layers)
    num_samplers = sum(len(sampler.shapes()) for sampler in runner.samplers)
    return len(runner.forward.adapters.modes) * (num_steps * num_layers + 2 * num_samplers) * GRAPH_BYTES_PER_LAYER


def _profile(attach: Callable[..., Runner], limits: Limits, weight_bytes: int, device: torch.device) -> int:
    """What steps take beside the weights. These stay loaded."""
    num_graph_bytes = 0

    def prepare() -> Runner:
        nonlocal num_graph_bytes
        runner = attach(limits, must_load=True)
        num_graph_bytes = graph_bytes(runner)
        prepare_kernels(runner)
        return runner

    peak = peak_bytes(prepare, partial(run_largest_steps, limits=limits), device)
    return max(peak - weight_bytes, 0) + num_graph_bytes


def _attach(
    pending_models: Sequence[PendingModel],
    options: EngineOptions,
    offloader: Offloader | None,
    limits: Limits,
    must_load: bool,
    spare_rope_rows: int = 0,
) -> Runner:
    cache = KvCache(pending_models[0].model.backend, limits, pending_models[0].offload.host)
    num_spare = limits.max_num_seqs * spare_blocks(limits.max_drafts, limits.block_size)
    if isinstance(pending_models[-1], PendingHead):  # its drafts may pass the end of the context
        spare_rope_rows += limits.max_drafts
    # These may be refused, so they come first.
    layers = [
        [
            cache.add_layer(
                spec,
                attention.window,
                num_spare if isinstance(pending, PendingHead) else 0,
                index in pending.offload.cache_indexes,
            )
            for index, (spec, attention) in enumerate(
                zip(pending.cache_specs, pending.model.attention_specs, strict=True)
            )
        ]
        for pending in pending_models
    ]
    for pending, caches in zip(pending_models, layers, strict=True):
        if must_load:
            load_weights = partial(offloader.load, pending) if offloader and pending.offload else pending.load
            load_weights(int(options.weights_cache_size))
            if pending.adapters:
                pending.adapters.allocate_slots()
        on_host = pending.offload.state_indexes
        states = [cache.add_state(spec, index in on_host) for index, spec in enumerate(pending.model.state_specs)]
        pending.model.attach(caches, states, limits.max_model_len + spare_rope_rows, limits.group_of)
    if isinstance(head := pending_models[-1].model, DraftHead):
        target = TargetForward(head, limits, options, pending_models[0].adapters)
        target.offloader = offloader
        cache.tensors[0].append(target.block_features)
        own_cache = [tensor for layer in layers[-1] for tensor in tensors_of(layer)]
        forward, overlaps = DraftForward(head, limits, options), options.overlaps_on(head.backend.device.type)
        return Runner([target, forward], cache, limits, HeadDrafter(target, forward, limits, own_cache, overlaps))
    forwards = [Forward(pending.model, limits, options, pending.adapters) for pending in pending_models]
    forwards[0].offloader = offloader
    return Runner(forwards, cache, limits, ModelDrafter(forwards[1], limits) if len(forwards) > 1 else None)
