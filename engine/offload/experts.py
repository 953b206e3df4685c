"""An MoE layer whose experts are in host memory.

The router's choice goes to the host, which looks it up in the slots. Some misses are copied, and the GPU runs those
with the hits. The CPU runs the others meanwhile, and its sum is added.
"""

import time
from functools import partial
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from nybble.engine.offload.border import Border
from nybble.engine.offload.costs import MissCosts
from nybble.engine.offload.pool import SlotPool
from nybble.engine.offload.slots import NONE, Integers
from nybble.engine.outputs import ExpertStats
from nybble.kernels.backend import Backend, OffloadingBackend
from nybble.kernels.memory import allocate_staging
from nybble.kernels.operands import PackedExperts, Routing
from nybble.kernels.streams import wait_for_stream

MAX_CPU_TOKENS = 256  # in a larger step, an expert has so many tokens that its copy is the cheaper way
MAX_FETCHED_FOR_LATER = 2  # of the experts that the CPU runs in a layer. Without any, the slots would never change
NUM_TIMED_EXPERTS = 4


class CpuExperts(NamedTuple):
    backend: Backend
    experts: PackedExperts


class CpuShare(NamedTuple):
    """What is left to the CPU in the layer that is under way."""

    experts: Integers  # those with the most tokens first
    token_counts: Integers
    slots_in_use: Integers
    is_streaming: bool


class CachedExperts:
    """Stands where an `Experts` op has its back end."""

    costs: MissCosts  # if the CPU runs any

    def __init__(
        self, gpu: Backend, pool: SlotPool, layer: int, cpu: CpuExperts | None, border: Border, stats: ExpertStats
    ) -> None:
        self.device, self.dtype, self._gpu = gpu.device, gpu.dtype, gpu
        self._pool, self._layer, self._cpu, self._border, self._stats = pool, layer, cpu, border, stats
        self._slots = allocate_staging(pool.table.slots.shape[1:], torch.int32, gpu.device)
        self._share: CpuShare | None = None

    def route(self, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return self._gpu.route(scores, routing)

    def moe(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts) -> Tensor:
        """`experts` has the pool's stacks."""
        gpu, border = self._gpu, self._border
        assert isinstance(gpu, OffloadingBackend)
        host_chosen = border.to_host("chosen", chosen)
        if self._cpu is None or border.num_padded_tokens > MAX_CPU_TOKENS:
            gpu.between_graphs(partial(self._look_up, host_chosen, may_use_cpu=False))
            return gpu.moe(x, chosen, shares, experts._replace(slots=border.to_device(self._slots)))
        host_x, host_shares = border.to_host("x", x), border.to_host("shares", shares)
        cpu_sum = border.buffer("sum", tuple(x.shape), torch.float32)
        gpu.between_graphs(partial(self._look_up, host_chosen, may_use_cpu=True))
        gpu_sum = gpu.moe(x, chosen, shares, experts._replace(slots=border.to_device(self._slots)))
        gpu.between_graphs(partial(self._run_on_cpu, host_x, host_chosen, host_shares, cpu_sum))
        return gpu.add(gpu_sum, border.to_device(cpu_sum))

    def time_cpu(self, width: int) -> float:
        """Seconds for an expert with one token. Each is read from memory, and not from the CPU's cache."""
        assert self._cpu
        x, share, times_s = torch.ones(1, width), torch.ones(1, 1), []
        for expert in range(min(NUM_TIMED_EXPERTS, len(self._slots))):
            start_s = time.perf_counter()
            self._cpu.backend.moe(x, torch.tensor([[expert]], dtype=torch.int32), share, self._cpu.experts)
            times_s.append(time.perf_counter() - start_s)
        return min(times_s)

    def _real_rows(self, buffer: Tensor) -> numpy.ndarray:
        border = self._border
        return buffer.numpy()[: len(buffer) // border.num_padded_tokens * border.num_tokens]

    def _look_up(self, chosen: Tensor, may_use_cpu: bool) -> None:
        wait_for_stream(self.device)
        pool, stats, slot_of = self._pool, self._stats, self._pool.table.slots[self._layer]
        counts = numpy.bincount(self._real_rows(chosen).ravel(), minlength=len(slot_of))
        needed = numpy.flatnonzero(counts)
        found = slot_of[needed]
        hits, missing = found[found != NONE], needed[found == NONE]
        # If every layer needs this many, an LRU would have dropped each just before its next use. So these go through
        # the coldest slots, and leave the order of the others alone.
        is_streaming = len(needed) > pool.table.slots_per_layer
        num_copies = len(missing)
        if may_use_cpu and len(missing):
            missing = missing[numpy.argsort(-counts[missing], kind="stable")]
            num_copies = self.costs.count_copies(counts[missing])
        copied, left = numpy.sort(missing[:num_copies]), missing[num_copies:]
        in_use = numpy.concatenate([hits, pool.fetch(self._layer, copied, hits)])
        if not is_streaming:
            pool.table.touch(in_use)
        # Only the padding chooses any other, and its slot may still be being filled.
        self._slots.numpy()[:] = numpy.where(counts, slot_of, NONE)
        self._share = CpuShare(left, counts[left], in_use, is_streaming) if len(left) else None
        stats.num_expert_hits += len(hits)
        stats.num_expert_misses += len(missing)
        stats.num_cpu_experts += len(left)
        stats.num_streamed_experts += num_copies if is_streaming else 0

    def _run_on_cpu(self, x: Tensor, chosen: Tensor, shares: Tensor, total: Tensor) -> None:
        """The GPU has the other experts to run meanwhile."""
        assert self._cpu
        share, (host, experts) = self._share, self._cpu
        total.numpy().fill(0)
        if share is None:
            return
        if not share.is_streaming:
            self._pool.fetch_for_later(self._layer, share.experts[:MAX_FETCHED_FOR_LATER], share.slots_in_use)
        start_s = time.perf_counter()
        is_own = numpy.zeros(len(self._slots), bool)
        is_own[share.experts] = True
        pairs = numpy.nonzero(is_own[self._real_rows(chosen)])
        tokens = torch.from_numpy(pairs[0])
        # Each pair of a token and an expert goes as a token of its own.
        pair_experts, pair_shares = (torch.from_numpy(part.numpy()[pairs])[:, None] for part in (chosen, shares))
        with host.stepping():
            total.index_add_(0, tokens, host.moe(x[tokens].float(), pair_experts, pair_shares, experts))
        self.costs.observe_cpu(share.token_counts, time.perf_counter() - start_s)
