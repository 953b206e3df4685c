"""Allocation of what lives as long as the model, and copies from one memory to another."""

import contextlib
import math
import mmap
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy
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


def allocate_staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small buffer on the host, which the device copies to and from, in graphs too."""
    return torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")


def allocate_pinned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For weights that the device copies from the host. torch's own pinned memory is rounded up to a power of two."""
    num_bytes = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or num_bytes < OWN_PAGES_BYTES:
        return allocate_staging(shape, dtype, device)
    region = map_huge_pages(num_bytes)
    array = numpy.frombuffer(region, numpy.uint8)
    if int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, num_bytes, 0)) == 0:
        weakref.finalize(array, _unpin, array.ctypes.data, region, device).atexit = False
    else:
        with contextlib.suppress(RuntimeError):  # the next launch reports that error, and so clears it
            torch.ones(1, device=device)
        warnings.warn("The driver pins no more host memory, so some experts reach the GPU more slowly.", stacklevel=1)
    return torch.from_numpy(array).view(dtype).view(shape)


def _unpin(address: int, region: mmap.mmap, device: torch.device) -> None:
    """`region` stays mapped until this returns."""
    with contextlib.suppress(RuntimeError):  # after a fault, the GPU reads nothing more
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(address)


def copy_rows(sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> None:
    """By a GPU's copy engine, which takes none of its cores. Rows that are neighbours on both sides go together."""
    runs: list[list[int]] = []
    for row, to_row in pairs:
        if runs and (row, to_row) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1][2] += 1
        else:
            runs.append([row, to_row, 1])
    for source, target in zip(sources, targets, strict=True):
        for row, to_row, count in runs:
            target[to_row : to_row + count].copy_(source[row : row + count], non_blocking=True)


def upload(host: Tensor, device: torch.device) -> Tensor:
    return host if device.type == "cpu" else pinned(host, device).to(device, non_blocking=True)


def copy_blocks(sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> None:
    from_blocks, to_blocks = torch.tensor(pairs).unbind(1)
    from_blocks, to_blocks = from_blocks.to(sources[0].device), to_blocks.to(targets[0].device)
    for source, target in zip(sources, targets, strict=True):
        target.index_copy_(0, to_blocks, source.index_select(0, from_blocks).to(target.device))
