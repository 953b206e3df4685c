"""Smoothing: scaling a group's columns up, and what feeds them down, leaves the layer's function as it was."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.weights import QuantizedWeight, TrellisWeight
from nybble.quant.calibration.layer import Layer, LinearGroup, SmoothedNorm, SmoothedRows
from nybble.quant.formats.trellis import SCALE_DTYPE
from nybble.quant.methods.grid import float16_scales
from nybble.quant.methods.task import Task

MAX_FACTOR = 32.0  # beyond it, float16 activations in another engine could overflow


def centred(factors: Tensor) -> Tensor:
    """Only their ratios matter. A column with no weights or no input gets a factor like any other."""
    logs = factors.log().nan_to_num(float("nan"), float("nan"), float("nan"))
    return (logs - logs.nanmean()).nan_to_num(0).exp().clamp(1 / MAX_FACTOR, MAX_FACTOR)


def shared_by_heads(group: LinearGroup, per_column: Tensor) -> Tensor:
    """Query heads that read the same values can only be scaled together: each gets their mean."""
    if not isinstance(group.smoothing, SmoothedRows):
        return per_column
    heads = group.smoothing.by_row(per_column)
    return heads.mean(1, keepdim=True).expand_as(heads).flatten()


def fold(task: Task, group: LinearGroup, factors: Tensor) -> Tensor:
    """Scales the group's columns by factors that are `shared_by_heads`. Returns those that it could apply."""
    if group.smoothing is None:
        return torch.ones_like(factors)
    if isinstance(group.smoothing, SmoothedNorm):
        factors = _fold_into_norm(task.layer, group.smoothing, factors)
        readers = [reader.get_parameter("weight") for reader in group.smoothing.other_readers]
        for name, tensor in task.layer.unquantized.items():
            if any(tensor is reader for reader in readers):
                _record(task, f"{name.removesuffix('.weight')}.columns", factors)
    else:
        _fold_into_rows(task, group.smoothing, factors)
    for name, linear in group.linears.items():
        linear.weight.mul_(factors)
        _record(task, f"{name}.columns", factors)
    return factors


def _record(task: Task, name: str, factors: Tensor) -> None:
    task.folded_scales[name] = task.folded_scales.get(name, 1) * factors.detach().cpu()


def _fold_into_norm(layer: Layer, smoothing: SmoothedNorm, factors: Tensor) -> Tensor:
    """Returns the factors as far as the norm weight's stored type takes them."""
    weight, offset = smoothing.norm.get_parameter("weight"), smoothing.offset
    stored = layer.as_stored(weight, (weight + offset) / factors - offset)
    usable = stored.isfinite() & (stored + offset != 0)
    factors = ((weight + offset) / (stored + offset)).where(usable, 1)
    weight.copy_(stored.where(usable, weight))
    if (bias := getattr(smoothing.norm, "bias", None)) is not None:
        bias.copy_(layer.as_stored(bias, bias / factors))
    for linear in smoothing.other_readers:
        columns = linear.get_parameter("weight")
        columns.copy_(layer.as_stored(columns, columns * factors))
    return factors


def _fold_into_rows(task: Task, smoothing: SmoothedRows, factors: Tensor) -> None:
    name, rows = smoothing.name, smoothing.rows
    linear = task.layer.linears[name]
    by_row = smoothing.by_row(factors)[:, 0].flatten() ** (1 / smoothing.power)
    linear.weight[rows] /= by_row[:, None]
    _record(task, f"{name}.rows", functional.pad(1 / by_row, (rows.start, linear.out_features - rows.stop), value=1.0))
    if linear.bias is not None:
        linear.bias[rows] = task.layer.as_stored(linear.bias, linear.bias[rows] / by_row)
    if name in task.weights:  # already rounded: its codes stay, and its scales take the factors
        task.commit(name, _with_rows_divided(task.weights[name], rows, by_row[:, None]))


def _with_rows_divided(weight: QuantizedWeight, rows: slice, divisors: Tensor) -> QuantizedWeight:
    if isinstance(weight, TrellisWeight):
        scales = weight.output_scales.clone()
        scales[rows] = (scales[rows] / divisors[:, 0]).to(SCALE_DTYPE)
        return replace(weight, output_scales=scales)
    scales = weight.scales.clone()
    scales[rows] = float16_scales(scales[rows] / divisors)
    return replace(weight, scales=scales)
