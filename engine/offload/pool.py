"""Experts in pinned host memory, and the slots on the GPU that hold the recently used ones."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy

from nybble.engine.offload.slots import Integers, SlotTable
from nybble.engine.outputs import ExpertStats
from nybble.kernels.backend import Backend, OffloadingBackend
from nybble.kernels.streams import SideStream, Stopwatch, wait_for_stream
from nybble.kernels.weights import Weight, WeightSpec

NUM_TIMED_COPIES = 8
NO_SLOTS = numpy.empty(0, numpy.int64)


class HostStack(NamedTuple):
    """One projection of a layer's experts."""

    pinned: Any  # in the GPU's layout
    for_cpu: Any  # in the CPU's, if that runs any


class HostPacker:
    """Stands in for the back end while experts load. Each is read once, and is on the GPU only to be packed."""

    def __init__(self, gpu: Backend, host: Backend | None) -> None:
        self._gpu, self._host = gpu, host

    def pack_experts(self, spec: WeightSpec, count: int, experts: Iterable[tuple[Weight, Any]]) -> HostStack:
        gpu, pinned = self._gpu, list[Any]()
        assert isinstance(gpu, OffloadingBackend)

        def pin() -> Iterator[tuple[Weight, Any]]:
            for index, expert in enumerate(experts):
                packed = gpu.pack_experts(spec, 1, [expert])
                if not pinned:
                    pinned.append(gpu.new_experts(packed, count, on_host=True))
                gpu.copy_experts(packed, pinned[0], [(0, index)])
                yield expert

        passing = pin()
        for_cpu = self._host.pack_experts(spec, count, passing) if self._host else None
        for _ in passing:
            pass
        return HostStack(pinned[0], for_cpu)


class SlotPool:
    def __init__(
        self, gpu: Backend, layers: Sequence[Sequence[Any]], num_experts: int, num_slots: int, stats: ExpertStats
    ) -> None:
        """`layers` has each one's pinned stacks. The slots start out full, with as many experts of each."""
        assert isinstance(gpu, OffloadingBackend) and num_slots >= num_experts
        self._gpu, self._device, self._layers, self._stats = gpu, gpu.device, layers, stats
        self.table = SlotTable(len(layers), num_experts, num_slots)
        self.stacks = [gpu.new_experts(stack, num_slots, on_host=False) for stack in layers[0]]
        self._side = SideStream(self._device)
        self._arriving: set[int] = set()  # slots that the side stream may still be writing
        # torch does not know what that stream still uses, so the stacks stay until it has finished.
        weakref.finalize(self, _finish, self._side, self.stacks, layers).atexit = False
        for layer, slots in enumerate(numpy.array_split(numpy.arange(num_slots), len(layers))):
            experts = numpy.arange(len(slots))
            self._copy(layer, experts, slots)
            self.table.assign(layer, experts, slots)

    def time_copy(self) -> float:
        """Seconds for an expert. Some are copied again to where they are, one by one, as misses would be."""
        experts = numpy.flatnonzero(self.table.slots[0] >= 0)[:NUM_TIMED_COPIES]
        wait_for_stream(self._device)
        stopwatch = Stopwatch(self._device)
        for expert in experts[:, None]:
            self._copy(0, expert, self.table.slots[0, expert])
        stopwatch.stop()
        wait_for_stream(self._device)
        return stopwatch.seconds / len(experts)

    def fetch(self, layer: int, experts: Integers, kept: Integers) -> Integers:
        """Copies them before whatever the step queues next, and gives their slots. The step also reads `kept`."""
        slots = self._evict(len(experts), kept) if len(experts) else NO_SLOTS
        if self._arriving and not self._arriving.isdisjoint([*kept.tolist(), *slots.tolist()]):
            self._side.join()
            self._arriving.clear()
        if len(experts):
            self._copy(layer, experts, slots)
            self.table.assign(layer, experts, slots)
        return slots

    def fetch_for_later(self, layer: int, experts: Integers, kept: Integers) -> None:
        """Beside the step, and only if the last such copy is done, so that none queue up before those it waits for."""
        if self._side.is_idle:
            slots = self._evict(len(experts), kept)
            self._arriving = set(slots.tolist())
            self._side.run(partial(self._copy, layer, experts, slots))
            self.table.assign(layer, experts, slots)
            self.table.touch(slots)

    def _evict(self, count: int, kept: Integers) -> Integers:
        slots, num_evicted = self.table.evict(count, kept)
        self._stats.num_expert_evictions += num_evicted
        return slots

    def _copy(self, layer: int, experts: Integers, slots: Integers) -> None:
        pairs = list(zip(experts.tolist(), slots.tolist(), strict=True))
        for source, target in zip(self._layers[layer], self.stacks, strict=True):
            self._gpu.copy_experts(source, target, pairs)


def _finish(side: SideStream, *used: object) -> None:
    side.finish()
