"""The output as a folder of safetensors files, with a config and a model card."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from nybble.kernels.weights import QuantizedWeight, Weight, stack
from nybble.models.checkpoint.tensor_files import StoredTensor
from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.pipeline import contents, from_gguf, model_card
from nybble.quant.pipeline.checkpoint_plan import CheckpointPlan
from nybble.quant.pipeline.plan import Specs
from nybble.quant.pipeline.report import QuantizationReport
from nybble.quant.writers.shards import Entry, write_shards


class CheckpointOutput:
    def __init__(self, plan: CheckpointPlan, tokenizer: Tokenizer | None) -> None:
        self._plan, self._source, self._tokenizer = plan, plan.model.source, tokenizer
        self._is_from_gguf = bool(self._source.checkpoint.gguf)
        if self._is_from_gguf and tokenizer:
            from_gguf.check_tokenizer(plan.model, tokenizer)

    def unit_bytes(self, unit: str, spec: Any) -> int:
        storages = self._plan.unit_storages(unit, spec)
        return sum(entry.num_bytes for pair in storages for entry in contents.module_entries(self._plan, *pair))

    def num_bytes(self, specs: Specs) -> int:
        return contents.output_bytes(self._plan, specs)

    def caveats(self, specs: Specs) -> list[str]:
        left_out = from_gguf.left_out(self._source.files, self._tokenizer) if self._is_from_gguf else ()
        return [*left_out, *model_card.caveats(self._plan, specs), *self._plan.caveats()]

    def start(self, folder: Path) -> None:
        model_card.carry_over(self._source.checkpoint, folder)
        if self._is_from_gguf:
            from_gguf.write_files(self._source.files, self._tokenizer, folder)

    def encode(
        self, weights: Mapping[str, QuantizedWeight], unquantized: Mapping[str, Tensor], specs: Specs
    ) -> dict[str, Tensor]:
        storages = self._plan.storages(specs)
        tensors = {self._plan.model.published_name(name): tensor for name, tensor in unquantized.items()}
        for module, weight in weights.items():
            tensors |= contents.encoded(self._plan, module, weight, storages[module])
        return tensors

    def encode_table(self, name: str, slices: Iterable[QuantizedWeight], specs: Specs) -> list[Entry]:
        weight = stack(cast("list[Weight]", list(slices)))
        assert isinstance(weight, QuantizedWeight)
        return [Entry.of(*pair) for pair in self.encode({name: weight}, {}, specs).items()]

    def write(self, encoded: Mapping[str, StoredTensor], specs: Specs, folder: Path) -> None:
        made = {name: Entry.copying(name, stored) for name, stored in encoded.items()}
        write_shards(folder, contents.output_shards(self._plan, specs, made))

    def result(self, specs: Specs, folder: Path) -> SourceModel:
        model = self._plan.model
        config = from_gguf.config_of(model, self._tokenizer) if self._is_from_gguf else self._source.checkpoint.config
        model_card.write_config(config, self._plan, specs, folder)
        return SourceModel(folder)

    def describe(self, report: QuantizationReport, folder: Path) -> None:
        model_card.write_card(report, self._source.files, self._plan.options.command(report.base), folder)
