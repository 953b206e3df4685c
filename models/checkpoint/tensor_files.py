"""The tensors of one safetensors or pickle file: described at once, read on demand."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from zipfile import is_zipfile

import torch
from torch import Tensor

from nybble.errors import CheckpointError
from nybble.kernels.memory import allocate_to_fill
from nybble.models.checkpoint.file_names import GGUF_MAGIC
from nybble.models.checkpoint.source import DamagedFileError, Source

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
LARGEST_HEADER_BYTES = 10**8  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file_name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    fill: Callable[[Tensor, int], None]  # copies elements into a flat tensor, from the one with this index on

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: slice | None = None) -> Tensor:
        if rows is None:
            out, first = allocate_to_fill(self.shape, self.dtype), 0
        else:
            out = torch.empty((rows.stop - rows.start, *self.shape[1:]), dtype=self.dtype)
            first = rows.start * math.prod(self.shape[1:])
        if out.numel():
            self.fill(out.view(-1), first)
        return out


def computed_by_rows(
    name: str, dtype: torch.dtype, shape: tuple[int, ...], read: Callable[[slice], Tensor]
) -> StoredTensor:
    """A tensor that no file holds. `read` gives some of its rows."""
    return StoredTensor(name, "", dtype, shape, partial(fill_from_rows, read, math.prod(shape[1:])))


def fill_from_rows(read: Callable[[slice], Tensor], width: int, out: Tensor, first: int) -> None:
    rows = read(slice(first // width, -(-(first + len(out)) // width)))
    out.copy_(rows.flatten()[first % width :][: len(out)])


def fill_from_file(source: Source, file_name: str, offset: int, out: Tensor, first: int) -> None:
    """The `fill` of a tensor whose elements lie in a file from this offset on."""
    source.read_into(file_name, offset + first * out.itemsize, out.view(torch.uint8).numpy().data)


def open_tensor_file(source: Source, file_name: str) -> dict[str, StoredTensor]:
    try:
        return _open(source, file_name)
    except DamagedFileError:
        if not source.discard(file_name):
            raise
    return _open(source, file_name)


def _open(source: Source, file_name: str) -> dict[str, StoredTensor]:
    start = source.read_bytes(file_name, 0, min(source.size(file_name), 64))
    source.refuse_pointer(file_name, start)
    if start.startswith(GGUF_MAGIC):
        raise CheckpointError(f"{file_name} of {source.name} is a GGUF file. Give that file itself as the model.")
    if file_name.endswith(".safetensors"):
        return _open_safetensors(source, file_name, int.from_bytes(start[:8], "little"))
    return _open_pickle(source, file_name)


def _open_safetensors(source: Source, file_name: str, header_bytes: int) -> dict[str, StoredTensor]:
    def damaged(how: str) -> CheckpointError:
        return DamagedFileError(f"{file_name} of {source.name} {how}. Download it again.")

    size, data_start = source.size(file_name), 8 + header_bytes
    if header_bytes > LARGEST_HEADER_BYTES:
        raise damaged("is not a safetensors file")
    if data_start > size:
        raise damaged(f"is truncated: its {size} bytes end within the header")
    tensors, needed = {}, data_start
    try:
        for name, entry in json.loads(source.read_bytes(file_name, 8, header_bytes)).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in SAFETENSORS_DTYPES:
                raise CheckpointError(f"{name} in {file_name} has the type {entry['dtype']}, which nybble cannot read.")
            (begin, end), dtype = entry["data_offsets"], SAFETENSORS_DTYPES[entry["dtype"]]
            fill = partial(fill_from_file, source, file_name, data_start + begin)
            tensor = StoredTensor(name, file_name, dtype, tuple(entry["shape"]), fill)
            if begin < 0 or end - begin != tensor.num_bytes:
                raise damaged(f"has a damaged header: the shape and the size of {name} disagree")
            tensors[name], needed = tensor, max(needed, data_start + end)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged("has a damaged header, or is not a safetensors file") from None
    if needed > size:
        raise damaged(f"is truncated: it has {size:,} of {needed:,} bytes")
    return tensors


def _open_pickle(source: Source, file_name: str) -> dict[str, StoredTensor]:
    def fill(values: Tensor, out: Tensor, first: int) -> None:
        out.copy_(values.reshape(-1)[first : first + len(out)])

    path = source.path(file_name)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except Exception as error:
        raise CheckpointError(
            f"{file_name} of {source.name} is damaged, or is a pickle that holds more than tensors "
            f"({type(error).__name__}). nybble loads pickles with weights_only, and never runs their code. "
            "Use a safetensors copy of the model."
        ) from None
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise CheckpointError(f"{file_name} of {source.name} is not a model's state dict. Use a safetensors copy.")
    return {
        name: StoredTensor(name, file_name, values.dtype, tuple(values.shape), partial(fill, values.detach()))
        for name, values in content.items()
    }
