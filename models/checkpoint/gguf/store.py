"""The tensors of a GGUF model, in one file or split over several, under the file's own names."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nybble.errors import CheckpointError
from nybble.models.checkpoint.file_names import gguf_parts
from nybble.models.checkpoint.gguf.header import MAX_TENSORS, Header, TensorInfo, read_header
from nybble.models.checkpoint.source import Source
from nybble.models.checkpoint.store import Shape, TensorStore
from nybble.models.checkpoint.tensor_files import StoredTensor, fill_from_file

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}
PROJECTOR = "an mmproj file: the part of a model that reads images or sound. Give the language model's file."
NOT_MODELS = {  # by general.type, or else by general.architecture
    **dict.fromkeys(("mmproj", "projector", "clip"), PROJECTOR),
    "adapter": "a LoRA adapter. Give its base model, and name this file in --lora-modules.",
    "imatrix": "an importance matrix (imatrix), which only llama-quantize reads. Give the model's file.",
    "controlvector": "a control vector. Give the model's file.",
}


@dataclass(frozen=True)
class BlockTensor(StoredTensor):
    """Bytes that stand for the values of a ggml type: its last dimension counts the bytes of a row."""

    type_name: str
    width: int  # the values in a row
    column_order: Tensor | None = None  # as a quantized weight has it


class GgufStore(TensorStore):
    config_name = "the file's metadata"

    def __init__(self, source: Source, is_mmproj: bool = False) -> None:
        self._source, self.header = source, source.gguf
        if not is_mmproj:
            _refuse_what_is_no_model(self.header)
        self.parts = gguf_parts(source.gguf_name or "")
        self.infos: dict[str, TensorInfo] = {}
        super().__init__(source.name, {})
        self._open_parts()

    def shape_of(self, name: str) -> Shape:
        """In values, however they are stored."""
        if name not in self.infos:
            raise self.lacks(name)
        return self.infos[name].shape

    def lacks(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self.header.origin} lacks the tensor {name}, so it is not a whole model. "
            "Download it again, or convert the model again."
        )

    def check_shape(self, name: str, expected: Shape) -> None:
        """ggml makes nothing of dimensions of 1, except in a row's width."""
        shape = self.shape_of(name)
        is_same = [size for size in shape if size != 1] == [size for size in expected if size != 1]
        if not is_same or shape[-1] != expected[-1]:
            # Reversed, as llama.cpp's tools show them.
            how = f"has the shape {list(shape[::-1])}, where {self.config_name} implies {list(expected[::-1])}"
            raise self.contradiction(self.tensors[name], how)

    def contradiction(self, tensor: StoredTensor, how: str) -> CheckpointError:
        return self.damaged(tensor, how)

    def damaged(self, tensor: StoredTensor, how: str) -> CheckpointError:
        return CheckpointError(
            f"{tensor.name} in {self._source.describe(tensor.file_name)} {how}. "
            "Download the file again, or convert the model again."
        )

    def _open_parts(self) -> None:
        first, count = self.header, len(self.parts)
        stated_count, total = first.get("split.count", int) or 1, first.get("split.tensors.count", int)
        if count == 1 and stated_count != 1:
            raise CheckpointError(
                f"{first.origin} is part {first.get('split.no', int, 0) + 1} of {stated_count}, and its name does not "
                f"say so. Keep all parts in one folder, with names that end like -00001-of-{stated_count:05}.gguf."
            )
        if missing := next((name for name in self.parts if not self._source.has(name)), None):
            raise CheckpointError(f"{self.name} is split into {count} files, and {missing} is missing. Download it.")
        for index, file_name in enumerate(self.parts):
            header = read_header(self._source, file_name) if index else first
            place = header.get("split.no", int, 0), header.get("split.count", int) or 1
            fits = place == (index, count) and header.get("split.tensors.count", int) == total
            is_new = self.infos.keys().isdisjoint(header.tensors)
            if not fits or not is_new or len(self.infos) + len(header.tensors) > MAX_TENSORS:
                raise CheckpointError(
                    f"{header.origin} is not part {index + 1} of {count} of this model. Download all parts again."
                )
            self.infos |= header.tensors
            self.tensors |= {
                name: stored_tensor(self._source, file_name, info) for name, info in header.tensors.items()
            }
        if count > 1 and total != len(self.infos):
            raise first.invalid("split.tensors.count", f"is {total}, but the parts hold {len(self.infos)} tensors")
        self.unclaimed = set(self.tensors)


def stored_tensor(source: Source, file_name: str, info: TensorInfo) -> StoredTensor:
    fill = partial(fill_from_file, source, file_name, info.offset)
    if info.type.name in DTYPES:
        return StoredTensor(info.name, file_name, DTYPES[info.type.name], info.shape, fill)
    *rows, width = info.shape
    shape = *rows, width // info.type.block_size * info.type.block_bytes
    return BlockTensor(info.name, file_name, torch.uint8, shape, fill, info.type.name, width)


def _refuse_what_is_no_model(header: Header) -> None:
    for key in ("general.type", "general.architecture"):
        if what := NOT_MODELS.get(header.get(key, str, "")):
            raise CheckpointError(f"{header.origin} is {what}")
