"""A matrix seen as groups of columns."""

import torch
from torch import Tensor
from torch.nn import functional


def split_groups(values: Tensor, group_size: int) -> Tensor:
    """[N, K] to [N, groups, group_size]. A short last group is filled with zeros, which every grid holds exactly."""
    if values.shape[1] % group_size:
        values = functional.pad(values, (0, -values.shape[1] % group_size))
    return values.unflatten(1, (-1, group_size))


def usable_scales(scales: Tensor) -> Tensor:
    """Above zero, and with float16's precision at any magnitude, so that every back end holds them exactly."""
    fractions, exponents = torch.frexp(scales.clamp_min(1e-30))
    return torch.ldexp(fractions.half().float(), exponents)
