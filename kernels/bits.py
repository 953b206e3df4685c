"""Little-endian bit streams, cut into unsigned fields along the last axis. 3-bit fields cross byte boundaries."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def _period(bits: int) -> tuple[int, int]:
    """The fewest fields that fill whole bytes, and those bytes."""
    num_bits = math.lcm(bits, 8)
    return num_bits // bits, num_bits // 8


def _in_runs(values: Tensor, length: int) -> Tensor:
    if values.shape[-1] % length:
        values = functional.pad(values, (0, -values.shape[-1] % length))
    return values.unflatten(-1, (-1, length))


def packed_bytes(num_fields: int, bits: int) -> int:
    fields_per_run, bytes_per_run = _period(bits)
    return -(-num_fields // fields_per_run) * bytes_per_run


def unpack_fields(stream: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of an integer tensor, as uint8."""
    fields_per_run, bytes_per_run = _period(bits)
    runs = _in_runs(stream.contiguous().flatten().view(torch.uint8).view(*stream.shape[:-1], -1), bytes_per_run)
    if bits == 8:
        return runs[..., :count, 0]
    fields = runs.new_empty(*runs.shape[:-1], fields_per_run)
    for index in range(fields_per_run):
        byte, shift = divmod(index * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << (8 - shift)
        fields[..., index] = field.bitwise_and_(2**bits - 1)
    return fields.flatten(-2)[..., :count]


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_fields`: `packed_bytes` bytes for each row of uint8 fields."""
    fields_per_run, bytes_per_run = _period(bits)
    runs = _in_runs(fields, fields_per_run)
    stream = runs.new_zeros(*runs.shape[:-1], bytes_per_run)
    for index in range(fields_per_run):
        byte, shift = divmod(index * bits, 8)
        stream[..., byte] |= runs[..., index] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= runs[..., index] >> (8 - shift)
    return stream.flatten(-2)
