"""The output as one GGUF file, with a Modelfile."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.weights import QuantizedWeight
from nybble.models.checkpoint.gguf.header import TensorInfo
from nybble.models.checkpoint.gguf.store import DTYPES
from nybble.models.checkpoint.source import GgufFileSource
from nybble.models.checkpoint.tensor_files import StoredTensor
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.gguf.fidelity import open_as_original
from nybble.quant.gguf.file import encode_data
from nybble.quant.gguf.generation import MODELFILE
from nybble.quant.gguf.layout import FileTensor
from nybble.quant.methods.ggml_grid import GgmlSpec
from nybble.quant.methods.rounding import round_plainly
from nybble.quant.pipeline.file_destination import WORKING_NAME
from nybble.quant.pipeline.gguf_plan import GgufPlan
from nybble.quant.pipeline.plan import Specs
from nybble.quant.pipeline.report import QuantizationReport
from nybble.quant.writers.ggml_blocks import encode_blocks
from nybble.quant.writers.shards import Entry, write_durably


class GgufOutput:
    def __init__(self, plan: GgufPlan) -> None:
        self._plan, self._source = plan, plan.model.source

    def unit_bytes(self, unit: str, spec: Any) -> int:
        return self._plan.unit_bytes(unit, spec)

    def num_bytes(self, specs: Specs) -> int:
        return self._plan.file_bytes(self._plan.infos(specs))

    def caveats(self, specs: Specs) -> list[str]:
        notes, foreign = [*self._plan.header.notes()], self._source.foreign_tensors()
        is_mtp = [name.removeprefix("model.").startswith(("mtp", "layers.")) for name in foreign]
        if not all(is_mtp):
            notes.append(
                "The file has only the language model. For images or sound, put an mmproj file of the original model "
                "beside it: llama.cpp's converter writes one with --mmproj."
            )
        if any(is_mtp):
            notes.append(
                "The layer for multi-token prediction (MTP) is left out. It only drafts, so no answer changes."
            )
        return notes

    def start(self, folder: Path) -> None:
        """All is in the one file."""

    def encode(
        self, weights: Mapping[str, QuantizedWeight], unquantized: Mapping[str, Tensor], specs: Specs
    ) -> dict[str, Tensor]:
        encoded = {}
        for tensor, info in zip(self._plan.tensors, self._plan.infos(specs), strict=True):
            is_rounded = tensor.modules[0] in weights
            if is_rounded and tensor.role == "projection" and info.type.name not in DTYPES:
                blocks = (encode_blocks(weights[name], info.type.name) for name in tensor.modules)
                encoded[tensor.name] = torch.cat([*map(tensor.ordered, blocks)])
            elif is_rounded:
                values = {f"{name}.weight": weights[name].dequantize() for name in tensor.modules}
                encoded[tensor.name] = _stored(tensor.values(values), info)
            elif tensor.sources[0] in unquantized:
                encoded[tensor.name] = _stored(tensor.values(unquantized), info)
        return encoded

    def encode_table(self, name: str, slices: Iterable[QuantizedWeight], specs: Specs) -> list[Entry]:
        [tensor] = (tensor for tensor in self._plan.tensors if tensor.sources == (f"{name}.weight",))
        info = self._plan.info(tensor, None)
        blocks = (encode_blocks(weight, info.type.name) for weight in slices)
        return [Entry(tensor.name, torch.uint8, (info.num_bytes,), lambda: blocks)]

    def write(self, encoded: Mapping[str, StoredTensor], specs: Specs, folder: Path) -> None:
        plan = self._plan

        def content() -> Iterator[bytes | memoryview]:
            yield plan.header.encode(plan.infos(specs), plan.file_type(specs))
            for layer, tensors in groupby(plan.tensors, lambda tensor: tensor.layer):
                originals = _Originals(plan, layer)
                for tensor in tensors:
                    info, saved = plan.info(tensor, specs.get(tensor.name)), encoded.get(tensor.name)
                    pieces = Entry.copying(info.name, saved).pieces() if saved else originals.pieces(tensor, info)
                    yield from encode_data(info, pieces)

        write_durably(folder / WORKING_NAME, content())

    def result(self, specs: Specs, folder: Path) -> SourceModel:
        return SourceModel(open_as_original(GgufFileSource(folder / WORKING_NAME), self._plan.settings))

    def describe(self, report: QuantizationReport, folder: Path) -> None:
        write_durably(folder / MODELFILE, [self._plan.header.modelfile(report.model).encode()])


class _Originals:
    """What no step has saved: the tensors outside the layers, and all of a file that is not quantized."""

    def __init__(self, plan: GgufPlan, layer: int | None) -> None:
        self._model, self._index = plan.model, layer

    def pieces(self, tensor: FileTensor, info: TensorInfo) -> Iterator[Tensor]:
        if tensor.role == "table":
            yield from (_stored(values.cpu(), info) for _, values in self._model.table_slices(tensor.modules[0]))
        elif self._index is None:
            yield _stored(tensor.values({name: self._model.stored(name).read() for name in tensor.sources}), info)
        else:
            yield _stored(tensor.values(self._in_layer), info)

    @cached_property
    def _in_layer(self) -> Mapping[str, Tensor]:
        assert self._index is not None
        layer = self._model.layer(self._index)
        parts = [layer, *(moe.expert(index) for moe in layer.moes for index in range(moe.num_experts))]
        weights = {f"{name}.weight": linear.weight for part in parts for name, linear in part.linears.items()}
        return ChainMap(weights, *(part.unquantized for part in parts))


def _stored(values: Tensor, info: TensorInfo) -> Tensor:
    if info.type.name not in DTYPES:
        return encode_blocks(round_plainly(values.flatten(0, -2), GgmlSpec(info.type.name)), info.type.name)
    stored = values.to(DTYPES[info.type.name])
    if not stored.isfinite().all():
        raise OptionError(f"{info.name} has values that {info.type.name} cannot hold. Use --gguf-type BF16.")
    return stored
