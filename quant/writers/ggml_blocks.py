"""A weight as the bytes of ggml's blocks: the inverse of `formats.ggml`.

An encoder takes the weight's tensors with a row for each block, and returns the members of the block's struct.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from nybble.kernels.weights import QuantizedWeight
from nybble.quant.formats.ggml import BLOCK_TYPES


def encode_blocks(weight: QuantizedWeight, type_name: str) -> Tensor:
    """[N, bytes of a row] uint8. The weight must be on that type's grid."""
    num_blocks = weight.codes.numel() // BLOCK_TYPES[type_name].num_weights
    fields = {name: tensor.cpu().numpy().reshape(num_blocks, -1) for name, tensor in weight.row_tensors.items()}
    return torch.from_numpy(np.hstack(ENCODERS[type_name](**fields))).view(len(weight.codes), -1)


def _pack(fields: Array, bits: int, run: int = 1) -> Array:
    """The low `bits` of `run` fields go to the bottom of as many bytes, those of the next fields above, and so on."""
    runs = (fields.astype(np.uint8) & (2**bits - 1)).reshape(len(fields), -1, 8 // bits, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs << shifts).sum(2, dtype=np.uint8).reshape(len(fields), -1)


def _half(values: Array) -> Array:
    return values.astype(np.float16).view(np.uint8)


def _q8_0(codes: Array, scales: Array) -> list[Array]:
    return [_half(scales), codes ^ 128]


def _q4(codes: Array, scales: Array, offsets: Array | None = None) -> list[Array]:
    return [_half(scales), *([] if offsets is None else [_half(offsets)]), _pack(codes, 4, 16)]


def _q5(codes: Array, scales: Array, offsets: Array | None = None) -> list[Array]:
    *floats, low = _q4(codes, scales, offsets)
    return [*floats, _pack(codes >> 4, 1), low]


def _q2_k(codes: Array, scales: Array, super_scales: Array, offsets: Array, super_offsets: Array) -> list[Array]:
    return [_pack(np.hstack([scales, offsets]), 4, 16), _pack(codes, 2, 32), _half(super_scales), _half(-super_offsets)]


def _q3_k(codes: Array, scales: Array, super_scales: Array) -> list[Array]:
    scales = scales + 32
    of_scales = [_pack(scales, 4, 8), _pack(scales >> 4, 2, 4), _half(super_scales)]
    return [_pack(codes >> 2, 1, 32), _pack(codes, 2, 32), *of_scales]


def _q4_k(codes: Array, scales: Array, super_scales: Array, offsets: Array, super_offsets: Array) -> list[Array]:
    """Four groups have the low bits of eight bytes. Four more have nibbles, and the top bits of those bytes."""
    first, last = (np.hstack([scales[:, half], offsets[:, half]]).view(np.uint8) for half in (slice(4), slice(4, 8)))
    return [_half(super_scales), _half(-super_offsets), first | last >> 4 << 6, _pack(last, 4, 4), _pack(codes, 4, 32)]


def _q5_k(codes: Array, **scales: Array) -> list[Array]:
    *head, low = _q4_k(codes, **scales)
    return [*head, _pack(codes >> 4, 1, 32), low]


def _q6_k(codes: Array, scales: Array, super_scales: Array) -> list[Array]:
    return [_pack(codes, 4, 64), _pack(codes >> 4, 2, 32), scales.view(np.uint8), _half(super_scales)]


def _iq4_xs(codes: Array, scales: Array, super_scales: Array) -> list[Array]:
    scales = scales + 32
    return [_half(super_scales), _pack(scales >> 4, 2), _pack(scales, 4), _pack(codes, 4, 16)]


ENCODERS: dict[str, Callable[..., list[Array]]] = {
    "Q4_0": _q4,
    "Q4_1": _q4,
    "Q5_0": _q5,
    "Q5_1": _q5,
    "Q8_0": _q8_0,
    "IQ4_NL": _q4,
    "IQ4_XS": _iq4_xs,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
