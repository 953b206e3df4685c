"""Each kind of spec has its own ways of rounding a projection: to the nearest values, and with error feedback."""

from torch import Tensor

from nybble.kernels.weights import IntegerWeight, QuantizedWeight
from nybble.quant.calibration.layer import LinearGroup
from nybble.quant.methods.curvature import Curvature
from nybble.quant.methods.ggml_grid import GgmlSpec
from nybble.quant.methods.ggml_rounding import round_to_blocks
from nybble.quant.methods.grid import Grid, GridSpec, feedback_grid, float16_scales
from nybble.quant.methods.mxfp4 import Mxfp4Spec, round_to_mxfp4
from nybble.quant.methods.rtn import round_to_nearest
from nybble.quant.methods.task import Spec, Task
from nybble.quant.methods.trellis_rounding import round_to_trellis, round_with_feedback
from nybble.quant.methods.trellis_spec import TrellisSpec


def has_group_scales(spec: Spec) -> bool:
    """Such a type gains from equalized columns, and is rounded in a pivoted order."""
    return isinstance(spec, GridSpec | GgmlSpec | Mxfp4Spec)


def round_plainly(weight: Tensor, spec: Spec) -> QuantizedWeight:
    if isinstance(spec, GgmlSpec):
        return round_to_blocks(weight, spec)
    if isinstance(spec, Mxfp4Spec):
        return round_to_mxfp4(weight, spec)
    if isinstance(spec, TrellisSpec):
        return round_to_trellis(weight, spec)
    return round_to_nearest(weight, spec)


def round_calibrated(weight: Tensor, spec: Spec, curvature: Curvature) -> QuantizedWeight:
    if isinstance(spec, GgmlSpec):
        return round_to_blocks(weight, spec, curvature)
    if isinstance(spec, Mxfp4Spec):
        return round_to_mxfp4(weight, spec, curvature)
    if isinstance(spec, TrellisSpec):
        assert curvature.rotated
        return round_with_feedback(weight, spec, curvature.rotated, curvature.outputs)
    return _round_to_integers(weight, spec, curvature)


def round_group(task: Task, group: LinearGroup) -> None:
    for name, spec in task.specs_of(group).items():
        task.commit(name, round_plainly(group.linears[name].weight, spec))


def quantize_rtn(task: Task) -> None:
    """Also `int8`, which is this with 8 bits and one symmetric scale per row."""
    for group in task.groups:
        round_group(task, group)


def _round_to_integers(weight: Tensor, spec: GridSpec, curvature: Curvature) -> IntegerWeight:
    grid = feedback_grid(weight, spec, curvature.pivots)
    levels = curvature.levels(weight, grid.per_group())
    scales = grid.scales + curvature.scale_changes(weight - grid.values(levels), spec.groups(levels))
    return Grid(spec, float16_scales(scales.clamp(grid.scales / 2, grid.scales * 2)), grid.zeros).encode(levels)
