"""Turns bytes that must leave the GPU into a split: experts first, and whole layers only where those are too few."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, cached_property

from torch import nn

from nybble.display import format_bytes
from nybble.engine.machine import usable_cores
from nybble.engine.offload.split import ExpertPool, Offload
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError
from nybble.kernels.backend import Backend
from nybble.models.heads.head import DraftHead
from nybble.models.layers.attention import PagedAttention
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.delta_net import Recurrence
from nybble.models.layers.linear import Linear
from nybble.models.layers.moe import Experts
from nybble.quant.footprint import Footprint

# Each layer with a cache waits for the host at every step, so as few get one as leave this share of their experts on
# the GPU.
CACHED_SHARE = 0.5
# Of the host's free memory. Pinned pages cannot be swapped out, and the second layout only makes misses quicker.
MAX_HOST_SHARE, MAX_HOST_SHARE_FOR_TWO_LAYOUTS = 0.9, 0.75
UNLIMITED_BYTES = 2**44


class Placement:
    def __init__(self, models: Sequence[CausalLM], footprint: Footprint, options: EngineOptions) -> None:
        """Only the first model is split. A draft model or head stays on the GPU."""
        self._model, self._footprint, self._options = models[0], footprint, options
        self._device_bytes = cache(lambda module: _count_bytes(module, footprint))
        self._kinds = {op: _kind_of(op, footprint) for op in self._model.find(Experts)}
        self._host: Backend | None = None
        self._why_no_host = ""
        try:
            self._host = _host_backend(options)
        except OptionError as error:
            self._why_no_host = f"the CPU's kernels do not load ({str(error).rstrip('.')})"
        self.why_no_layers = self._why_no_host
        if self._model.config.wrapped:
            self.why_no_layers = "the model runs as transformers' modules (--model-impl)"
        elif footprint.adapter_bytes:
            self.why_no_layers = "LoRA adapters (--enable-lora) run only on the GPU"
        self.movable = [] if self.why_no_layers else _movable_layers(self._model, models[-1])

    def most_bytes(self, num_layers: int) -> int:
        """That can leave the GPU, with this many layers on the CPU."""
        return self._layer_bytes(num_layers) + self._freeable_bytes(self._experts_on_gpu(num_layers))

    def sketch(self, num_layers: int, num_bytes: int) -> Offload:
        """Enough for a memory plan, as if the host had room for anything."""
        layers = tuple(self.movable[:num_layers])
        inside = {module for layer in layers for module in layer.modules()}
        caches, states = self._keepers
        return Offload(
            layers,
            tuple(index for index, layer in enumerate(self._model.model.layers) if layer in inside),
            num_bytes=max(num_bytes, self._layer_bytes(num_layers)),
            host_spare_bytes=UNLIMITED_BYTES,
            cache_indexes=frozenset(index for index, op in enumerate(caches) if op in inside),
            state_indexes=frozenset(index for index, op in enumerate(states) if op in inside),
        )

    def split(self, num_layers: int, num_bytes: int, host_free_bytes: int) -> Offload:
        """At least `num_bytes` leave the GPU. Raises OptionError if the host has no room for them."""
        sketch, layer_bytes = self.sketch(num_layers, num_bytes), self._layer_bytes(num_layers)
        host_bytes = sum(map(self._host_bytes, sketch.layers))
        room_bytes = int(MAX_HOST_SHARE * host_free_bytes)
        pools = self._pools(self._experts_on_gpu(num_layers), num_bytes - layer_bytes, room_bytes - host_bytes)
        ops = [op for pool in pools for op in pool.ops]
        pinned_bytes = sum(map(self._device_bytes, ops))
        slot_bytes = sum(pool.num_slots * self._device_bytes(pool.ops[0]) // pool.ops[0].num_experts for pool in pools)
        host_bytes += pinned_bytes
        if host_bytes > room_bytes:
            raise OptionError(
                f"The weights that leave the GPU need {format_bytes(host_bytes)} of host memory, and "
                f"{format_bytes(room_bytes)} can be spared."
            )
        why_only_copies = "of --deterministic" if self._options.deterministic else self._why_no_host
        if ops and not why_only_copies:
            second_bytes = sum(map(self._host_bytes, ops))
            if host_bytes + second_bytes <= MAX_HOST_SHARE_FOR_TWO_LAYOUTS * host_free_bytes:
                host_bytes += second_bytes
            else:
                why_only_copies = f"running it on the CPU would take {format_bytes(second_bytes)} more host memory"
        return replace(
            sketch,
            pools=pools,
            num_bytes=layer_bytes + pinned_bytes - slot_bytes,
            host_bytes=host_bytes,
            host_spare_bytes=host_free_bytes - host_bytes,
            host=self._host if sketch.layers or not why_only_copies else None,
            why_only_copies=why_only_copies,
        )

    def _pools(self, candidates: Sequence[Experts], num_bytes: int, room_bytes: int) -> tuple[ExpertPool, ...]:
        """Of the first few layers. Where the host is short of memory, fewer have a cache, and it is smaller."""
        if num_bytes <= 0:
            return ()
        kinds: list[list[Experts]] = []
        for count in range(1, len(candidates) + 1):
            if self._freeable_bytes(candidates[:count]) < num_bytes:
                continue
            more = self._by_kind(candidates[:count])
            pinned_bytes = sum(self._device_bytes(op) for ops in more for op in ops)
            if kinds and pinned_bytes > room_bytes:
                break
            kinds = more
            if num_bytes <= (1 - CACHED_SHARE) * pinned_bytes:
                break
        freeable = self._freeable_bytes([op for ops in kinds for op in ops])
        return tuple(
            ExpertPool(tuple(ops), count + (len(ops) - 1) * count * (freeable - num_bytes) // freeable)
            for ops in kinds
            for count in [ops[0].num_experts]
        )

    def _by_kind(self, ops: Sequence[Experts]) -> list[list[Experts]]:
        """A layer that is alone of its kind would need slots for all of its experts, and so keeps them."""
        kinds = defaultdict(list)
        for op in ops:
            kinds[self._kinds[op]].append(op)
        return [alike for alike in kinds.values() if len(alike) > 1]

    def _freeable_bytes(self, ops: Sequence[Experts]) -> int:
        return sum(self._device_bytes(op) for alike in self._by_kind(ops) for op in alike[1:])

    def _experts_on_gpu(self, num_layers: int) -> list[Experts]:
        gone = {module for layer in self.movable[:num_layers] for module in layer.modules()}
        return [op for op in self._kinds if op not in gone]

    def _layer_bytes(self, num_layers: int) -> int:
        return sum(map(self._device_bytes, self.movable[:num_layers]))

    def _host_bytes(self, module: nn.Module) -> int:
        assert self._host
        return _count_bytes(module, replace(self._footprint, backend=self._host))

    @cached_property
    def _keepers(self) -> tuple[list[PagedAttention], list[Recurrence]]:
        """The ops behind `attention_specs` and `state_specs`."""
        caches = [attn for attn in self._model.find(PagedAttention) if attn.kv_layer == attn.index]
        return caches, self._model.find(Recurrence)


def _kind_of(op: Experts, footprint: Footprint) -> Hashable:
    specs = [footprint.specs[linear] for linear in (op.gate_up_proj, op.down_proj)]
    return op.num_experts, op.down_proj.has_bias, *(tuple(some[: len(some) // op.num_experts]) for some in specs)


def _count_bytes(module: nn.Module, footprint: Footprint) -> int:
    linears = [linear for linear in module.modules() if isinstance(linear, Linear)]
    return footprint.bytes_of(linears) + sum(4 * parameter.numel() for parameter in module.parameters())


def _movable_layers(model: CausalLM, draft: CausalLM) -> list[nn.Module]:
    """Not those that share a KV cache with another layer or a draft head, nor those whose input a head reads."""
    attentions = model.find(PagedAttention)
    shared = {attn.kv_layer for attn in attentions if attn.kv_layer != attn.index}
    staying: set[nn.Module] = {attn for attn in attentions if attn.kv_layer in shared}
    if isinstance(draft, DraftHead):
        staying.update(draft.taps)
        if not draft.attention_specs:  # it reads the target's last cache of each kind
            staying.update({attn.spec: attn for attn in attentions}.values())
    return [layer for layer in model.model.layers if staying.isdisjoint(layer.modules())]


def _host_backend(options: EngineOptions) -> Backend:
    from nybble.kernels.cpu.backend import CpuBackend

    return CpuBackend(options.threads or usable_cores(), round_inputs=options.dtype != "float32")
