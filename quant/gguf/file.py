"""The bytes of a GGUF file. Its size is known before any tensor is, and it is written a piece at a time."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.models.checkpoint.file_names import GGUF_MAGIC
from nybble.models.checkpoint.gguf.header import ARRAY, DEFAULT_ALIGNMENT, STRING, STRUCT_CODES, VERSIONS, TensorInfo
from nybble.models.checkpoint.gguf.tensor_types import TENSOR_TYPES

VALUE_TYPES = {code: value_type for value_type, code in STRUCT_CODES.items()}
TYPE_IDS = {tensor_type: type_id for type_id, tensor_type in TENSOR_TYPES.items()}


def padded(num_bytes: int) -> int:
    return num_bytes + -num_bytes % DEFAULT_ALIGNMENT


def encode_metadata(metadata: Mapping[str, Any]) -> list[bytes]:
    return [_string(key) + _value(value) for key, value in metadata.items()]


def encode_header(metadata: list[bytes], tensors: list[TensorInfo]) -> bytes:
    """The tensors follow it in this order, each `padded`."""
    parts = [GGUF_MAGIC, struct.pack("<IQQ", VERSIONS[-1], len(tensors), len(metadata)), *metadata]
    offset = 0
    for info in tensors:
        numbers = len(info.shape), *reversed(info.shape), TYPE_IDS[info.type], offset
        parts += [_string(info.name), struct.pack(f"<I{len(info.shape)}QIQ", *numbers)]
        offset += padded(info.num_bytes)
    header = b"".join(parts)
    return header.ljust(padded(len(header)), b"\0")


def encode_data(info: TensorInfo, pieces: Iterable[Tensor]) -> Iterator[bytes | memoryview]:
    num_bytes = 0
    for piece in pieces:
        data = piece.reshape(-1).contiguous().view(torch.uint8).numpy().data
        num_bytes += len(data)
        yield data
    assert num_bytes == info.num_bytes, info.name
    yield bytes(padded(num_bytes) - num_bytes)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    """llama.cpp insists on each key's type: unsigned for a whole number, and signed for a list of them."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if not isinstance(value, list):
        code = {bool: "?", int: "I" if value >= 0 else "i", float: "f"}[type(value)]
        return struct.pack(f"<I{code}", VALUE_TYPES[code], value)
    if all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    code = {bool: "?", int: "i", float: "f"}[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{code}", ARRAY, VALUE_TYPES[code], len(value), *value)
