"""Which adapter each token of a step has. One that has no slot takes that of the least recently used."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from nybble.engine.adapters import Adapters
from nybble.kernels.memory import pinned
from nybble.models.layers.lora import NO_SLOT
from nybble.quant.adapters import FittedAdapter


class AdapterBatch:
    def __init__(self, adapters: Adapters, max_tokens: int, is_always_active: bool) -> None:
        """A step with no adapter runs as it would without this, unless its results must not depend on its batch."""
        self._fitter, self._slots = adapters.fitter, adapters.slots
        self.modes = (True,) if is_always_active else (True, False)  # the values of `is_active` that can come up
        self.is_active = is_always_active
        self.num_loads = 0
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # by digest, least recently used first
        self._device = self._slots.embedding.backend.device
        self._token_slots = torch.full((max_tokens,), NO_SLOT, dtype=torch.int32, device=self._device)

    def select(self, adapters: Sequence[FittedAdapter | None], sizes: Sequence[int], token_ids: Tensor) -> None:
        """That of each chunk. The device writes a slot in order with the steps, so none under way is harmed."""
        wanted = {adapter.digest: adapter for adapter in adapters if adapter}
        self.is_active = bool(wanted) or False not in self.modes
        if not self.is_active:
            return
        for digest in wanted.keys() & self._slot_of.keys():
            self._slot_of.move_to_end(digest)
        for digest, adapter in wanted.items():
            if digest not in self._slot_of:
                self._load(adapter)
        slots = array("i")
        for adapter, size in zip(adapters, sizes, strict=False):
            slots += array("i", [self._slot_of[adapter.digest] if adapter else NO_SLOT]) * size
        slots += array("i", [NO_SLOT]) * (len(token_ids) - len(slots))
        token_slots = self._token_slots[: len(slots)]
        token_slots.copy_(pinned(torch.frombuffer(slots, dtype=torch.int32), self._device), non_blocking=True)
        if any(self._slots.embedding in adapter.factors for adapter in wanted.values()):
            self._slots.look_up(token_ids, token_slots)

    def in_layers(self, num_tokens: int) -> AbstractContextManager[None]:
        return self._slots.applied(self._token_slots[:num_tokens]) if self.is_active else nullcontext()

    def in_head(self, rows: Tensor) -> AbstractContextManager[None]:
        """`rows` are among the step's tokens."""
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
