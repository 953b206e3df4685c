"""The methods that need no calibration: each weight goes to its nearest level."""

from torch import Tensor

from nybble.kernels.weights import IntegerWeight
from nybble.quant.layerwise.layer import Stage
from nybble.quant.methods.fp8 import round_to_fp8
from nybble.quant.methods.grid import GridSpec, full_grid
from nybble.quant.methods.nf4 import round_to_nf4
from nybble.quant.methods.task import Task


def round_plainly(values: Tensor, spec: GridSpec) -> IntegerWeight:
    grid = full_grid(values, spec)
    return grid.encode(grid.levels(values))


def round_stage(task: Task, stage: Stage) -> None:
    for name, linear in stage.linears.items():
        task.commit(name, round_plainly(linear.weight, task.spec(stage)))


def quantize_rtn(task: Task) -> None:
    for stage in task.layer.stages:
        round_stage(task, stage)


def quantize_fp8(task: Task) -> None:
    for name, linear in task.layer.linears.items():
        task.commit(name, round_to_fp8(linear.weight))


def quantize_nf4(task: Task) -> None:
    for stage in task.layer.stages:
        for name, linear in stage.linears.items():
            task.commit(name, round_to_nf4(linear.weight, task.spec(stage).group_size or stage.width))
