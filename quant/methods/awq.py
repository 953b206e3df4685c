"""AWQ (Lin et al., 2023): enlarge the columns that see large inputs, clip each group, then round to nearest.

Both are searched: the exponent that turns input sizes into factors, and how much of a group's range to give up.
"""

from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor

from nybble.quant.calibration.activations import State, Stream
from nybble.quant.calibration.layer import Layer, LinearGroup, Sublayer
from nybble.quant.methods.folding import centred, fold, shared_by_heads
from nybble.quant.methods.grid import Grid, GridSpec, extremes, full_grid, least_error, shrinks_for
from nybble.quant.methods.hessian import group_errors, second_moment
from nybble.quant.methods.task import Task

EXPONENTS = [step / 20 for step in range(20)]
TRIAL_BATCHES = 2  # each exponent of an inner group runs the sublayer on this many batches
Error = Callable[[Tensor], Tensor]  # of a group's weight as it would be rounded


def quantize_awq(task: Task) -> None:
    layer = task.layer
    for sublayer in task.sublayers:
        trials = list(islice(task.exact, TRIAL_BATCHES))
        hessians, input_sizes = [], []
        for group in sublayer.groups:
            inputs = task.exact.map(layer.input_of(group.first))
            hessians.append(second_moment(inputs, group.first.matmul_dtype))
            input_sizes.append(_mean_size(inputs))
            if group is sublayer.groups[-1]:
                layer.finish(sublayer, task.exact, map(sublayer.last, inputs))
            del inputs  # or they stay in memory beside the next group's

        for group, hessian, sizes in zip(sublayer.groups, hessians, input_sizes, strict=True):
            if group.smoothing:
                is_last = group is sublayer.groups[-1]
                error = _own_error(group, hessian) if is_last else _sublayer_error(layer, sublayer, group, trials)
                factors = fold(task, group, _search(group, task.spec(group), sizes, error))
                hessian /= torch.outer(factors, factors)
        for group, hessian in zip(sublayer.groups, hessians, strict=True):
            _clip_and_round(task, group, hessian)


def _sublayer_error(layer: Layer, sublayer: Sublayer, group: LinearGroup, trials: list[State]) -> Error:
    """A query's error and a value's count in different ways, so the whole sublayer runs."""
    output = layer.output_of(sublayer)
    wanted = [output(state).float() for state in trials]

    def error(rounded: Tensor) -> Tensor:
        group.set_weight(rounded)
        return torch.stack([(output(state) - y).square().sum() for state, y in zip(trials, wanted, strict=True)]).sum()

    return error


def _own_error(group: LinearGroup, hessian: Tensor) -> Error:
    weight, hessian = group.weight(), hessian.to(group.first.matmul_dtype)
    return lambda rounded: ((rounded - weight).to(hessian.dtype) @ hessian * (rounded - weight)).sum()


def _search(group: LinearGroup, spec: GridSpec, input_sizes: Tensor, error: Error) -> Tensor:
    weight, errors = group.weight(), []
    candidates = _candidates(shared_by_heads(group, input_sizes), shared_by_heads(group, _relative_size(weight, spec)))
    for factors in candidates:
        scaled = weight * factors
        errors.append(error(full_grid(scaled, spec).round(scaled) / factors))
    group.set_weight(weight)
    return candidates[torch.stack(errors).argmin()]


def _candidates(input_sizes: Tensor, weight_sizes: Tensor) -> Tensor:
    """No scaling at all, and blends from evening out the weights to following the inputs."""
    blends = [centred(input_sizes**exponent / weight_sizes ** (1 - exponent)) for exponent in EXPONENTS]
    return torch.stack([torch.ones_like(input_sizes), *blends])


def _mean_size(inputs: Stream[Tensor]) -> Tensor:
    return torch.stack([x.abs().sum((0, 1), dtype=torch.float32) for x in inputs]).sum(0)


def _relative_size(weight: Tensor, spec: GridSpec) -> Tensor:
    """Of each column's weights, against the largest in their groups."""
    groups = spec.groups(weight.abs())
    return (groups / groups.amax(2, keepdim=True).clamp_min(1e-20)).mean(0).flatten()


def _clip_and_round(task: Task, group: LinearGroup, hessian: Tensor) -> None:
    """Each group of weights takes the clipping that changes its own share of the output least."""
    weight, spec = group.weight(), task.spec(group)
    low, high = extremes(spec.groups(weight))
    grids = (Grid.spanning(spec, low * shrink, high * shrink) for shrink in shrinks_for(spec.bits))
    grid = least_error((grid, group_errors(spec.groups(grid.round(weight) - weight), hessian)) for grid in grids)
    task.commit_group(group, grid.encode(grid.levels(weight)))
