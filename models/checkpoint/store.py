"""All tensors of a checkpoint by name, and which of them the model has claimed."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath

import torch

from nybble.errors import CheckpointError
from nybble.models.checkpoint.source import Source
from nybble.models.checkpoint.tensor_files import StoredTensor, open_tensor_file

INDEX_SUFFIX = ".index.json"
Shape = tuple[int, ...]


class TensorStore:
    config_name = "config.json"  # what errors call the settings that the tensors are checked against

    def __init__(self, name: str, tensors: dict[str, StoredTensor]) -> None:
        self.name, self.tensors = name, tensors
        self.unclaimed = set(self.tensors)
        self.views: dict[str, StoredTensor] = {}
        self.stored_names: dict[str, str] = {}  # after `rename`: what the files call each tensor

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.views

    def __getitem__(self, name: str) -> StoredTensor:
        return self.views.get(name) or self.tensors[name]

    def rename(self, names: Mapping[str, str]) -> None:
        """`names` has a new one for each tensor. Errors go on using those in the files."""
        for old, new in names.items():
            if self.stored_names.setdefault(new, old) != old:
                raise self.contradiction(self.tensors[old], f"means the same as {self.stored_names[new]}")
        self.tensors = {names[name]: tensor for name, tensor in self.tensors.items()}
        self.unclaimed = {names[name] for name in self.unclaimed}

    def add_view(self, name: str, view: StoredTensor) -> None:
        """Modules find it by this name. `tensors` goes on showing how the files lay it out."""
        self.views[name] = view
        self.unclaimed.add(name)

    def claim(self, name: str, dtypes: Collection[torch.dtype] | None, *shapes: Shape) -> StoredTensor:
        """The tensor, checked to have one of these types and, if any are given, one of these shapes."""
        if name not in self:
            raise CheckpointError(
                f"{self.name} lacks the tensor {name}. Its weights are incomplete, or its config.json belongs to "
                "another model. Download it again."
            )
        tensor = self[name]
        if dtypes is not None and tensor.dtype not in dtypes:
            expected = " or ".join(_type_name(dtype) for dtype in dtypes)
            stored = _type_name(tensor.dtype)
            raise self.contradiction(tensor, f"is {stored}, where {self.config_name} implies {expected}")
        if shapes and tensor.shape not in shapes:
            raise self.wrong_shape(tensor, str(list(shapes[0])))
        self.unclaimed.discard(name)
        return tensor

    def refuse_leftovers(self, names: Collection[str]) -> None:
        if names:
            others = f" (nor are {len(names) - 1} other tensors)" if len(names) > 1 else ""
            first = self.tensors.get(min(names)) or self.views[min(names)]
            raise self.contradiction(first, f"is no part of the model in {self.config_name}{others}")

    def wrong_shape(self, tensor: StoredTensor, expected: str) -> CheckpointError:
        how = f"has the shape {list(tensor.shape)}, where {self.config_name} implies {expected}"
        return self.contradiction(tensor, how)

    def contradiction(self, tensor: StoredTensor, how: str) -> CheckpointError:
        return CheckpointError(
            f"{tensor.name} in {tensor.file_name} of {self.name} {how}. "
            "Restore the config.json that came with these weights, or download the model again."
        )

    def damaged(self, tensor: StoredTensor, how: str) -> CheckpointError:
        return CheckpointError(
            f"{tensor.name} in {tensor.file_name} of {self.name} {how}. Download the model again, or quantize it again."
        )


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def checked_name(source: Source, named_by: str, file_name: str) -> str:
    if PurePosixPath(file_name).is_absolute() or ".." in PurePosixPath(file_name).parts:
        raise CheckpointError(f"{named_by} of {source.name} names {file_name}, which is outside the model's folder.")
    return file_name


def open_weights(source: Source, stated: object, other_stems: Sequence[str]) -> dict[str, StoredTensor]:
    """`stated` is the file that the config names, if any. `other_stems` are old quantizers' words for `model`."""
    found = _find_weights(source, other_stems) if stated is None else checked_name(source, "config.json", str(stated))
    if not source.has(found):
        raise source.lacks(f"{found}, which transformers_weights in config.json names")
    return _open_shards(source, found) if found.endswith(INDEX_SUFFIX) else open_tensor_file(source, found)


def _find_weights(source: Source, other_stems: Sequence[str]) -> str:
    """In transformers' order."""
    files = [f"{stem}.safetensors" for stem in ("model", *other_stems)]
    files += ["pytorch_model.bin", *(f"{stem}.{kind}" for stem in other_stems for kind in ("bin", "pt"))]
    found = source.first_of([name for file in files for name in (file, file + INDEX_SUFFIX)])
    if found is None and other_stems:  # early GPTQ uploads gave their one file any name
        candidates = [name for name in source.listing() if re.fullmatch(r"(?!adapter_)[^/]+\.safetensors", name)]
        candidates = [name for name in candidates if name.startswith("gptq_model")] or candidates
        found = candidates[0] if len(candidates) == 1 else None
    if found is None:
        raise source.lacks("weights file (model.safetensors or model.safetensors.index.json)")
    return found


def _open_shards(source: Source, index_name: str) -> dict[str, StoredTensor]:
    homes = (source.read_json(index_name) or {}).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise CheckpointError(f"{index_name} of {source.name} has no valid weight_map. Download it again.")
    shards = sorted(set(homes.values()))
    for shard in shards:
        if not source.has(checked_name(source, index_name, shard)):
            raise CheckpointError(f"{source.name} lacks the shard {shard}, which {index_name} names. Download it.")
    # As in transformers, the index only names the files. Whether the model lacks a tensor is found when it is claimed.
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        for name, tensor in open_tensor_file(source, shard).items():
            if name not in tensors or homes.get(name) == shard:
                tensors[name] = tensor
    return tensors
