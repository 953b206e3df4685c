"""The scales that suit levels which are already chosen."""

import torch
from torch import Tensor

from nybble.quant.methods.grid import Grid, float16_scales
from nybble.quant.methods.hessian import group_errors

NUM_ITERATIONS = 3


def solve_scales(
    weight: Tensor, grid: Grid, levels: Tensor, inputs: Tensor, outputs: Tensor, dtype: torch.dtype
) -> Grid:
    """Conjugate gradients on trace(E^T outputs E inputs), which is quadratic in the scales.

    inputs: [K, K]. outputs: [blocks, N / blocks, N / blocks].
    """
    spec, grouped = grid.spec, grid.spec.groups(levels)
    diagonal = (group_errors(grouped, inputs) * outputs.diagonal(0, 1, 2).reshape(-1, 1, 1)).clamp_min(1e-30)
    inputs, outputs = inputs.to(dtype), outputs.to(dtype)

    def by_scale(error: Tensor) -> Tensor:
        weighted = (outputs @ error.to(dtype).view(*outputs.shape[:2], -1)).flatten(0, 1) @ inputs
        return (spec.groups(weighted) * grouped).sum(2, keepdim=True)

    scales, residual = grid.scales, by_scale(weight - grid.values(levels))
    direction, previous = torch.zeros_like(scales), torch.ones(())
    for _ in range(NUM_ITERATIONS):
        remaining = (residual.square() / diagonal).sum()
        direction, previous = residual / diagonal + remaining / previous * direction, remaining.clamp_min(1e-30)
        curved = by_scale(grouped * direction)
        step = remaining / (direction * curved).sum().clamp_min(1e-30)
        scales, residual = scales + step * direction, residual - step * curved
    return Grid(spec, float16_scales(scales.clamp(grid.scales / 2, grid.scales * 2)), grid.zeros)
