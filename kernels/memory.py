"""Allocation of what lives as long as the model: packed weights and the KV cache."""

import math
import mmap

import torch
from torch import Tensor

from nybble.kernels.backend import CACHE_CODE_LIMITS, CACHE_STORAGE, CacheSpec, LayerCache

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


def allocate_cache(
    spec: CacheSpec,
    num_blocks: int,
    block_size: int,
    device: torch.device,
    transpose_keys: bool = False,
    transpose_values: bool = False,
) -> LayerCache:
    """Within a block, a head is [block_size, head_dim], or the reverse where transposed."""

    def codes(transposed: bool) -> Tensor:
        head = (spec.head_dim, block_size) if transposed else (block_size, spec.head_dim)
        return allocate((num_blocks, spec.num_kv_heads, *head), CACHE_STORAGE[spec.dtype], device)

    def scales() -> Tensor | None:
        if spec.dtype not in CACHE_CODE_LIMITS:
            return None
        return allocate((num_blocks, spec.num_kv_heads, block_size), torch.float32, device)

    return LayerCache(spec, block_size, codes(transpose_keys), codes(transpose_values), scales(), scales())
