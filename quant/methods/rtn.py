"""Round-to-nearest (RTN), on integer, FP8 or NF4 levels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from nybble.kernels.weights import CodebookWeight, Fp8Weight, IntegerWeight
from nybble.quant.methods.grid import GridSpec, full_grid

if TYPE_CHECKING:  # the engine's loader imports this file, and needs none of the pipeline
    from nybble.quant.methods.task import Task

LARGEST_E4M3 = 448.0
LAST_NF4_QUANTILE = 0.9677083  # the paper's


def _nf4_levels() -> Tensor:
    """Seven below zero and eight above, so that zero is exact."""
    below, above = (torch.special.ndtri(torch.linspace(0.5, LAST_NF4_QUANTILE, count).double()) for count in (8, 9))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float()


NF4_LEVELS = _nf4_levels()


def round_to_integers(values: Tensor, bits: int, group_size: int, shrinks: Sequence[float] = (1.0,)) -> IntegerWeight:
    """Each group's grid spans its values. Several `shrinks` are tried on that span, and the best fit is kept."""
    groups, largest = _split_groups(values, group_size), 2**bits - 1
    low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)
    steps = _usable_scales((high - low) / largest)
    zeros = (-low / steps).round().clamp(0, largest)

    def fit(shrink: float) -> tuple[Tensor, Tensor]:
        """The least-squares scales for this grid's levels, and how much of each group's energy they keep."""
        levels = (groups / (steps * shrink)).round_().clamp_(-zeros, largest - zeros)
        overlap = (levels * groups).sum(2, keepdim=True)
        scales = overlap / levels.square_().sum(2, keepdim=True).clamp_min_(1)
        return scales, scales * overlap

    scales = steps
    if len(shrinks) > 1:
        candidates, kept = map(torch.stack, zip(*map(fit, shrinks), strict=True))
        scales = _usable_scales(candidates.gather(0, kept.max(0, keepdim=True).indices)[0])
    codes = (groups / scales).round_().add_(zeros).clamp_(0, largest).to(torch.uint8).flatten(1)[:, : values.shape[1]]
    return IntegerWeight(
        codes=codes, scales=scales[..., 0], zeros=zeros[..., 0].to(torch.uint8), bits=bits, group_size=group_size
    )


def round_to_fp8(values: Tensor) -> Fp8Weight:
    """E4M3, with a scale per row."""
    scales = _usable_scales(values.abs().amax(1, keepdim=True) / LARGEST_E4M3)
    codes = (values / scales).clamp_(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn).view(torch.uint8)
    return Fp8Weight(codes=codes, scales=scales, group_size=values.shape[1])


def round_to_nf4(values: Tensor, group_size: int) -> CodebookWeight:
    """NormalFloat4 (Dettmers et al., QLoRA, 2023): 16 quantiles of a normal distribution, times a peak."""
    groups = _split_groups(values, group_size)
    scales = _usable_scales(groups.abs().amax(2, keepdim=True))
    codebook = NF4_LEVELS.to(values.device)
    nearest = torch.bucketize(groups / scales, (codebook[1:] + codebook[:-1]) / 2, out_int32=True)
    codes = nearest.to(torch.uint8).flatten(1)[:, : values.shape[1]]
    return CodebookWeight(codes=codes, scales=scales[..., 0], codebook=codebook, group_size=group_size)


def round_to_nearest(values: Tensor, spec: GridSpec) -> IntegerWeight:
    """On a grid that a file can hold: float16 scales, and the format's own zero points."""
    grid = full_grid(values, spec)
    return grid.encode(grid.levels(values))


def quantize_fp8(task: "Task") -> None:
    for group in task.groups:
        task.commit_group(group, round_to_fp8(group.weight()))


def quantize_nf4(task: "Task") -> None:
    for group in task.groups:
        task.commit_group(group, round_to_nf4(group.weight(), task.spec(group).group_size or group.width))


def _split_groups(values: Tensor, group_size: int) -> Tensor:
    """[N, K] to [N, groups, group_size]. A short last group is filled with zeros, which every grid holds exactly."""
    if values.shape[1] % group_size:
        values = functional.pad(values, (0, -values.shape[1] % group_size))
    return values.unflatten(1, (-1, group_size))


def _usable_scales(scales: Tensor) -> Tensor:
    """Above zero, and with float16's precision at any magnitude, so that every back end holds them exactly."""
    fractions, exponents = torch.frexp(scales.clamp_min(1e-30))
    return torch.ldexp(fractions.half().float(), exponents)
