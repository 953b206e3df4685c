"""Scaling a stage's columns up, and what feeds them down, leaves the layer's function as it was."""

from dataclasses import replace

from torch import Tensor

from nybble.quant.layerwise.layer import Half, Layer
from nybble.quant.methods.grid import SMALLEST_FLOAT16, float16_scales
from nybble.quant.methods.task import Task

LARGEST_FACTOR = 32.0  # beyond it, float16 activations in another engine could overflow


def centred(factors: Tensor) -> Tensor:
    """Only their ratios matter. A column with no weights or no input gets a factor like any other."""
    logs = factors.log().nan_to_num(float("nan"), float("nan"), float("nan"))
    return (logs - logs.nanmean()).nan_to_num(0).exp().clamp(1 / LARGEST_FACTOR, LARGEST_FACTOR)


def fold_into_norm(layer: Layer, half: Half, factors: Tensor) -> Tensor:
    """Scales the columns of `half.first`. Returns the factors, changed so that the norm's stored type holds them."""
    gain = half.norm.get_parameter("weight")
    stored = layer.as_stored(gain, gain / factors)
    usable = stored.isfinite() & (stored != 0)
    factors = (gain / stored).where(usable, 1)
    gain.copy_(stored.where(usable, gain))
    for linear in half.first.linears.values():
        linear.weight.mul_(factors)
    return factors


def shared_by_heads(half: Half, per_column: Tensor) -> Tensor:
    """Query heads that read the same values can only be scaled together: each gets their mean."""
    heads = half.by_carrier_row(per_column)
    return heads.mean(1, keepdim=True).expand_as(heads).flatten()


def fold_into_carrier(task: Task, half: Half, factors: Tensor) -> None:
    """Scales the columns of `half.last`, by factors that are `shared_by_heads`."""
    (name, rows), linear = half.carrier, half.carrier_linear
    by_row = half.by_carrier_row(factors)[:, 0].flatten()
    half.projection.weight.mul_(factors)
    linear.weight[rows] /= by_row[:, None]
    if linear.bias is not None:
        linear.bias[rows] = task.layer.as_stored(linear.bias, linear.bias[rows] / by_row)
    if name in task.weights:  # already rounded: its codes stay, and its scales take the factors
        scales = task.weights[name].scales.clone()
        scales[rows] = float16_scales(scales[rows] / by_row[:, None]).clamp_min(SMALLEST_FLOAT16)
        task.commit(name, replace(task.weights[name], scales=scales))
