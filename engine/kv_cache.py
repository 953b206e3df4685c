"""The tensors behind the blocks, on the device and on the host."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from nybble.engine.limits import Limits
from nybble.engine.plan import Move
from nybble.kernels.backend import Backend, CacheSpec, LayerCache
from nybble.kernels.memory import allocate


class KvCache:
    """A block is the same index in every layer's tensors, a draft model's too."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self._backend, self._limits = backend, limits
        self.tensors: list[Tensor] = []
        self._host_tensors: list[Tensor] = []

    def add_layers(self, specs: Sequence[CacheSpec]) -> list[LayerCache]:
        layers = [self._backend.new_cache(spec, self._limits.num_blocks + 1, self._limits.block_size) for spec in specs]
        for layer in layers:
            parts = layer.keys, layer.values, layer.key_scales, layer.value_scales
            self.tensors += [part for part in parts if part is not None]
        return layers

    def move(self, moves: Sequence[Move]) -> None:
        for kind, run in groupby(moves, key=lambda move: move.kind):
            sources = self._host() if kind == "swap in" else self.tensors
            targets = self._host() if kind == "swap out" else self.tensors
            from_blocks, to_blocks = torch.tensor([(move.source, move.target) for move in run]).unbind(1)
            from_blocks, to_blocks = from_blocks.to(sources[0].device), to_blocks.to(targets[0].device)
            for source, target in zip(sources, targets, strict=True):
                target.index_copy_(0, to_blocks, source.index_select(0, from_blocks).to(target.device))

    def _host(self) -> list[Tensor]:
        if not self._host_tensors:
            num_blocks = self._limits.num_host_blocks + 1
            self._host_tensors = [allocate((num_blocks, *each.shape[1:]), each.dtype) for each in self.tensors]
        return self._host_tensors
