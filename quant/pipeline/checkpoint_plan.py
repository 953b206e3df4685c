"""The plan for a safetensors checkpoint: a grid for each unit, and the format that holds them."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.weights import QuantizedWeight, WeightSpec
from nybble.quant.calibration.activations import State, Stream
from nybble.quant.calibration.mapping import HEAD
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.methods.grid import GridSpec, full_grid
from nybble.quant.methods.rtn import round_to_nearest
from nybble.quant.pipeline import format_choice
from nybble.quant.pipeline.engines import ENGINES, Stored
from nybble.quant.pipeline.format_choice import Defaults, Grid
from nybble.quant.pipeline.options import PER_ROW, QuantizeOptions
from nybble.quant.pipeline.outline import outline_of
from nybble.quant.pipeline.plan import QuantizePlan, Specs
from nybble.quant.pipeline.workspace import Workspace
from nybble.quant.writers import WRITERS
from nybble.quant.writers.base import Storage

log = logging.getLogger(__name__)


class CheckpointPlan(QuantizePlan[GridSpec]):
    def __init__(self, options: QuantizeOptions, model: LayerwiseModel) -> None:
        super().__init__(options, model)
        self.outline = outline_of(model)
        self._grid = Grid(format_choice.bits_of(options), self._group_size())
        self._adopt(format_choice.choose_defaults(options, self.outline))
        self._refuse_what_the_format_cannot_hold()

    def resume(self, workspace: Workspace) -> None:
        if saved := workspace.read_json("defaults"):
            self._adopt(Defaults(**saved["defaults"]))
        elif workspace.read_json("state"):
            self._adopt(format_choice.defaults_of_first_release(self.options))
        workspace.write_json("defaults", {"defaults": asdict(self.defaults)})

    @property
    def head_name(self) -> str | None:
        """In the output, if it is quantized."""
        if self.options.head_bits != 8:
            return None
        return self.model.embedding if self.is_tied else HEAD

    @property
    def table_specs(self) -> dict[str, GridSpec]:
        """What --head-bits quantizes. Once an embedding is among it, so are a model's others."""
        if not self.head_name:
            return {}
        tables = self.model.mapping.tables
        names = [name for name in tables if name != HEAD] if self.is_tied else [HEAD]
        return {name: GridSpec(8, format_choice.head_group_size(tables[name].in_features), True) for name in names}

    def round_table(self, name: str, outputs: Callable[[], Stream[State]]) -> Iterator[QuantizedWeight]:
        spec = self.table_specs[name]
        return (round_to_nearest(values.cpu(), spec) for _, values in self.model.table_slices(name))

    def noise(self, weight: Tensor, spec: GridSpec) -> Tensor:
        return full_grid(weight, spec).scales[..., 0].square() / 12

    def describe(self, spec: GridSpec) -> dict[str, Any]:
        return {"bits": spec.bits, "group_size": spec.group_size, "symmetric": spec.symmetric}

    def default_specs(self) -> dict[str, GridSpec]:
        return dict.fromkeys(self.units, self._spec(self._grid))

    def choices(self) -> list[dict[str, GridSpec]]:
        specs = map(self._spec, format_choice.grids(self.options, self.defaults, self.outline))
        shapes = {shape for shapes in self.units.values() for shape in shapes.values()}
        return [
            dict.fromkeys(self.units, spec)
            for spec in specs
            if not any(self.writer.objection(self._storage(*shape, spec), is_head=False) for shape in shapes)
        ]

    def caveats(self) -> Iterator[str]:
        """Where it departs from what the options say."""
        yield from ()

    def tie(self, unit: str) -> Hashable:
        tie = ENGINES[self.options.for_engine or "nybble"].ties.get(self.format)
        module = next(module for module in self.outline.modules if module.unit == unit)
        key = tie and tie.key(format_choice.stored(self.options, self.defaults, self.outline, module, self._grid))
        return unit if key is None else key

    def stored(self, specs: Specs) -> Iterator[Stored]:
        options, outline = self.options, self.outline
        for module in outline.modules:
            spec = specs.get(module.unit, self._grid)
            yield format_choice.stored(options, self.defaults, outline, module, Grid(spec.bits, spec.group_size))
        for head in format_choice.stored_head(options, outline):
            yield head if self.is_tied else replace(head, role="head")

    def unit_storages(self, unit: str, spec: GridSpec) -> Iterator[tuple[str, Storage]]:
        alike = {shape: self._storage(*shape, spec) for shape in set(self.units[unit].values())}
        return ((name, alike[shape]) for name, shape in self.units[unit].items())

    def storages(self, specs: Specs) -> dict[str, Storage]:
        """Every quantized module."""
        storages = dict(pair for unit in self.units for pair in self.unit_storages(unit, specs[unit]))
        for name, spec in self.table_specs.items():
            table = self.model.mapping.tables[name]
            shape = WeightSpec(
                "integer", table.out_features, table.in_features, 8, spec.group_size or table.in_features
            )
            storages[name] = Storage(shape, True, spec.group_size)
        return storages

    def _adopt(self, defaults: Defaults) -> None:
        self.defaults, self.format, self.writer = defaults, defaults.format, WRITERS[defaults.format]
        quantized = {module.unit for module in self.outline.modules if defaults.quantizes(module)}
        self.units = {unit: shapes for unit, shapes in self.model.mapping.units.items() if unit in quantized}

    def _spec(self, grid: Grid) -> GridSpec:
        symmetric = format_choice.is_symmetric(self.options, self.defaults, grid.bits)
        return GridSpec(*grid, symmetric, self.writer.lowest_zero)

    def _storage(self, height: int, width: int, spec: GridSpec) -> Storage:
        kind, rounds_inputs = self.method.kind, self.method.eight_bit_inputs or self.defaults.rounds_to_fp8
        shape = WeightSpec(kind, height, width, spec.bits, spec.group_size or width, eight_bit_inputs=rounds_inputs)
        return Storage(shape, spec.symmetric, spec.group_size)

    def _group_size(self) -> int | None:
        options, widths = self.options, " and ".join(map(str, self.widths))
        size, usual = (format_choice.group_size_of(options, outline) for outline in (self.outline, format_choice.ANY))
        if not self.outline.divides(size or 1):
            fitting = format_choice.fitting_group_size(options, self.outline)
            raise OptionError(
                f"--group-size {size} does not divide this model's widths, {widths}, and other engines cannot run a "
                f"short last group. Use --group-size {fitting or PER_ROW}, or leave it out."
            )
        if size != usual and not options.target_size:
            chosen = f"groups of {size}" if size else "one scale per row"
            log.info("Using %s: %d does not divide this model's widths, %s.", chosen, usual, widths)
        return size

    def _objection(self, format_name: str, storages: Mapping[str, Storage]) -> str | None:
        writer, tables = WRITERS[format_name], self.table_specs
        if self.options.target_size and not writer.mixes_bits:
            return "has the same bits in every layer, so it cannot follow --target-size"
        objections = (writer.objection(storage, name in tables) for name, storage in storages.items())
        return next(filter(None, objections), None)

    def _refuse_what_the_format_cannot_hold(self) -> None:
        storages = self.storages(self.default_specs())
        if objection := self._objection(self.format, storages):
            formats = (name for name in format_choice.able_formats(self.options, self.outline) if name != "mxfp4")
            able = [name for name in formats if not self._objection(name, storages)]
            fix = (
                f"Use --format {' or '.join(able)}." if able else "No format holds these options together: change one."
            )
            raise OptionError(f"The {self.format} format {objection}. {fix}")
