"""The tensors behind the blocks, on the device and on the host."""

import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from nybble.engine.block_pool import NULL_BLOCK
from nybble.engine.limits import Limits
from nybble.engine.plan import Chunk, Move
from nybble.kernels.backend import Backend, CacheSpec, LayerCache
from nybble.kernels.memory import allocate
from nybble.kernels.streams import SideStream


class KvCache:
    """A block is the same index in every layer's tensors, a draft model's too."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self._backend, self._limits, self._side = backend, limits, SideStream(backend.device)
        self.tensors: list[Tensor] = []
        self._host_tensors: list[Tensor] = []
        self._leaving: set[int] = set()  # blocks that may still be on their way to the host
        weakref.finalize(self, self._side.finish).atexit = False  # torch does not know what a copy still reads

    def add_layers(self, specs: Sequence[CacheSpec]) -> list[LayerCache]:
        layers = [self._backend.new_cache(spec, self._limits.num_blocks + 1, self._limits.block_size) for spec in specs]
        for layer in layers:
            parts = layer.keys, layer.values, layer.key_scales, layer.value_scales
            self.tensors += [part for part in parts if part is not None]
        return layers

    def prepare_moves(self) -> None:
        """Pinning the swap space and compiling the copy take seconds, which the first swap would be blamed for."""
        if self._limits.num_host_blocks:
            self._host()
        self.move([Move("copy", NULL_BLOCK, NULL_BLOCK)])

    def move(self, moves: Sequence[Move]) -> Callable[[], float | None]:
        """Steps go on while blocks are swapped out, and wait for any other move. Returns `SideStream.run`'s timer."""
        host = self._host() if any(move.kind != "copy" for move in moves) else []
        ends = {"swap out": (self.tensors, host), "swap in": (host, self.tensors), "copy": (self.tensors, self.tensors)}

        def copy() -> None:
            for run in _independent_runs(moves):
                self._backend.copy_blocks(*ends[run[0].kind], [(move.source, move.target) for move in run])

        seconds = self._side.run(copy)
        if all(move.kind == "swap out" for move in moves):
            self._leaving.update(move.source for move in moves)
        else:
            self._join()
        return seconds

    def before_writing(self, chunks: Sequence[Chunk]) -> None:
        if self._leaving:
            size = self._limits.block_size
            written = (block for chunk in chunks for block in chunk.sequence.block_table[chunk.start // size :])
            if self._side.is_idle or not self._leaving.isdisjoint(written):
                self._join()

    def _join(self) -> None:
        self._side.join()
        self._leaving.clear()

    def _host(self) -> list[Tensor]:
        if not self._host_tensors:
            self._host_tensors = [_on_host(each, self._limits.num_host_blocks + 1) for each in self.tensors]
        return self._host_tensors


def _on_host(like: Tensor, num_blocks: int) -> Tensor:
    shape = num_blocks, *like.shape[1:]
    return torch.empty(shape, dtype=like.dtype, pin_memory=True) if like.is_cuda else allocate(shape, like.dtype)


def _independent_runs(moves: Sequence[Move]) -> Iterator[Sequence[Move]]:
    """The moves of a run are of one kind, and can be made in any order."""
    start, read, written = 0, set[int](), set[int]()
    for index, (kind, source, target) in enumerate(moves):
        if kind != moves[start].kind or target in written or (kind == "copy" and (source in written or target in read)):
            yield moves[start:index]
            start, read, written = index, set(), set()
        read.add(source)
        written.add(target)
    yield moves[start:]
