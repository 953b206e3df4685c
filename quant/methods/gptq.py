"""GPTQ (Frantar et al., 2022): round a column at a time, and let the later columns make up for its error.

Columns go by the size of their inputs, on grids chosen beforehand, so groups stay contiguous and need no g_idx.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from nybble.quant.calibration.layer import LinearGroup
from nybble.quant.methods.grid import Grid, feedback_grid
from nybble.quant.methods.hessian import conditioned, feedback, second_moment
from nybble.quant.methods.rounding import round_group
from nybble.quant.methods.task import Task

DAMPING = 0.02
COLUMNS_AT_ONCE = 64  # the errors of earlier runs of columns arrive in one matmul


def quantize_gptq(task: Task) -> None:
    layer = task.layer
    for sublayer in task.sublayers:
        *inner, last = sublayer.groups
        for group in inner:
            round_group_by_gptq(task, group, map(layer.input_of(group.first), task.rough))
        inputs = task.rough.map(layer.input_of(last.first))
        round_group_by_gptq(task, last, inputs)
        layer.finish(sublayer, task.rough, map(sublayer.last, inputs))
        del inputs  # or they stay in memory beside the next sublayer's


def round_group_by_gptq(task: Task, group: LinearGroup, inputs: Iterable[Tensor]) -> None:
    hessian = conditioned(task, group, second_moment(inputs, group.first.matmul_dtype), DAMPING)
    if hessian is None:
        return round_group(task, group)
    weight, order = group.weight(), hessian.diagonal().argsort(descending=True, stable=True)
    along, pivots = feedback(hessian[order][:, order])
    grid = feedback_grid(weight, task.spec(group), pivots[order.argsort()])
    return task.commit_group(group, grid.encode(round_with_feedback(weight, grid, order, along)))


def round_with_feedback(weight: Tensor, grid: Grid, order: Tensor, along: Tensor) -> Tensor:
    """The levels. `along` is the `feedback` of the Hessian with its columns in `order`."""
    columns, groups = weight.T[order], (order // (grid.spec.group_size or len(order))).tolist()
    fields = [tuple(field) for field in grid.per_group().permute(2, 0, 1).contiguous()]
    levels, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, len(columns), COLUMNS_AT_ONCE):
        run = slice(start, start + COLUMNS_AT_ONCE)
        for k, wanted in enumerate(columns[run] + along[run, :start] @ errors[:start], start):
            scale, inverse, lowest, highest = fields[groups[k]]
            wanted = torch.addmv(wanted, errors[start:k].T, along[k, start:k])
            torch.clamp(wanted.mul_(inverse).round_(), lowest, highest, out=levels[k])
            torch.addcmul(columns[k], levels[k], scale, value=-1, out=errors[k])
    return levels[order.argsort()].T.contiguous()
