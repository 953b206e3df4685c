"""Which expert is in which of the GPU's slots: an LRU for all layers of a pool."""

import numpy
from numpy.typing import NDArray

Integers = NDArray[numpy.int64]
NONE = -1


class SlotTable:
    def __init__(self, num_layers: int, num_experts: int, num_slots: int) -> None:
        self.slots = numpy.full((num_layers, num_experts), NONE)
        self.slots_per_layer = num_slots / num_layers
        self._owners = numpy.full(num_slots, NONE)  # as indexes into all of `slots`
        self._last_used = numpy.zeros(num_slots, numpy.int64)
        self._now = 0

    def touch(self, slots: Integers) -> None:
        self._now += 1
        self._last_used[slots] = self._now

    def evict(self, count: int, kept: Integers) -> tuple[Integers, int]:
        """Empties the least recently used slots but for `kept`. Gives them in order, and how many held an expert."""
        last_used = numpy.where(self._owners == NONE, -1, self._last_used)
        last_used[kept] = self._now + 1
        slots = numpy.sort(numpy.argpartition(last_used, count - 1)[:count])
        owners = self._owners[slots]
        owners = owners[owners != NONE]
        self.slots.flat[owners] = NONE
        self._owners[slots] = NONE
        return slots, len(owners)

    def assign(self, layer: int, experts: Integers, slots: Integers) -> None:
        """Until they are touched, they are the first to go again."""
        self._owners[slots] = layer * self.slots.shape[1] + experts
        self._last_used[slots] = 0
        self.slots[layer, experts] = slots
