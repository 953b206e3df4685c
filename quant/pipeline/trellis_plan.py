"""The plan for the trellis format. What the code cannot hold gets 4-bit integers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.trellis import BLOCK, MAGNITUDES, fits_trellis
from nybble.kernels.weights import WeightSpec
from nybble.models.layers.moe import Experts
from nybble.quant.calibration.mapping import LayerMapping
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.formats.trellis import takes_rows_apart
from nybble.quant.methods.grid import GridSpec
from nybble.quant.methods.trellis_spec import TrellisSpec, trellis_noise
from nybble.quant.pipeline.checkpoint_plan import CheckpointPlan
from nybble.quant.pipeline.contents import output_bytes
from nybble.quant.pipeline.options import QuantizeOptions
from nybble.quant.writers.base import Storage

INTEGER_GROUP_SIZES = (64, 32, 16)
MAX_SPARE_BITS = 0.45  # a weight. With more left over beside the widest trellis, integers do better


class TrellisPlan(CheckpointPlan):
    def __init__(self, options: QuantizeOptions, model: LayerwiseModel) -> None:
        self._unfit = set(_unfit_units(model.mapping))
        super().__init__(options, model)

    def default_specs(self) -> dict[str, Any]:
        return self._specs(self._grid.bits)

    def choices(self) -> list[dict[str, Any]]:
        return [self._specs(bits) for bits in MAGNITUDES]

    def noise(self, weight: Tensor, spec: Any) -> Tensor:
        return trellis_noise(weight, spec) if isinstance(spec, TrellisSpec) else super().noise(weight, spec)

    def describe(self, spec: Any) -> dict[str, Any]:
        if isinstance(spec, TrellisSpec):
            return {"type": "trellis", "bits": spec.bits, "group_size": None, "symmetric": True}
        return super().describe(spec)

    def caveats(self) -> Iterator[str]:
        if unfit := [unit for unit in self.units if unit in self._unfit]:
            others = f" and {len(unfit) - 1} more" if len(unfit) > 1 else ""
            yield (
                f"4-bit integers stand in for the trellis code in {unfit[0]}{others}. The code needs inputs and "
                f"outputs in multiples of {BLOCK}, and outputs that the model does not take apart."
            )

    def _specs(self, bits: int) -> dict[str, Any]:
        return {unit: self._integers(unit) if unit in self._unfit else TrellisSpec(bits) for unit in self.units}

    def _integers(self, unit: str) -> GridSpec:
        width = math.gcd(*(width for _, width in self.units[unit].values()))
        return GridSpec(4, next((size for size in INTEGER_GROUP_SIZES if width % size == 0), None), symmetric=False)

    def _storage(self, height: int, width: int, spec: Any) -> Storage:
        if isinstance(spec, TrellisSpec):
            return Storage(WeightSpec("trellis", height, width, spec.bits, width), True, None)
        return super()._storage(height, width, spec)

    def _group_size(self) -> None:
        return None

    def _refuse_what_the_format_cannot_hold(self) -> None:
        if len(self._unfit) == len(self.units):
            sizes = sorted({size for shapes in self.units.values() for shape in shapes.values() for size in shape})
            raise OptionError(
                f"The trellis format needs matrices whose sides are multiples of {BLOCK}, and this model's are "
                f"{', '.join(map(str, sizes))}. Leave --format out."
            )


def trellis_plan(options: QuantizeOptions, model: LayerwiseModel) -> TrellisPlan | None:
    """If the options name the format, or `--for nybble` leaves room for it where it has the least error."""
    if options.format == "trellis":
        return TrellisPlan(options, model)
    is_open = options.format is None and options.group_size is None and options.sym is None
    if options.for_engine != "nybble" or options.method != "best" or options.bits == 8 or not is_open:
        return None
    sizes = {unit: sum(map(math.prod, shapes.values())) for unit, shapes in model.mapping.units.items()}
    if sum(sizes[unit] for unit in _unfit_units(model.mapping)) >= sum(sizes.values()) / 2:
        return None
    plan = TrellisPlan(replace(options, format="trellis"), model)
    if not options.target_size:
        return plan
    plan.is_tied = model.source.loader.is_tied
    spare_bytes = options.target_size - output_bytes(plan, plan.choices()[-1])  # with any vision tower
    return plan if 8 * spare_bytes <= MAX_SPARE_BITS * sum(sizes.values()) else None


def _unfit_units(mapping: LayerMapping) -> Iterator[str]:
    """Experts are written in the order in which the model holds their rows."""
    linears = (linear for parts in mapping.parts for part in parts if not isinstance(part, Experts) for linear in part)
    apart = {mapping.names[each] for each in linears if takes_rows_apart(each, each.row_order)}
    for unit, shapes in mapping.units.items():
        if unit in apart or not all(fits_trellis(*shape) for shape in shapes.values()):
            yield unit
