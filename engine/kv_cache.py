"""The tensors behind the blocks, on the device and on the host."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from nybble.engine.block_pool import NULL_BLOCK
from nybble.engine.limits import Limits
from nybble.engine.plan import Chunk, Move
from nybble.kernels.backend import Backend, CacheSpec, LayerCache
from nybble.kernels.memory import allocate, allocate_state
from nybble.kernels.operands import LayerState, StateSpec
from nybble.kernels.streams import SideStream


class KvCache:
    """A block is the same index in the tensors of every layer of its cache group, a draft model's too."""

    def __init__(self, backend: Backend, limits: Limits, host: Backend | None = None) -> None:
        """`host` is the back end of any layers that run on the CPU, beside a GPU."""
        self._backend, self._host_backend = backend, host
        self._limits = limits
        self._side = SideStream(backend.device)
        self.tensors: list[list[Tensor]] = [[] for _ in range(len(limits.groups) + 1)]  # by `Move.group`
        self._of_host_layers: list[set[int]] = [set() for _ in self.tensors]  # as indexes into those
        self._num_on_host = [*(group.num_host_blocks for group in limits.groups), limits.num_host_states]
        self._host_tensors: dict[int, list[Tensor]] = {}
        self._staging: dict[int, tuple[list[Tensor], list[Tensor]]] = {}  # the device's tensors, and the host's
        self._leaving: set[tuple[int, int]] = set()  # groups and blocks that may still be on their way to the host
        weakref.finalize(self, self._side.finish).atexit = False  # torch does not know what a copy still reads

    def add_layer(self, spec: CacheSpec, window: int | None, num_spare: int = 0, on_host: bool = False) -> LayerCache:
        """Spare blocks follow the pool's, and only this layer has them."""
        group = self._limits.group_of(window)
        num_blocks = self._limits.groups[group].num_blocks + 1 + num_spare
        layer = self._backend_of(on_host).new_cache(spec, num_blocks, self._limits.block_size)
        self._add(group, tensors_of(layer), on_host)
        return layer

    def add_state(self, spec: StateSpec, on_host: bool = False) -> LayerState:
        spec = replace(spec, max_drafts=self._limits.max_drafts)
        state = allocate_state(spec, self._limits.num_states + 1, self._backend_of(on_host).device)
        self._add(-1, state.tensors, on_host)
        return state

    def block_bytes(self, group: int) -> int:
        return sum(tensor[0].nbytes for tensor in self.tensors[group])

    def add_staging(self, group: int, count: int) -> list[memoryview]:
        """Buffers for blocks on their way to or from disk. Each has every layer, so one call reads or writes it."""
        tensors = [tensor.view(len(tensor), -1).view(torch.uint8) for tensor in self.tensors[group] if tensor.numel()]
        sizes = [tensor.shape[1] for tensor in tensors]
        like = torch.empty(0, sum(sizes), dtype=torch.uint8, device=self._backend.device)
        buffers = _on_host(like, count)
        word = torch.uint8 if any(size % 8 for size in sizes) else torch.int64  # torch copies element by element
        parts = buffers.split(sizes, 1) if sizes else ()
        self._staging[group] = [tensor.view(word) for tensor in tensors], [part.view(word) for part in parts]
        return [buffer.data for buffer in buffers.numpy()]

    def prepare_moves(self) -> None:
        """Pinning the swap space and loading the kernel take seconds, which the first swap would be blamed for."""
        for index, count in enumerate(self._num_on_host):
            if count:
                self._host(index)
        self.copy_null_blocks()

    def copy_null_blocks(self) -> None:
        self.move([Move("copy", NULL_BLOCK, NULL_BLOCK, group) for group in range(len(self.tensors))])

    def move(self, moves: Sequence[Move]) -> Callable[[], float | None]:
        """Steps go on while blocks are swapped out, and wait for any other move. Returns `SideStream.run`'s timer."""
        ends = {(kind, group): self._sides(kind, group) for kind, group in {(move.kind, move.group) for move in moves}}

        def copy() -> None:
            for run in _independent_runs(sorted(moves, key=lambda move: move.group)):
                pairs = [(move.source, move.target) for move in run]
                for backend, sources, targets in ends[run[0].kind, run[0].group]:
                    backend.copy_blocks(sources, targets, pairs)

        seconds = self._side.run(copy)
        if all(kind in ("swap out", "to disk") for kind, _ in ends):
            self._leaving.update((move.group, move.source) for move in moves)
        else:
            self._join()
        return self._once_done(seconds) if any(kind.endswith("disk") for kind, _ in ends) else seconds

    def before_writing(self, chunks: Sequence[Chunk]) -> None:
        if self._leaving:
            written = (
                (group, block)
                for chunk in chunks
                for group, table in enumerate(chunk.sequence.block_tables)
                for block in table[chunk.start // self._limits.block_size :]
            )
            states = ((len(self._limits.groups), chunk.state) for chunk in chunks)
            if self._side.is_idle or not self._leaving.isdisjoint(chain(written, states)):
                self._join()

    def _backend_of(self, on_host: bool) -> Backend:
        backend = self._host_backend if on_host else self._backend
        assert backend
        return backend

    def _add(self, group: int, tensors: list[Tensor], on_host: bool) -> None:
        if on_host:
            self._of_host_layers[group].update(range(len(self.tensors[group]), len(self.tensors[group]) + len(tensors)))
        self.tensors[group] += tensors

    def _sides(self, kind: str, group: int) -> list[tuple[Backend, list[Tensor], list[Tensor]]]:
        """Each back end's sources and targets. Layers on the CPU run within `launch`, so theirs can go at once."""
        sources, targets = self._ends(kind, group)
        sides = []
        for on_host in (False, True):
            indexes = [index for index in range(len(sources)) if (index in self._of_host_layers[group]) == on_host]
            if indexes:
                sides.append(
                    (self._backend_of(on_host), [sources[at] for at in indexes], [targets[at] for at in indexes])
                )
        return sides

    def _ends(self, kind: str, group: int) -> tuple[list[Tensor], list[Tensor]]:
        """The sources and the targets."""
        if kind == "copy":
            return self.tensors[group], self.tensors[group]
        device, host = self._staging[group] if kind.endswith("disk") else (self.tensors[group], self._host(group))
        return (host, device) if kind in ("swap in", "from disk") else (device, host)

    def _once_done(self, seconds: Callable[[], float | None]) -> Callable[[], float | None]:
        """The commit hands the staging buffers to the disk's threads, so it waits for the copies, if only for those."""

        def wait() -> float | None:
            if seconds() is None:
                self._side.finish()
            return seconds()

        return wait

    def _join(self) -> None:
        self._side.join()
        self._leaving.clear()

    def _host(self, group: int) -> list[Tensor]:
        if group not in self._host_tensors:
            num_blocks = self._num_on_host[group] + 1
            self._host_tensors[group] = [_on_host(tensor, num_blocks) for tensor in self.tensors[group]]
        return self._host_tensors[group]


def tensors_of(layer: LayerCache) -> list[Tensor]:
    return [part for part in (layer.keys, layer.values, layer.key_scales, layer.value_scales) if part is not None]


def _on_host(like: Tensor, num_blocks: int) -> Tensor:
    shape = num_blocks, *like.shape[1:]
    return torch.empty(shape, dtype=like.dtype, pin_memory=True) if like.is_cuda else allocate(shape, like.dtype)


def _independent_runs(moves: Sequence[Move]) -> Iterator[Sequence[Move]]:
    """The moves of a run are of one kind and cache group, and can be made in any order."""
    start, read, written = 0, set[int](), set[int]()
    for index, (kind, source, target, group) in enumerate(moves):
        is_alike = (kind, group) == (moves[start].kind, moves[start].group)
        if not is_alike or target in written or (kind == "copy" and (source in written or target in read)):
            yield moves[start:index]
            start = index
            read, written = set(), set()
        read.add(source)
        written.add(target)
    yield moves[start:]
