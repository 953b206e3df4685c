"""From `--cpu-offload-gb` to a split. By default, a model that fits stays whole, and any other gives up the least."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nybble.display import format_bytes
from nybble.engine.machine import Memory, host_memory
from nybble.engine.neighbours import Neighbour, NoRoomError, memory_alone
from nybble.engine.offload.placement import UNLIMITED_BYTES, Placement
from nybble.engine.offload.split import NO_OFFLOAD, Offload
from nybble.engine.options import MEMORY_OPTIONS, EngineOptions
from nybble.engine.sizing import DEFAULT_BATCH, DEFAULT_GPU_SHARE, NO_TOWER_BYTES, TowerBytes, plan_memory
from nybble.engine.vision import PendingVision
from nybble.errors import OptionError
from nybble.kernels.backend import CacheSpec, OffloadingBackend
from nybble.models.layers.decoder import CausalLM
from nybble.quant.footprint import Footprint

MIN_CONTEXT = 2**12  # a model fits if it gets this much, or all that was asked for
USEFUL_CONTEXT = 2**15  # what offloading makes room for, unless --max-model-len is given
# For what the profile run will add to the formula's step: kernels, graphs and rounding. See `loading.py`.
UNSEEN_BYTES, UNSEEN_BYTES_PER_LAYER = 2**27, 2**23  # for a layer on the GPU, and again for its KV cache
NUM_AMOUNTS = 1024  # between none of the experts and all that can go
UNLIMITED = Memory(UNLIMITED_BYTES, UNLIMITED_BYTES, is_host=False)


class LargerStepError(Exception):
    """The profile run left too little for the KV cache. The engine should choose again, knowing what a step takes."""

    def __init__(self, step_bytes: int) -> None:
        super().__init__(f"A step takes {format_bytes(step_bytes)}, which is more than was planned for.")
        self.step_bytes = step_bytes


class SizedModel(NamedTuple):
    model: CausalLM
    footprint: Footprint
    cache_specs: Sequence[CacheSpec]


class Aim(NamedTuple):
    """What should fit on the GPU beside the weights that stay."""

    context: int
    tower: TowerBytes
    keeps_margin: bool = True  # the share of the GPU that is left to other programs


def choose_offload(
    models: Sequence[SizedModel],
    options: EngineOptions,
    memory: Memory,
    vision: PendingVision | None = None,
    neighbours: Sequence[Neighbour] = (),
    step_bytes: int | None = None,
) -> Offload:
    """`models` are the target and any draft, and `memory` is the device's, beside the `neighbours`.

    `step_bytes` is what a profile run has measured, if one has.
    """
    if options.cpu_offload_gb == 0:
        return NO_OFFLOAD
    if memory.is_host or not isinstance(models[0].model.backend, OffloadingBackend):
        if options.cpu_offload_gb:
            warnings.warn("--cpu-offload-gb has no effect: all weights are in host memory already.", stacklevel=2)
        return NO_OFFLOAD
    choice = OffloadChoice(models, options, vision, step_bytes)
    if options.cpu_offload_gb:
        return choice.of_size(int(options.cpu_offload_gb * 2**30))
    whole_gpu = memory_alone(neighbours, memory)
    if choice.fits_whole(whole_gpu, options):  # also where no memory would help, which loading will say
        return NO_OFFLOAD
    alone = choice.context(NO_OFFLOAD, whole_gpu)
    unsized = replace(options, gpu_memory_utilization=None, kv_cache_memory=None, num_blocks=None)
    is_option_at_fault = choice.fits_whole(whole_gpu, unsized)
    # Weights make no room for a larger cache unasked. They do for a share of the GPU that they would not start in.
    if is_option_at_fault and (alone or not options.gpu_memory_utilization):
        return NO_OFFLOAD
    if any(other.generates and other.is_loaded for other in neighbours):
        raise NoRoomError("The model needs the whole GPU, and others are loaded.")
    # Those that embed or rerank are used together with this one, so they keep their room.
    beside = replace(memory, free_bytes=memory.free_bytes - sum(other.untouched_bytes for other in neighbours))
    try:
        return choice.least(beside)
    except OptionError:
        if any(other.is_loaded for other in neighbours):
            raise NoRoomError("The model does not fit beside the others that are loaded.") from None
        if neighbours:  # they are only expected
            return choose_offload(models, options, memory, vision, (), step_bytes)
        if alone or is_option_at_fault:
            return NO_OFFLOAD
        raise


class OffloadChoice:
    def __init__(
        self, models: Sequence[SizedModel], options: EngineOptions, vision: PendingVision | None, step_bytes: int | None
    ) -> None:
        self._models, self._options, self._vision = [sized.model for sized in models], options, vision
        self._footprint, self._step_bytes = models[0].footprint, step_bytes
        self._weight_bytes = sum(sized.footprint.num_bytes for sized in models)
        self._specs = [spec for sized in models for spec in sized.cache_specs]

    def context(
        self, offload: Offload, memory: Memory, tower: TowerBytes = NO_TOWER_BYTES, options: EngineOptions | None = None
    ) -> int:
        """That fits, or 0."""
        options = offload.defaults(options or self._options)
        try:
            plan = plan_memory(
                self._models, self._weight_bytes, self._specs, options, memory, self._step_bytes, tower, offload
            )
        except OptionError:
            return 0
        return plan.limits.max_model_len

    def fits_whole(self, memory: Memory, options: EngineOptions) -> bool:
        best = self.context(NO_OFFLOAD, UNLIMITED, options=options)
        return self.context(NO_OFFLOAD, memory, options=options) >= min(best, MIN_CONTEXT)

    def of_size(self, num_bytes: int) -> Offload:
        """That much, up to the next expert or layer, or all that can go."""
        placement = Placement(self._models, self._footprint, self._options)
        counts = range(len(placement.movable) + 1)
        num_bytes = min(max(num_bytes, 1), max(map(placement.most_bytes, counts)))
        if not num_bytes:
            why = placement.why_no_layers or "each shares its KV cache, or feeds the draft head"
            raise OptionError(f"Cannot use --cpu-offload-gb: no layer can run on the CPU, because {why}. Leave it out.")
        num_layers = next(count for count in counts if placement.most_bytes(count) >= num_bytes)
        try:
            return self._with_step(placement.split(num_layers, num_bytes, host_memory().free_bytes))
        except OptionError as error:
            raise OptionError(f"{error} Lower --cpu-offload-gb, or leave it out.") from None

    def least(self, memory: Memory) -> Offload:
        """With a useful context and the vision tower if the host can take enough for those, and else with less."""
        placement, tower = Placement(self._models, self._footprint, self._options), NO_TOWER_BYTES
        if self._vision:
            self._vision.make_room_for_weights()
            tower = self._vision.num_bytes
        useful = min(self.context(NO_OFFLOAD, UNLIMITED), self._options.max_model_len or USEFUL_CONTEXT)
        halved = [useful >> shift for shift in range(useful.bit_length()) if useful >> shift > MIN_CONTEXT]
        least = min(useful, MIN_CONTEXT)
        aims = [Aim(context, tower) for context in (*halved, least)]
        aims += [Aim(least, tower, keeps_margin=False), Aim(least, NO_TOWER_BYTES, keeps_margin=False)]
        problem = None
        for aim in dict.fromkeys(aims):
            try:
                return self._least_for(placement, memory, aim)
            except OptionError as error:
                problem = error
        raise OptionError(
            f"The model's weights take {format_bytes(self._weight_bytes)}, and it does not fit in the GPU's "
            f"{format_bytes(max(memory.free_bytes, 0))} of free memory and the host's together. {problem} "
            "Use a smaller or more quantized model (--quantization int4 quantizes one while loading)."
        )

    def _least_for(self, placement: Placement, memory: Memory, aim: Aim) -> Offload:
        options, target = self._options, self._models[0]
        if aim.keeps_margin and all(getattr(options, name) is None for name in MEMORY_OPTIONS):
            share = DEFAULT_GPU_SHARE * max(memory.free_bytes, 1) / memory.total_bytes
            options = replace(options, gpu_memory_utilization=share)
        is_estimated = target.backend.device.type == "cuda" and self._step_bytes is None

        def fits(offload: Offload) -> bool:
            count = target.config.num_layers - len(offload.layers) + len(self._specs) - len(offload.cache_indexes)
            unseen_bytes = UNSEEN_BYTES + count * UNSEEN_BYTES_PER_LAYER if is_estimated else 0
            beside = aim.tower._replace(step=aim.tower.step + unseen_bytes)
            return self.context(self._with_step(offload), memory, beside, options) >= aim.context

        counts = range(len(placement.movable) + 1)
        num_layers = next((count for count in counts if fits(placement.sketch(count, placement.most_bytes(count)))), -1)
        if num_layers < 0:
            staying = format_bytes(self._weight_bytes - placement.most_bytes(counts[-1]))
            limit = " within --gpu-memory-utilization" if self._options.gpu_memory_utilization else ""
            why = f"No layer can run on the CPU, because {placement.why_no_layers}." if placement.why_no_layers else ""
            raise OptionError(
                f"The {staying} that must stay on the GPU leave it too little for a step and the KV cache{limit}. "
                f"{why or '--backend cpu leaves the GPU out.'}"
            )
        most = placement.most_bytes(num_layers)
        amounts = [most * index // NUM_AMOUNTS for index in range(1, NUM_AMOUNTS + 1)]
        num_bytes = amounts[bisect_left(amounts, True, key=lambda amount: fits(placement.sketch(num_layers, amount)))]
        offload = placement.split(num_layers, num_bytes, host_memory().free_bytes)
        if not fits(offload):
            raise OptionError("The host has no room for the KV cache of the layers that would run on the CPU.")
        return self._with_step(offload)

    def _with_step(self, offload: Offload) -> Offload:
        """A layer on the CPU would hold a GPU's step up for many seconds."""
        if not offload.layers or (self._vision and self._vision.needs_whole_images):
            return offload
        return replace(offload, step_tokens=max(DEFAULT_BATCH["cpu"][1], self._options.max_num_seqs or 0))
