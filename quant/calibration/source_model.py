"""A model that is to be quantized or measured, checked as the engine would check it, without loading it."""

import hashlib
import math
import os
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch

from nybble.errors import OptionError
from nybble.kernels.reference.backend import ReferenceBackend
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.gguf.checkpoint import architecture_of
from nybble.models.checkpoint.names import NOT_THE_TEXT_MODEL, PREDICTION_LAYER
from nybble.models.checkpoint.source import Source, open_source
from nybble.models.checkpoint.store import TensorStore
from nybble.models.checkpoint.tensor_files import StoredTensor, computed_by_rows
from nybble.models.config import ModelConfig
from nybble.models.families import config_of
from nybble.models.layers.moe import ExpertsLinear
from nybble.models.link import Dataflow
from nybble.models.pooling.backbone import is_pooling_model
from nybble.quant.calibration.llama3_rope import with_llama3_rope
from nybble.quant.equalize import equalize
from nybble.quant.formats import WeightReader
from nybble.quant.formats.base import StoredModule, StoredWeight
from nybble.quant.formats.fp8 import Fp8
from nybble.quant.load import Loader
from nybble.quant.load_head import open_mtp_files
from nybble.quant.pipeline.report import Size

FINGERPRINT_ELEMENTS = 1024  # from the start of each tensor


class SourceModel:
    def __init__(self, model: str | os.PathLike[str] | Checkpoint, quantization: str | None = None) -> None:
        """`quantization` is the engine's --quantization."""
        self.checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(_open_without_weights(model))
        self.files = self.checkpoint.source
        if self.checkpoint.runs_adapter:
            raise OptionError(
                f"{self.files.name} is an adapter on weights that are already quantized, which nybble can only serve. "
                "To quantize or measure it, have base_model_name_or_path in its config name the original model."
            )
        if is_pooling_model(self.files, self.checkpoint.config):
            raise OptionError(
                f"{self.files.name} makes embeddings or scores, and this is for models that write text. "
                "To run it quantized, load it with --quantization int8."
            )
        self.format = WeightReader(self.checkpoint).format
        self._quantization = quantization
        self.config = config_of(self.checkpoint.config, self.files.name)

    @cached_property
    def loader(self) -> Loader:
        """Checks every tensor's name and shape. A hub model's weights are downloaded now, and not before."""
        for part in self.checkpoint.gguf.parts if self.checkpoint.gguf else ():
            self.files.path(part)
        loader = Loader(self.checkpoint, self.config, ReferenceBackend(), self._quantization, threads=1)
        if self._quantization:
            equalize(loader.model, Dataflow(loader.model), loader.linears, loader.vectors)
        return loader

    @cached_property
    def original_settings(self) -> dict[str, Any]:
        """config.json. Of a GGUF file, that of the model that it was converted from."""
        config, store = self.checkpoint.config, self.checkpoint.gguf
        return with_llama3_rope(architecture_of(store).as_original(config, store)) if store else config

    @property
    def original_config(self) -> ModelConfig:
        is_same = self.original_settings == self.checkpoint.config
        return self.config if is_same else config_of(self.original_settings, self.files.name)

    @property
    def num_weights(self) -> int:
        return self.loader.footprint.num_weights

    def fingerprint(self) -> str:
        """Tells fine-tunes of one model apart, without the minutes that reading all of it would take."""
        digest = hashlib.sha256()
        for _, stored in sorted(self.checkpoint.store.tensors.items()):
            start = torch.empty(min(math.prod(stored.shape), FINGERPRINT_ELEMENTS), dtype=stored.dtype)
            stored.fill(start, 0)
            digest.update(start.view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def foreign_tensors(self) -> dict[str, StoredTensor]:
        """Towers for images and sound, and layers that predict further tokens, in floats. None of a GGUF file's."""
        if self.checkpoint.gguf:
            return {}
        is_foreign = self.loader.conversion.is_foreign if self.loader.conversion else NOT_THE_TEXT_MODEL.match
        store = self.checkpoint.store
        tensors = self.mtp_tensors | store.tensors
        numbered = {found[1] for found in map(PREDICTION_LAYER.match, tensors) if found}
        prefixes = () if self.loader.conversion else tuple(numbered)
        foreign = {
            store.stored_names.get(name, name): tensor
            for name, tensor in tensors.items()
            if is_foreign(name) or name.startswith(prefixes)
        }
        return self._without_fp8(foreign) if isinstance(self.format, Fp8) else foreign

    @cached_property
    def mtp_tensors(self) -> dict[str, StoredTensor]:
        """Those in a file of their own, which no index names."""
        tensors = self.checkpoint.store.tensors
        return {name: tensor for name, tensor in open_mtp_files(self.files).items() if name not in tensors}

    def _without_fp8(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        store = TensorStore(self.files.name, tensors)
        floats = {}
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float8_e4m3fn:
                weight = self.loader.reader.open(StoredModule(store, name.removesuffix(".weight"), *tensor.shape[-2:]))
                decoded = computed_by_rows(name, torch.bfloat16, tensor.shape, partial(_dequantized, weight))
                floats[name] = replace(decoded, file_name=tensor.file_name)
        return {name: tensor for name, tensor in tensors.items() if name in store.unclaimed} | floats

    def window_length(self, asked: int | None, usual: int) -> int:
        longest = self.config.rope.context_length
        if asked is not None and not 2 <= asked <= longest:
            raise OptionError(f"--seq-len must be from 2 to {longest}, the context of {self.files.name}, not {asked}.")
        return asked or min(usual, longest)

    def size(self) -> Size:
        footprint, num_weights = self.loader.footprint, self.num_weights
        if self._quantization:
            total, in_layers = footprint.num_bytes, footprint.bytes_of(footprint.projections)
        else:
            file_names = {stored.file_name for stored in (self.mtp_tensors | self.checkpoint.store.tensors).values()}
            total, in_layers = sum(map(self.files.size, file_names)), self._projection_bytes()
            num_weights += sum(math.prod(stored.shape) for stored in self.foreign_tensors().values())
        bits_per_weight = 8 * in_layers / footprint.weights_of(footprint.projections)
        return Size(total, round(bits_per_weight, 3), round(8 * total / num_weights, 3))

    def _projection_bytes(self) -> int:
        """Of every tensor that is stored under a projection's name."""
        names, modules = self.loader.names, set()
        for linear in self.loader.footprint.projections:
            if isinstance(linear, ExpertsLinear):
                modules.add(names[linear].rpartition(".")[0])
            else:
                modules.update(name for name, _ in names.matrices(linear))
        store = self.checkpoint.store
        return sum(
            stored.num_bytes
            for name, stored in (store.views if self.checkpoint.gguf else store.tensors).items()
            if modules.intersection(accumulate(name.split("."), "{}.{}".format))
        )


def _open_without_weights(model: str | os.PathLike[str]) -> Source:
    """A GGUF file's config is in the file, so its header is read where it lies on the hub."""
    source = open_source(model, download_weights=False)
    return source if source.gguf_name else open_source(model)


def _dequantized(weight: StoredWeight, rows: slice) -> torch.Tensor:
    return weight.read().rows(rows).dequantize()
