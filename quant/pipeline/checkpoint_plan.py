"""The plan for a safetensors checkpoint: a grid for each unit, and the format that holds them."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.weights import QuantizedWeight, WeightSpec
from nybble.quant.calibration.mapping import HEAD
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.methods.grid import GridSpec, full_grid
from nybble.quant.methods.rtn import round_to_nearest
from nybble.quant.pipeline.options import BIT_WIDTHS, FIXED_BITS, PER_ROW, QuantizeOptions
from nybble.quant.pipeline.plan import QuantizePlan, Specs
from nybble.quant.writers import WRITERS
from nybble.quant.writers.base import Storage

log = logging.getLogger(__name__)

GROUP_SIZES = (128, 64, 32)


class CheckpointPlan(QuantizePlan[GridSpec]):
    def __init__(self, options: QuantizeOptions, model: LayerwiseModel) -> None:
        super().__init__(options, model)
        bits = options.bits or FIXED_BITS.get(options.method, 4)
        self.format = options.format or _default_format(options, bits)
        self.writer = WRITERS[self.format]
        # Engines run 8-bit weights on symmetric grids, which lose next to nothing there.
        symmetric = (bits == 8 or options.method == "nf4") if options.sym is None else options.sym
        self.spec = GridSpec(bits, self._group_size(), symmetric, self.writer.lowest_zero)
        self._refuse_what_the_format_cannot_hold()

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
        widths = {name: tables[name].in_features for name in names}
        return {
            name: GridSpec(8, next((size for size in GROUP_SIZES if width % size == 0), None), True)
            for name, width in widths.items()
        }

    def round_table(self, values: Tensor, spec: GridSpec) -> QuantizedWeight:
        return round_to_nearest(values, spec)

    def noise(self, weight: Tensor, spec: GridSpec) -> Tensor:
        return full_grid(weight, spec).scales[..., 0].square() / 12

    def describe(self, spec: GridSpec) -> dict[str, Any]:
        return {"bits": spec.bits, "group_size": spec.group_size, "symmetric": spec.symmetric}

    def default_specs(self) -> dict[str, GridSpec]:
        return dict.fromkeys(self.units, self.spec)

    def choices(self) -> list[dict[str, GridSpec]]:
        dividing = [size for size in GROUP_SIZES if self._divides(size)]
        sizes = [self.spec.group_size] if self.options.group_size or not dividing else dividing
        sym = self.options.sym
        specs = (
            GridSpec(bits, size, bits == 8 if sym is None else sym, self.spec.lowest_zero)
            for bits in BIT_WIDTHS
            for size in sizes
        )
        shapes = {shape for shapes in self.units.values() for shape in shapes.values()}
        return [
            dict.fromkeys(self.units, spec)
            for spec in specs
            if not any(self.writer.objection(self._storage(*shape, spec), is_head=False) for shape in shapes)
        ]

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

    def _storage(self, height: int, width: int, spec: GridSpec) -> Storage:
        kind, rounds_inputs = self.method.kind, self.method.eight_bit_inputs
        shape = WeightSpec(kind, height, width, spec.bits, spec.group_size or width, eight_bit_inputs=rounds_inputs)
        return Storage(shape, spec.symmetric, spec.group_size)

    def _divides(self, size: int) -> bool:
        return all(width % size == 0 for width in self.widths)

    def _group_size(self) -> int | None:
        asked, method = self.options.group_size, self.options.method
        if asked == PER_ROW or (asked is None and FIXED_BITS.get(method) == 8):
            return None
        usual = GROUP_SIZES[1:] if method == "nf4" else GROUP_SIZES  # NF4's own is 64
        fitting = next((size for size in (*usual, 16) if self._divides(size)), None)
        widths = " and ".join(map(str, self.widths))
        if asked and not self._divides(asked):
            raise OptionError(
                f"--group-size {asked} does not divide this model's widths, {widths}, and other engines cannot run a "
                f"short last group. Use --group-size {fitting or PER_ROW}, or leave it out."
            )
        if asked is None and fitting != usual[0] and not self.options.target_size:
            chosen = f"groups of {fitting}" if fitting else "one scale per row"
            log.info("Using %s: %d does not divide this model's widths, %s.", chosen, usual[0], widths)
        return asked or fitting

    def _objection(self, format_name: str, storages: Mapping[str, Storage]) -> str | None:
        writer, tables = WRITERS[format_name], self.table_specs
        if self.options.target_size and not writer.mixes_bits:
            return "has the same bits in every layer, so it cannot follow --target-size"
        objections = (writer.objection(storage, name in tables) for name, storage in storages.items())
        return next(filter(None, objections), None)

    def _refuse_what_the_format_cannot_hold(self) -> None:
        storages = self.storages(self.default_specs())
        if objection := self._objection(self.format, storages):
            able = [name for name in WRITERS if not self._objection(name, storages)]
            fix = (
                f"Use --format {' or '.join(able)}." if able else "No format holds these options together: change one."
            )
            raise OptionError(f"The {self.format} format {objection}. {fix}")


def _default_format(options: QuantizeOptions, bits: int) -> str:
    if options.method == "nf4":
        return "bitsandbytes"
    if options.method == "awq" and bits == 4 and not options.target_size and options.head_bits != 8:
        return "awq"
    # Readers of 2 and 3 bits expect GPTQ.
    return "gptq" if options.method in ("gptq", "autoround") or bits < 4 else "compressed-tensors"
