"""Float32 heads to and from what a cache of each type stores. `CacheSpec` has the int4 cache's layout."""

import torch
from torch import Tensor

from nybble.kernels.backend import CACHE_CODE_LIMITS, CACHE_SCALES, CACHE_STORAGE, INT4_KEY_BITS, INT4_VALUE_BITS

SMALLEST_PEAK = 1e-12  # keeps the scale of an all-zero head above zero


def spread(heads: Tensor, size: int) -> Tensor:
    """See `CacheSpec.hadamard_size`. Doing it twice changes nothing."""
    matrix = heads.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(heads.new_tensor([[1, 1], [1, -1]]), matrix)
    return heads if size == 1 else (heads.unflatten(-1, (-1, size)) @ matrix).flatten(-2) * size**-0.5


def encode(heads: Tensor, dtype: str, are_keys: bool) -> tuple[Tensor, Tensor | None]:
    """The codes, and each head's scale."""
    if dtype not in CACHE_SCALES:
        return heads.to(CACHE_STORAGE[dtype]), None
    peaks = heads.abs().amax(-1).clamp_min(SMALLEST_PEAK)
    if dtype == "int4":
        limit = 2 ** ((INT4_KEY_BITS if are_keys else INT4_VALUE_BITS) - 1)
        scales = (torch.where(heads.amax(-1) == peaks, -peaks, peaks) / limit).to(CACHE_SCALES[dtype])
        codes = (heads / scales[..., None]).round().clamp(-limit, limit - 1).to(torch.int8)
        return _pack_keys(codes) if are_keys else codes[..., 1::2] << 4 | codes[..., 0::2] & 15, scales
    limit = CACHE_CODE_LIMITS[dtype]
    scales = peaks / limit
    levels = (heads / scales[..., None]).clamp(-limit, limit)
    return levels.to(torch.float8_e4m3fn).view(torch.uint8) if dtype == "fp8" else levels.round().to(torch.int8), scales


def decode(codes: Tensor, scales: Tensor | None, dtype: str, are_keys: bool) -> Tensor:
    if dtype == "fp8":
        codes = codes.view(torch.float8_e4m3fn)
    elif dtype == "int4":
        codes = _unpack_keys(codes) if are_keys else torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(-2)
    return codes.float() if scales is None else codes.float() * scales[..., None]


def _pack_keys(codes: Tensor) -> Tensor:
    return torch.cat([codes[..., plane::4] << 2 | codes[..., 3::4] >> 2 * plane & 3 for plane in range(3)], -1)


def _unpack_keys(planes: Tensor) -> Tensor:
    first, second, third = planes.chunk(3, -1)
    fourth = third << 6 >> 2 | (second & 3) << 2 | first & 3
    return torch.stack([first >> 2, second >> 2, third >> 2, fourth], -1).flatten(-2)
