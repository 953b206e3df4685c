"""AWQ (Lin et al., 2023): enlarge the columns that see large inputs, clip each group, then round plainly.

Both are searched: the exponent that turns input sizes into factors, and how much of a group's range to give up.
"""

from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor

from nybble.quant.layerwise.layer import Half, Stage
from nybble.quant.layerwise.stream import Stream
from nybble.quant.methods.folding import centred, fold_into_carrier, fold_into_norm, shared_by_heads
from nybble.quant.methods.grid import Grid, GridSpec, extremes, full_grid, least_error, shrinks_for
from nybble.quant.methods.hessian import group_errors, second_moment
from nybble.quant.methods.task import Task

EXPONENTS = [step / 20 for step in range(20)]
TRIAL_BATCHES = 2  # each exponent of a first stage runs the half on this many batches


def quantize_awq(task: Task) -> None:
    for half in task.layer.halves:
        normed = task.exact.map(half.norm)
        mixed = normed.map(half.mix)
        first, last = second_moment(normed, half.dtype), second_moment(mixed, half.dtype)
        task.exact.add(map(half.project, mixed))

        factors = _search_first(half, normed, task.spec(half.first))
        factors = fold_into_norm(task.layer, half, factors)
        first /= torch.outer(factors, factors)
        factors = _search_last(half, mixed, last, task.spec(half.last))
        fold_into_carrier(task, half, factors)
        _clip_and_round(task, half.first, first)
        _clip_and_round(task, half.last, last / torch.outer(factors, factors))


def _search_first(half: Half, normed: Stream, spec: GridSpec) -> Tensor:
    """By the error of the whole half: a query's error and a value's count in different ways."""
    trials, weight = list(islice(normed, TRIAL_BATCHES)), half.first.weight()
    wanted = [half.project(half.mix(x)).float() for x in trials]

    def error(rounded: Tensor) -> Tensor:
        half.first.set_weight(rounded)
        return torch.stack(
            [(half.project(half.mix(x)) - y).square().sum() for x, y in zip(trials, wanted, strict=True)]
        ).sum()

    factors = _search(weight, spec, _candidates(_mean_size(normed), _relative_size(weight, spec)), error)
    half.first.set_weight(weight)
    return factors


def _search_last(half: Half, mixed: Stream, hessian: Tensor, spec: GridSpec) -> Tensor:
    weight, hessian = half.projection.weight, hessian.to(half.dtype)

    def error(rounded: Tensor) -> Tensor:
        return ((rounded - weight).to(half.dtype) @ hessian * (rounded - weight)).sum()

    sizes = (shared_by_heads(half, each) for each in (_mean_size(mixed), _relative_size(weight, spec)))
    return _search(weight, spec, _candidates(*sizes), error)


def _search(weight: Tensor, spec: GridSpec, candidates: Tensor, error: Callable[[Tensor], Tensor]) -> Tensor:
    errors = [error(full_grid(scaled := weight * factors, spec).round(scaled) / factors) for factors in candidates]
    return candidates[torch.stack(errors).argmin()]


def _candidates(input_sizes: Tensor, weight_sizes: Tensor) -> Tensor:
    """No scaling at all, and blends from evening out the weights to following the inputs."""
    blends = [centred(input_sizes**exponent / weight_sizes ** (1 - exponent)) for exponent in EXPONENTS]
    return torch.stack([torch.ones_like(input_sizes), *blends])


def _mean_size(inputs: Stream) -> Tensor:
    return torch.stack([x.abs().sum((0, 1), dtype=torch.float32) for x in inputs]).sum(0)


def _relative_size(weight: Tensor, spec: GridSpec) -> Tensor:
    """Of each column's weights, against the largest in their groups."""
    groups = spec.groups(weight.abs())
    return (groups / groups.amax(2, keepdim=True).clamp_min(1e-20)).mean(0).flatten()


def _clip_and_round(task: Task, stage: Stage, hessian: Tensor) -> None:
    """Each group takes the clipping that changes its own share of the output least."""
    weight, spec = stage.weight(), task.spec(stage)
    low, high = extremes(weight, spec)
    grids = (Grid.spanning(spec, low * shrink, high * shrink) for shrink in shrinks_for(spec.bits))
    grid = least_error((each, group_errors(spec.groups(each.round(weight) - weight), hessian)) for each in grids)
    task.commit_stage(stage, grid.encode(grid.levels(weight)))
