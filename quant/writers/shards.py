"""safetensors files written a piece at a time, so that saving needs no copy of the model in memory."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from nybble.files import atomic_write
from nybble.models.checkpoint.tensor_files import SAFETENSORS_DTYPES, StoredTensor

DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
PIECE_BYTES = 2**24


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Tensor]]  # its elements, in order

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, tensor.dtype, tuple(tensor.shape), lambda: [tensor])

    @classmethod
    def copying(cls, name: str, stored: StoredTensor) -> Self:
        def pieces() -> Iterator[Tensor]:
            count, step = math.prod(stored.shape), PIECE_BYTES // stored.dtype.itemsize
            for first in range(0, count, step):
                piece = torch.empty(min(step, count - first), dtype=stored.dtype)
                stored.fill(piece, first)
                yield piece

        return cls(name, stored.dtype, stored.shape, pieces)


def split_into_shards(entries: Sequence[Entry], max_bytes: int) -> dict[str, list[Entry]]:
    """By file name. A weight and its scales stay together where transformers unpacks them as it reads."""
    modules: dict[str, list[Entry]] = {}
    for entry in entries:
        name = entry.name.partition(".weight")[0].removesuffix(".bias").removesuffix(".SCB")
        modules.setdefault(name, []).append(entry)
    shards: list[list[Entry]] = []
    room = 0
    for module in modules.values():
        num_bytes = sum(entry.num_bytes for entry in module)
        if not shards or num_bytes > room:
            shards.append([])
            room = max_bytes
        shards[-1] += module
        room -= num_bytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_shards(folder: Path, shards: Mapping[str, Sequence[Entry]]) -> None:
    for file_name, entries in shards.items():
        write_safetensors(folder / file_name, entries)
    if len(shards) > 1:
        total = sum(entry.num_bytes for entries in shards.values() for entry in entries)
        homes = {entry.name: file_name for file_name, entries in shards.items() for entry in entries}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": homes})


def file_bytes(entries: Sequence[Entry]) -> int:
    return len(_header(_aligned(entries))) + sum(entry.num_bytes for entry in entries)


def write_safetensors(path: Path, entries: Sequence[Entry]) -> None:
    def content() -> Iterator[bytes | memoryview]:
        ordered = _aligned(entries)
        yield _header(ordered)
        for entry in ordered:
            for piece in entry.pieces():
                flat = piece.detach().cpu().contiguous().flatten()
                # A single element counts as contiguous with any stride, which a view as bytes refuses.
                yield flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data

    write_durably(path, content())


def write_json(path: Path, content: object, allow_nan: bool = False) -> None:
    write_durably(path, [json.dumps(content, indent=2, allow_nan=allow_nan).encode(), b"\n"])


def write_durably(path: Path, content: Iterable[bytes | memoryview]) -> None:
    with atomic_write(path, is_locked=True) as file:  # by the workspace
        file.writelines(content)


def _aligned(entries: Sequence[Entry]) -> list[Entry]:
    """The format allows no gaps, so wide types go first to keep every tensor aligned."""
    return sorted(entries, key=lambda entry: (-entry.dtype.itemsize, entry.name))


def _header(entries: Sequence[Entry]) -> bytes:
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in entries:
        offsets = [end, end + entry.num_bytes]
        end += entry.num_bytes
        table[entry.name] = {"dtype": DTYPE_NAMES[entry.dtype], "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
