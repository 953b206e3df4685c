"""Divides memory among the weights, a step's temporaries and the KV cache, before the cache is allocated."""

import logging
import math
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import mul
from typing import NamedTuple

import torch

from nybble.display import format_bytes
from nybble.engine.limits import CacheGroup, Limits, window_blocks
from nybble.engine.machine import Memory, host_memory
from nybble.engine.offload.split import NO_OFFLOAD, Offload
from nybble.engine.options import MEMORY_OPTIONS, EngineOptions
from nybble.errors import OptionError
from nybble.kernels.backend import Backend, CacheSpec, GraphBackend
from nybble.models.heads.head import DraftHead
from nybble.models.protocol import Model

log = logging.getLogger(__name__)

LOGITS_PER_SLICE = {"cpu": 2**22, "cuda": 2**24}  # each slice reads the head again
MAX_PADDED_HEAD_ROWS = 256
SAMPLER_COPIES = 8  # of a slice of logits, at the sampler's peak
DEFAULT_BATCH = {"cpu": (64, 256), "cuda": (256, 2048)}  # sequences, tokens
DEFAULT_GPU_SHARE = 0.9
GPU_SLACK_BYTES = 3 * 2**27  # compiled kernels, their workspace, and the allocator's rounding
MAX_DEFAULT_SWAP_BYTES = 4 * 2**30
# On the way to disk, and again from it. These bound what one step copies, and so how long it holds up the streams.
STAGING_BYTES, MAX_STAGED_BLOCKS = 2**25, 512
LONG_PROMPT_TOKENS = 16384  # however small max_num_seqs is, a window's pool may keep this many for prefix hits


class TowerBytes(NamedTuple):
    weights: int = 0
    step: int = 0  # to encode the largest image, and to keep the output of recent ones


NO_TOWER_BYTES = TowerBytes()


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    weight_bytes: int
    step_bytes: int  # the temporaries of the largest step, the rope table, and on a CPU the buffers for the disk
    cache_bytes: int  # with the recurrent states
    swap_bytes: int
    wanted_context: int
    offloaded_bytes: int = 0  # of the weights
    host_cache_bytes: int = 0  # of the cache: that of layers on the CPU

    @property
    def device_bytes(self) -> int:
        return self.weight_bytes - self.offloaded_bytes + self.step_bytes + self.cache_bytes - self.host_cache_bytes


def rows_per_slice(vocab_size: int, backend: Backend, max_rows: int) -> int:
    """The head runs on this many rows at a time, so a long prompt's logits are never in memory at once."""
    if not isinstance(backend, GraphBackend):
        return max(min(LOGITS_PER_SLICE[backend.device.type] // vocab_size, max_rows), 1)
    fitting = max(min(LOGITS_PER_SLICE["cuda"] // vocab_size, MAX_PADDED_HEAD_ROWS), 1)
    return min(1 << (fitting.bit_length() - 1), 1 << (max_rows - 1).bit_length())


def device_memory(device: torch.device) -> Memory:
    if device.type == "cpu":
        return host_memory()
    torch.cuda.empty_cache()
    if getattr(torch.cuda.get_device_properties(device), "is_integrated", False):
        return host_memory()  # as on a Jetson, where the driver would count the file cache as taken
    free, total = torch.cuda.mem_get_info(device)
    return Memory(total, free, is_host=False)


def batch_limits(options: EngineOptions, device: torch.device) -> tuple[int, int]:
    """Sequences and tokens in a step. A default gives way to the other option."""
    default_seqs, default_tokens = DEFAULT_BATCH[device.type]
    num_seqs = options.max_num_seqs or min(default_seqs, options.max_num_batched_tokens or default_seqs)
    return num_seqs, options.max_num_batched_tokens or max(default_tokens, num_seqs)


def step_bytes(model: Model, options: EngineOptions) -> int:
    config = model.config
    _, num_tokens = batch_limits(options, model.backend.device)
    rope_width = sum(2 * len(rope.frequencies) for rope in {config.rope, config.window_rope})
    rope = rope_width * (options.max_model_len or config.rope.context_length)
    logits = min(LOGITS_PER_SLICE[model.backend.device.type], num_tokens * config.vocab_size) * SAMPLER_COPIES
    return activation_bytes(model, num_tokens) + 4 * (logits + rope)


def head_step_bytes(head: DraftHead, specs: Sequence[CacheSpec], options: EngineOptions, max_drafts: int) -> int:
    """What it adds to a step: the features of each token, spare blocks, logits and rope tables."""
    num_seqs, num_tokens = batch_limits(options, head.backend.device)
    per_token = 2 * len(head.taps) * head.target.config.hidden_size + 3 * head.feature_size + head.widest_activation
    block_bytes = options.block_size * sum(spec.bytes_per_token for spec in specs)
    spare = num_seqs * spare_blocks(max_drafts, options.block_size) * block_bytes
    logits = rows_per_slice(head.config.vocab_size, head.backend, num_seqs) * head.config.vocab_size
    rope = head.rope_width * (options.max_model_len or head.target.config.rope.context_length)
    return num_tokens * per_token * head.backend.dtype.itemsize + spare + 4 * (logits + rope)


def spare_blocks(max_drafts: int, block_size: int) -> int:
    """In a head's cache, for each sequence that drafts: a copy of its first block, and room after its last."""
    return 1 + -(-max_drafts // block_size)


def activation_bytes(model: Model, num_tokens: int) -> int:
    config = model.config
    per_token = 2 * model.widest_activation + 4 * config.hidden_size + 5 * config.num_heads * config.head_dim
    slack = GPU_SLACK_BYTES if model.backend.device.type == "cuda" else 0
    return num_tokens * per_token * model.backend.dtype.itemsize + slack


def check_fit(weight_bytes: int, running_bytes: int, memory: Memory, options: EngineOptions | None = None) -> None:
    if weight_bytes + running_bytes > memory.free_bytes:
        is_limited = options and options.cpu_offload_gb is not None and not memory.is_host
        hint = " Without --cpu-offload-gb, as much as is needed goes to host memory." if is_limited else ""
        raise OptionError(
            f"The model needs {format_bytes(weight_bytes)} for its weights and {format_bytes(running_bytes)} to run, "
            f"and only {format_bytes(memory.free_bytes)} of memory is free. Use a smaller or more quantized model "
            f"(--quantization int4 quantizes one while loading), or free some memory.{hint}"
        )


def plan_memory(
    models: Sequence[Model],
    weight_bytes: int,
    specs: Sequence[CacheSpec],
    options: EngineOptions,
    memory: Memory,
    measured_step_bytes: int | None = None,
    tower: TowerBytes = NO_TOWER_BYTES,
    offload: Offload = NO_OFFLOAD,
) -> MemoryPlan:
    """`models` are the target and any draft model or head, not yet loaded, and `specs` all their layers'."""
    target, block_size = models[0], options.block_size
    longest = target.config.rope.context_length
    context = options.max_model_len or longest
    target.config.check_context(context, longest)
    num_seqs, num_tokens = batch_limits(options, target.backend.device)
    windows = [spec.window for model in models for spec in model.attention_specs]
    split = KvCacheSplit(specs, windows, block_size, context, num_seqs, num_tokens)
    max_drafts = min(options.max_drafts, num_tokens - 1, context)
    step = step_bytes(target, options)
    if isinstance(head := models[-1], DraftHead):
        split.block_bytes[0] += head.feature_size * head.backend.dtype.itemsize
        step += head_step_bytes(head, specs[len(target.attention_specs) :], options, max_drafts)
    step = (measured_step_bytes or step) + tower.step
    weight_bytes += tower.weights
    block_bytes = sum(split.block_bytes)
    state_bytes = bytes_per_state(models, max_drafts)
    staging = 2 * (staged_blocks(block_bytes) * block_bytes + state_bytes) if options.has_disk_cache else 0
    step += staging if memory.is_host else 0
    on_host = HostCache(offload, split, target, specs, state_bytes, max_drafts)
    spare = memory.free_bytes - (weight_bytes - offload.num_bytes) - step
    check_fit(weight_bytes - offload.num_bytes, step + block_bytes, memory, options)
    context_bytes = split.num_bytes(split.blocks(split.one_context, share=0)) + 2 * state_bytes
    cache_bytes = _cache_bytes(options, memory, spare, on_host.device_part(context_bytes), block_bytes)
    cache_bytes = cache_bytes if options.kv_cache_memory is not None else on_host.whole(cache_bytes)
    spare = on_host.whole(spare)
    num_seqs, num_states = count_states(state_bytes, cache_bytes // 2, num_seqs, options.max_num_seqs is None)
    blocks = (
        [options.num_blocks] * len(split.windows)
        if options.num_blocks
        else split.fit(cache_bytes - num_states * state_bytes)
    )
    has_host_blocks = memory.is_host or bool(offload.cache_indexes)
    if not specs or (has_host_blocks and all(getattr(options, name) is None for name in MEMORY_OPTIONS)):
        blocks = [min(count, num_seqs * split.whole_context) for count in blocks]
    paged_bytes = split.num_bytes(blocks)
    used_bytes = paged_bytes + num_states * state_bytes
    if not blocks[0] or max(cache_bytes, used_bytes) > spare:
        states = ""
        if num_states:
            states = f" and {format_bytes(num_states * state_bytes)} of recurrent states (--max-num-seqs)"
        left = format_bytes(max(paged_bytes if options.num_blocks else cache_bytes, 0))
        raise OptionError(
            f"These options leave the KV cache {left}. "
            f"It needs at least one block, {format_bytes(block_bytes)}{states}, and at most {format_bytes(spare)} is "
            "free beside the weights. Change --kv-cache-memory, --num-blocks or --gpu-memory-utilization."
        )
    max_model_len = context if blocks[0] >= split.one_context else blocks[0] * block_size
    host_spare = spare - used_bytes if memory.is_host else max(host_memory().free_bytes - staging, 0)
    host_cache_bytes = on_host.num_bytes(blocks, num_states)
    if offload:
        host_spare = max(offload.host_spare_bytes - host_cache_bytes - staging, 0)
    if target.backend.device.type == "cuda":
        host_spare //= 2  # torch may round pinned memory up to a power of two
    swappable_bytes = paged_bytes + num_seqs * state_bytes
    swap_bytes = _swap_bytes(options, swappable_bytes, host_spare)
    host_states = 0
    if state_bytes:  # their share, but one at least if that leaves as much again for its blocks
        host_states = min(max(num_seqs * swap_bytes // swappable_bytes, int(swap_bytes >= 2 * state_bytes)), num_seqs)
    host_blocks = [count * (swap_bytes - host_states * state_bytes) // paged_bytes for count in blocks]
    limits = Limits(
        vocab_size=target.config.vocab_size,
        max_model_len=max_model_len,
        max_num_seqs=num_seqs,
        max_num_batched_tokens=num_tokens,
        block_size=block_size,
        groups=tuple(map(CacheGroup, split.windows, blocks, host_blocks)),
        num_states=num_states,
        num_host_states=host_states,
        max_drafts=max_drafts,
        rope_switch=target.config.rope.switch(max_model_len),
        context_note=target.config.context_note,
    )
    host_bytes = split.num_bytes(host_blocks) + host_states * state_bytes
    return MemoryPlan(limits, weight_bytes, step, used_bytes, host_bytes, context, offload.num_bytes, host_cache_bytes)


def bytes_per_state(models: Sequence[Model], max_drafts: int) -> int:
    """A state is the same index in every recurrent layer, a draft model's too."""
    return sum(replace(spec, max_drafts=max_drafts).num_bytes for model in models for spec in model.state_specs)


def staged_blocks(block_bytes: int) -> int:
    """Of each cache group, in each direction. `block_bytes` is of all groups together."""
    return min(max(STAGING_BYTES // max(block_bytes, 1), 1), MAX_STAGED_BLOCKS)


def _cache_bytes(options: EngineOptions, memory: Memory, spare: int, context_bytes: int, block_bytes: int) -> int:
    if options.kv_cache_memory is not None:
        return int(options.kv_cache_memory)
    taken = memory.free_bytes - spare
    if options.gpu_memory_utilization:
        swap = int((options.swap_space or 0) * 2**30)
        if memory.is_host and swap < spare:  # a line that was written for a GPU counts on both
            spare -= swap
        return min(int(options.gpu_memory_utilization * memory.total_bytes) - taken, spare)
    # Leave room for other programs, but less if one full context needs it.
    usual = spare // 4 if memory.is_host else int(DEFAULT_GPU_SHARE * memory.free_bytes) - taken
    return max(usual, min(context_bytes, spare * 3 // 4), block_bytes)


def announce_context(plan: MemoryPlan, options: EngineOptions) -> None:
    fitting, wanted = plan.limits.max_model_len, plan.wanted_context
    if fitting == wanted:
        return
    message = f"The KV cache holds {fitting} tokens, so the context is lowered to that from {wanted}."
    if options.max_model_len:
        warnings.warn(f"{message} Raise --kv-cache-memory for more, or on a GPU --cpu-offload-gb.", stacklevel=2)
    else:
        log.info(message)


def _swap_bytes(options: EngineOptions, cache_bytes: int, free_bytes: int) -> int:
    if options.preemption_mode == "recompute":
        return 0
    if options.swap_space is None:
        return min(cache_bytes, MAX_DEFAULT_SWAP_BYTES, free_bytes // 4)
    if (wanted := int(options.swap_space * 2**30)) > free_bytes:
        raise OptionError(f"--swap-space is {format_bytes(wanted)}, and {format_bytes(free_bytes)} of memory is free.")
    return wanted


class KvCacheSplit:
    """Divides the cache among the cache groups. It all follows from the blocks of the one that looks back furthest."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        windows: Sequence[int | None],
        block_size: int,
        context: int,
        num_seqs: int,
        step_tokens: int,
    ) -> None:
        token_bytes = Counter[int | None]()
        for spec, window in zip(specs, windows, strict=True):
            token_bytes[window if window and window < context else None] += spec.bytes_per_token
        self.block_size = block_size
        self.windows = sorted(token_bytes, key=lambda window: -(window or context)) or [None]
        # A model with only recurrent layers still counts its tokens in blocks.
        self.block_bytes = [block_size * max(token_bytes[window], 1) for window in self.windows]
        self.whole_context = -(-context // block_size)
        self._needed = [
            min(self.whole_context, window_blocks(window or context + 1, block_size)) for window in self.windows
        ]
        self._useful = [max(2 * num_seqs * needed, LONG_PROMPT_TOKENS // block_size) for needed in self._needed]
        self.one_context = self._needed[0]
        self._step_blocks = -(-step_tokens // block_size)

    def blocks(self, first: int, share: int | None = None) -> list[int]:
        """A window's group gets half as many: with chats a few windows long, both then fill at about the same time.

        `share` takes the place of that half. Either way it gets at least what one sequence needs.
        """
        share = first // 2 if share is None else share
        others = zip(self._needed[1:], self._useful[1:], strict=True)
        return [first, *(min(first, max(needed + self._step_blocks, min(share, useful))) for needed, useful in others)]

    def num_bytes(self, blocks: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(blocks, self.block_bytes, strict=True))

    def fit(self, num_bytes: int) -> list[int]:
        """One whole context comes first, and the windows get what that leaves."""

        def max_count(limit: int, blocks_of: Callable[[int], list[int]]) -> int:
            return bisect_right(range(1, limit + 1), num_bytes, key=lambda count: self.num_bytes(blocks_of(count)))

        first = max_count(num_bytes // self.block_bytes[0], self.blocks)
        if first >= self.one_context:
            return self.blocks(first)
        first = max_count(self.one_context, partial(self.blocks, share=0))
        return self.blocks(first, max_count(first // 2, partial(self.blocks, first)))


class HostCache:
    """The part of the cache that layers on the CPU keep. A block or a state has a part on each side."""

    def __init__(
        self,
        offload: Offload,
        split: KvCacheSplit,
        target: Model,
        specs: Sequence[CacheSpec],
        state_bytes: int,
        max_drafts: int,
    ) -> None:
        attention_specs, state_specs = target.attention_specs, target.state_specs
        self._block_bytes = [0] * len(split.windows)
        for index in offload.cache_indexes:
            window = attention_specs[index].window
            group = split.windows.index(window) if window in split.windows else 0
            self._block_bytes[group] += split.block_size * specs[index].bytes_per_token
        states = [state_specs[index] for index in offload.state_indexes]
        self._state_bytes = sum(replace(spec, max_drafts=max_drafts).num_bytes for spec in states)
        pairs = zip([*self._block_bytes, self._state_bytes], [*split.block_bytes, state_bytes], strict=True)
        shares = [part / whole for part, whole in pairs if whole]
        # The largest on each side, so that they hold however the cache is divided among its groups and states.
        self._host_share, self._device_share = max(shares), 1 - min(shares)
        self._max_bytes = offload.host_spare_bytes // 2

    def device_part(self, cache_bytes: int) -> int:
        return math.ceil(cache_bytes * self._device_share) if self._host_share else cache_bytes

    def whole(self, device_bytes: int) -> int:
        """The largest cache that takes this much of the device, and fits the host."""
        if not self._host_share or device_bytes < 0:
            return device_bytes
        by_device = device_bytes / self._device_share if self._device_share else math.inf
        return int(min(by_device, self._max_bytes / self._host_share))

    def num_bytes(self, blocks: Sequence[int], num_states: int) -> int:
        return sum(map(mul, blocks, self._block_bytes)) + num_states * self._state_bytes


def count_states(state_bytes: int, max_bytes: int, num_seqs: int, may_lower: bool) -> tuple[int, int]:
    """The sequences that may run at once, and the states. Those beyond one for each hold snapshots."""
    if not state_bytes:
        return num_seqs, 0
    affordable = max_bytes // state_bytes
    num_seqs = min(num_seqs, max(affordable // 2, 1)) if may_lower else num_seqs
    return num_seqs, max(min(4 * num_seqs + 16, affordable), num_seqs + 1)
