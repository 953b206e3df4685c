"""What the driver asks of the files that a format is written to."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from nybble.kernels.weights import QuantizedWeight
from nybble.models.checkpoint.tensor_files import StoredTensor
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.pipeline.plan import Specs
from nybble.quant.pipeline.report import QuantizationReport
from nybble.quant.writers.shards import Entry


class Output(Protocol):
    """`folder` is in the workspace. What it holds in the end moves to the destination."""

    def unit_bytes(self, unit: str, spec: Any) -> int: ...

    def num_bytes(self, specs: Specs) -> int:
        """Exactly, of the files that --target-size counts."""

    def caveats(self, specs: Specs) -> list[str]:
        """What someone who takes the result to another engine should know."""

    def start(self, folder: Path) -> None:
        """Writes what does not depend on the weights."""

    def encode(
        self, weights: Mapping[str, QuantizedWeight], unquantized: Mapping[str, Tensor], specs: Specs
    ) -> dict[str, Tensor]:
        """A layer, as it is saved until `write`. The names are those of the `LayerMapping`."""

    def encode_table(self, name: str, slices: Iterable[QuantizedWeight], specs: Specs) -> list[Entry]:
        """Likewise an embedding or the head. The slices may be read only as the entries are."""

    def write(self, encoded: Mapping[str, StoredTensor], specs: Specs, folder: Path) -> None: ...

    def result(self, specs: Specs, folder: Path) -> SourceModel:
        """What was written, to be measured."""

    def describe(self, report: QuantizationReport, folder: Path) -> None:
        """Adds the files for people."""
