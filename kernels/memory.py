"""Allocation of what lives as long as the model, and copies from one memory to another."""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from nybble.kernels.backend import CACHE_SCALES, CACHE_STORAGE, CacheSpec, LayerCache
from nybble.kernels.operands import LayerState, StateSpec

CPU = torch.device("cpu")
OWN_PAGES_BYTES = 2**16


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """An uninitialized tensor. On the host, a large one has pages of its own, which cost nothing until touched.

    On the heap it would sit between the loader's temporaries, and keep their memory from going back to the system.
    """
    num_bytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or num_bytes < OWN_PAGES_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, num_bytes, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)


def allocate_to_fill(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For a host tensor that is written whole. On small pages, the faults take longer than the writing."""
    num_bytes = math.prod(shape) * dtype.itemsize
    if num_bytes < OWN_PAGES_BYTES:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(map_huge_pages(num_bytes), dtype=dtype).view(shape)


def map_huge_pages(num_bytes: int) -> mmap.mmap:
    region = mmap.mmap(-1, num_bytes, access=mmap.ACCESS_COPY)
    # Only advice: a system without huge pages gives small ones.
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


def allocate_cache(
    spec: CacheSpec,
    num_blocks: int,
    block_size: int,
    device: torch.device,
    transpose_keys: bool = False,
    transpose_values: bool = False,
) -> LayerCache:
    def codes(width: int, transposed: bool) -> Tensor:
        head = (width, block_size) if transposed else (block_size, width)
        return allocate((num_blocks, spec.num_kv_heads, *head), CACHE_STORAGE[spec.dtype], device)

    def scales() -> Tensor | None:
        if spec.dtype not in CACHE_SCALES:
            return None
        return allocate((num_blocks, spec.num_kv_heads, block_size), CACHE_SCALES[spec.dtype], device)

    keys, values = codes(spec.key_width, transpose_keys), codes(spec.value_width, transpose_values)
    return LayerCache(spec, block_size, keys, values, scales(), scales(), transpose_keys, transpose_values)


def allocate_state(spec: StateSpec, num_states: int, device: torch.device) -> LayerState:
    parts = zip(spec.shapes, (torch.float32, torch.float32, torch.float32, torch.int32), strict=True)
    return LayerState(spec, *(allocate((num_states, *shape), dtype, device) for shape, dtype in parts))


def stack_parts(
    experts: Iterable[Mapping[str, Tensor]], count: int, empty: Callable[[tuple[int, ...], torch.dtype], Tensor]
) -> dict[str, Tensor]:
    """Each of the experts' tensors with a leading dimension. Only one expert is in memory twice."""
    stacks: dict[str, Tensor] = {}
    for index, parts in enumerate(experts):
        stacks = stacks or {name: empty((count, *part.shape), part.dtype) for name, part in parts.items()}
        for name, stack in stacks.items():
            stack[index] = parts[name]
    return stacks


def pinned(host: Tensor, device: torch.device) -> Tensor:
    """A GPU copies from pageable memory only once it has caught up. torch keeps pinned memory until it is copied."""
    return host.pin_memory() if device.type == "cuda" else host


def upload(host: Tensor, device: torch.device) -> Tensor:
    return host if device.type == "cpu" else pinned(host, device).to(device, non_blocking=True)


def copy_blocks(sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> None:
    from_blocks, to_blocks = torch.tensor(pairs).unbind(1)
    from_blocks, to_blocks = from_blocks.to(sources[0].device), to_blocks.to(targets[0].device)
    for source, target in zip(sources, targets, strict=True):
        target.index_copy_(0, to_blocks, source.index_select(0, from_blocks).to(target.device))
