"""The pass over a model's tree that carries a split out. The model's own code sees nothing of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nybble.engine.batches import BatchShape, lay_out, view_batch
from nybble.engine.limits import Limits
from nybble.engine.offload.border import Border
from nybble.engine.offload.costs import MissCosts
from nybble.engine.offload.experts import CachedExperts, CpuExperts
from nybble.engine.offload.layers import HostLayer
from nybble.engine.offload.pool import HostPacker, HostStack, SlotPool
from nybble.engine.offload.split import Offload
from nybble.engine.outputs import ExpertStats
from nybble.engine.plan import ChunkInput
from nybble.kernels.backend import Backend, OffloadingBackend
from nybble.kernels.operands import PackedExperts
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.moe import Experts
from nybble.models.layers.op import Op
from nybble.quant.load import Loader


class Offloader:
    def __init__(self, offload: Offload, gpu: Backend, max_tokens: int) -> None:
        self.offload, self._gpu, self._border = offload, gpu, Border(gpu.device, max_tokens)
        self._expert_host = offload.host if offload.runs_experts_on_cpu else None
        self._is_idle = False
        self.stats = ExpertStats()

    def load(self, loader: Loader, max_cached_bytes: int) -> None:
        """What belongs on the host goes there as it is read, so the GPU never has more than its share."""
        offload, host = self.offload, self.offload.host
        for layer in offload.layers:
            assert host
            for module in layer.modules():
                loader.host_backends[module] = host
                if isinstance(module, Op):
                    module.backend = host
        packer: Any = HostPacker(self._gpu, self._expert_host)
        for op in (op for pool in offload.pools for op in pool.ops):
            loader.host_backends |= dict.fromkeys((op.gate_up_proj, op.down_proj), packer)
        loader.load(max_cached_bytes)
        with self._gpu.stepping():
            self._install(loader.model)

    def begin_step(self, chunks: Sequence[ChunkInput], shape: BatchShape, limits: Limits, marks_drafts: bool) -> None:
        border, chunks = self._border, () if self._is_idle else chunks
        num_tokens = sum(len(chunk.token_ids) for chunk in chunks)
        border.num_tokens, border.num_padded_tokens, border.batch = num_tokens, shape.num_tokens, None
        if self.offload.layers and chunks:
            context, num_groups = limits.max_model_len, len(limits.groups)
            unpadded = BatchShape(num_tokens, len(chunks), num_tokens - len(chunks) + 1, context, context)
            integers = lay_out(chunks, unpadded, limits.block_size, num_groups, marks_drafts)
            border.batch = view_batch(unpadded, integers, num_groups, marks_drafts)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """For the profile run: the host takes every token for padding, which changes nothing on the GPU."""
        self._is_idle = True
        try:
            yield
        finally:
            self._is_idle = False

    def _install(self, model: CausalLM) -> None:
        gpu, host = self._gpu, self.offload.host
        assert isinstance(gpu, OffloadingBackend)
        for layer in self.offload.layers:
            assert host
            vars(layer)["forward"] = HostLayer(layer, model, host, self._border)
        for ops, num_slots in self.offload.pools:
            # Equal specs may hide different codebooks, or different 16-bit floats.
            kinds = defaultdict(list)
            for op in ops:
                kinds[tuple(gpu.experts_layout(stack.pinned) for stack in _stacks_of(op))].append(op)
            for alike in kinds.values():
                self._install_pool(alike, max(num_slots * len(alike) // len(ops), ops[0].num_experts))

    def _install_pool(self, ops: Sequence[Experts], num_slots: int) -> None:
        host, pinned = self._expert_host, [[stack.pinned for stack in _stacks_of(op)] for op in ops]
        pool, caches = SlotPool(self._gpu, pinned, ops[0].num_experts, num_slots, self.stats), []
        for layer, op in enumerate(ops):
            *gate_up, down = (stack.for_cpu for stack in _stacks_of(op))
            cpu = CpuExperts(host, PackedExperts(tuple(gate_up), down, op.activation, op.is_gated)) if host else None
            caches.append(CachedExperts(self._gpu, pool, layer, cpu, self._border, self.stats))
            stacks = iter(pool.stacks)
            for linear in (op.gate_up_proj, op.down_proj):
                linear.weights = [(outputs, next(stacks)) for outputs, _ in linear.weights]
            vars(op)["backend"] = caches[-1]
        if host:
            costs = MissCosts(pool.time_copy(), caches[0].time_cpu(ops[0].gate_up_proj.in_features))
            for cached in caches:
                cached.costs = costs


def _stacks_of(op: Experts) -> list[HostStack]:
    return [stack for linear in (op.gate_up_proj, op.down_proj) for _, stack in linear.weights]
