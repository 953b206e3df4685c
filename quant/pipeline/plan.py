"""The options settled against a model's shapes: the spec that each matrix is rounded by. Each format has its own kind.

Whatever cannot be written is refused when a plan is made, before any work.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor

from nybble.kernels.weights import QuantizedWeight
from nybble.quant.calibration.activations import State, Stream
from nybble.quant.calibration.mapping import Shapes
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.methods.catalog import METHODS
from nybble.quant.pipeline.engines import ENGINES, Stored
from nybble.quant.pipeline.options import QuantizeOptions
from nybble.quant.pipeline.workspace import Workspace

DEFAULT_TUNING_STEPS = {"cpu": 50, "cuda": 200}
SpecT = TypeVar("SpecT")
Specs = Mapping[str, Any]  # by unit, and of the plan's own kind


class QuantizePlan(ABC, Generic[SpecT]):
    format: str

    def __init__(self, options: QuantizeOptions, model: LayerwiseModel) -> None:
        self.options, self.model, self.method = options, model, METHODS[options.method]
        self.units: dict[str, Shapes] = model.mapping.units  # each gets one spec
        self.is_tied = model.config.tied_head  # as the config says, until the weights have been seen
        self.widths = sorted({width for shapes in self.units.values() for _, width in shapes.values()})
        self.tuning_steps = options.tuning_steps or DEFAULT_TUNING_STEPS[model.device.type]

    @abstractmethod
    def default_specs(self) -> Mapping[str, SpecT]:
        """Without a target size."""

    @abstractmethod
    def choices(self) -> list[dict[str, SpecT]]:
        """Specs for the whole model, from the smallest on. With --target-size, each unit takes its spec from one."""

    @abstractmethod
    def noise(self, weight: Tensor, spec: SpecT) -> Tensor:
        """[N, groups]: the squared error that a weight of each group can expect."""

    @property
    @abstractmethod
    def table_specs(self) -> dict[str, SpecT]:
        """Of the embeddings and the head, as far as they are quantized."""

    @abstractmethod
    def round_table(self, name: str, outputs: Callable[[], Stream[State]]) -> Iterator[QuantizedWeight]:
        """One of those, in slices of rows. `outputs` are the last layer's, if the method runs the quantized model."""

    @abstractmethod
    def describe(self, spec: SpecT) -> dict[str, Any]:
        """For the report's `grids`."""

    def resume(self, workspace: Workspace) -> None:
        """Takes up what an earlier run chose, or saves what this one did."""

    def tie(self, unit: str) -> Hashable:
        """With --target-size, units that have the same key get the same spec."""
        return unit

    def stored(self, specs: Mapping[str, SpecT]) -> Iterable[Stored]:
        """For the formats of which engines load only some kinds."""
        return ()

    def objections(self, specs: Mapping[str, SpecT]) -> dict[str, str | None]:
        """By engine: why it does not load the result, or None."""
        return {name: engine.objection(self.format, self.stored(specs)) for name, engine in ENGINES.items()}

    @property
    def needs_text(self) -> bool:
        return bool(self.method.streams or self.options.target_size)

    @property
    def needs_sensitivity(self) -> bool:
        return self.method.needs_sensitivity or bool(self.options.target_size)

    def by_projection(self, specs: Mapping[str, SpecT]) -> dict[str, SpecT]:
        return {name: specs[unit] for unit, shapes in self.units.items() for name in shapes}
