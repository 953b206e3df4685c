"""Which adapter each token of a step has. One that has no slot takes that of the least recently used."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from nybble.engine.adapters import Adapters
from nybble.engine.limits import Limits
from nybble.engine.plan import ChunkInput
from nybble.kernels.memory import pinned
from nybble.models.layers.lora import NO_SLOT
from nybble.quant.adapters import FittedAdapter


class NoAdapters:
    """For a model that takes none."""

    is_active = False  # the step goes through the slots, and so has graphs of its own
    modes: tuple[bool, ...] = (False,)  # the values of that which can come up
    num_loads = 0

    def each_mode(self) -> Iterator[None]:
        """For warming up."""
        for mode in self.modes:
            self.is_active = mode
            yield

    def select(self, chunks: Sequence[ChunkInput], token_ids: Tensor, num_tokens: int) -> None:
        """Before a step. `num_tokens` counts its padding too."""

    def in_layers(self, num_tokens: int) -> AbstractContextManager[None]:
        return nullcontext()

    def in_head(self, rows: Tensor) -> AbstractContextManager[None]:
        """`rows` are among the step's tokens."""
        return nullcontext()


class AdapterBatch(NoAdapters):
    def __init__(self, adapters: Adapters, limits: Limits, is_deterministic: bool) -> None:
        """A step with no adapter keeps its fused kernels, unless its results must not depend on its batch."""
        self._fitter, self._slots = adapters.fitter, adapters.slots
        self.modes = (True,) if is_deterministic or adapters.own else (True, False)
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # by digest, least recently used first
        self._device = self._slots.embedding.backend.device
        self._token_slots = torch.full(
            (limits.max_num_batched_tokens,), NO_SLOT, dtype=torch.int32, device=self._device
        )

    def select(self, chunks: Sequence[ChunkInput], token_ids: Tensor, num_tokens: int) -> None:
        """The device writes a slot in order with the steps, so none that is under way is harmed."""
        wanted = {chunk.adapter.digest: chunk.adapter for chunk in chunks if chunk.adapter}
        self.is_active = bool(wanted) or False not in self.modes
        if not self.is_active:
            return
        for digest in filter(self._slot_of.__contains__, wanted):
            self._slot_of.move_to_end(digest)
        for digest, adapter in wanted.items():
            if digest not in self._slot_of:
                self._load(adapter)
        slots = array("i")
        for chunk in chunks:
            slots.extend([self._slot_of[chunk.adapter.digest] if chunk.adapter else NO_SLOT] * len(chunk.token_ids))
        slots.extend([NO_SLOT] * (num_tokens - len(slots)))
        token_slots = self._token_slots[:num_tokens]
        token_slots.copy_(pinned(torch.frombuffer(slots, dtype=torch.int32), self._device), non_blocking=True)
        if any(self._slots.embedding in adapter.factors for adapter in wanted.values()):
            self._slots.look_up(token_ids[:num_tokens], token_slots)

    def in_layers(self, num_tokens: int) -> AbstractContextManager[None]:
        return self._slots.applied(self._token_slots[:num_tokens]) if self.is_active else nullcontext()

    def in_head(self, rows: Tensor) -> AbstractContextManager[None]:
        if not self.is_active:
            return nullcontext()
        return self._slots.applied(self._token_slots.index_select(0, rows), only=self._fitter.head)

    def _load(self, adapter: FittedAdapter) -> None:
        # Whatever stops the writing, the slot is then nobody's.
        if len(self._slot_of) == self._slots.num_slots:
            self._slot_of.popitem(last=False)
        slot = min(set(range(self._slots.num_slots)).difference(self._slot_of.values()))
        self._slots.write(slot, {linear: self._fitter.parts(adapter, linear) for linear in adapter.factors})
        self._slot_of[adapter.digest] = slot
        self.num_loads += 1
