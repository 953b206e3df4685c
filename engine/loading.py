"""Loads the models and gives them their cache. On a GPU, a rehearsal first shows how much memory is left for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from nybble.engine.forward import Forward
from nybble.engine.kv_cache import KvCache
from nybble.engine.limits import Limits
from nybble.engine.options import EngineOptions
from nybble.engine.rehearsal import record_largest_step, rehearse_largest_steps
from nybble.engine.sizing import MemoryPlan, announce_context, device_memory, plan_memory
from nybble.engine.startup import Blueprint

MIB = 2**20
# What a rehearsal cannot show. Both are allowances, and neither has been measured on a card.
LATER_KERNELS_BYTES, GRAPH_BYTES = 128 * MIB, 4 * MIB
CACHE_ROUNDING_BYTES = 4 * 2 * MIB  # for a layer: torch rounds each of its tensors up


def load(blueprints: Sequence[Blueprint], options: EngineOptions) -> tuple[MemoryPlan, KvCache, list[Forward]]:
    models, specs = [each.model for each in blueprints], [spec for each in blueprints for spec in each.cache_specs]
    backend = models[0].backend
    fit = partial(plan_memory, models, specs, options, device_memory(backend.device))
    plan = fit()  # by formula, so that what cannot fit is refused before any weight is read
    if must_rehearse := is_rehearsed(backend.device):
        empty = tuple(each._replace(num_blocks=0) for each in plan.limits.other_groups)
        limits = replace(plan.limits, num_blocks=0, other_groups=empty, num_states=0, max_model_len=plan.wanted_context)
        peak = peak_bytes(partial(_rehearse, blueprints, limits, options), backend.device)
        num_graphs = 0 if options.enforce_eager else getattr(backend, "most_recordings", 0) * len(models)
        unseen = LATER_KERNELS_BYTES + num_graphs * GRAPH_BYTES + len(specs) * CACHE_ROUNDING_BYTES
        plan = fit(max(peak - plan.weight_bytes, 0) + unseen)
    announce_context(plan, options)
    cache, forwards = _attach(blueprints, plan.limits, options, must_load=not must_rehearse)
    if must_rehearse:
        with backend.stepping():
            cache.prepare_moves()
            for forward in forwards:
                record_largest_step(forward, plan.limits)
    return plan, cache, forwards


def is_rehearsed(device: torch.device) -> bool:
    return device.type == "cuda"


def peak_bytes(work: Callable[[], None], device: torch.device) -> int:
    """What torch held at most, and what the driver took besides, as for the kernels' code."""
    torch.cuda.reset_peak_memory_stats(device)
    held, free = torch.cuda.memory_reserved(device), device_memory(device).free_bytes
    work()
    torch.cuda.synchronize(device)
    peak = torch.cuda.max_memory_reserved(device) - held
    taken = free - device_memory(device).free_bytes  # this also gives back what torch has cached
    return peak + max(taken - (torch.cuda.memory_reserved(device) - held), 0)


def _rehearse(blueprints: Sequence[Blueprint], limits: Limits, options: EngineOptions) -> None:
    _, forwards = _attach(blueprints, limits, options, must_load=True)
    with blueprints[0].model.backend.stepping(), torch.no_grad():
        for forward in forwards:
            rehearse_largest_steps(forward, limits)


def _attach(
    blueprints: Sequence[Blueprint], limits: Limits, options: EngineOptions, must_load: bool
) -> tuple[KvCache, list[Forward]]:
    cache = KvCache(blueprints[0].model.backend, limits)
    # These may be refused, so they come first.
    layers = [list(map(cache.add_layer, each.cache_specs, each.model.windows)) for each in blueprints]
    for each, caches in zip(blueprints, layers, strict=True):
        if must_load:
            each.model.loader.load(int(options.weights_cache_size))
        each.model.attach(
            caches, limits.max_model_len, limits.group_of, [*map(cache.add_state, each.model.state_specs)]
        )
    return cache, [Forward(each.model, limits.block_size, options.enforce_eager) for each in blueprints]
