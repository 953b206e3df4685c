"""What a projection's rounding error E costs, trace(E^T outputs E inputs), and the steps that keep that low."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nybble.quant.calibration.matmuls import quick_matmul
from nybble.quant.methods.hessian import block_feedback, feedback, group_errors, pivoted_order
from nybble.quant.methods.trellis_rounding import RotatedInputs
from nybble.quant.methods.two_sided import round_two_sided

SCALE_ITERATIONS = 2
ROUNDED_AT_ONCE = 2**25  # weights, of which rounding holds ten copies


@dataclass(frozen=True)
class Columns:
    """The order in which a linear group's columns are rounded, and their error feedback."""

    order: Tensor  # [K]
    along: Tensor  # [K, K], in that order
    pivots: Tensor  # [K], in the weight's order

    @classmethod
    def pivoted(cls, hessian: Tensor, noise: Tensor) -> Self:
        order = pivoted_order(hessian, noise)
        along, pivots = feedback(hessian[order[:, None], order])
        return cls(order, along, pivots[order.argsort()])

    def scaled(self, factors: Tensor) -> "Columns":
        """For the weight's columns times `factors`."""
        ordered = factors[self.order]
        return Columns(self.order, (self.along * ordered[:, None]).div_(ordered), self.pivots / factors.square())


@dataclass(frozen=True)
class Curvature:
    inputs: Tensor  # [K, K], damped
    outputs: Tensor  # [blocks, N / blocks, N / blocks], damped
    dtype: torch.dtype  # of matmuls that need little precision
    columns: Columns | None = None  # for the types that have a scale for each group
    rotated: RotatedInputs | None = None  # for the trellis type

    @property
    def pivots(self) -> Tensor:
        assert self.columns
        return self.columns.pivots

    @property
    def feedback_variances(self) -> Tensor:
        """[K]: how much of the earlier columns' errors each column takes on, if those are alike."""
        assert self.columns
        return torch.linalg.vector_norm(self.columns.along, dim=1).square()[self.columns.order.argsort()]

    def reordered(self, order: Tensor) -> Self:
        """For `weight[:, order]`."""
        assert self.columns
        columns = Columns(order.argsort()[self.columns.order], self.columns.along, self.columns.pivots[order])
        return replace(self, inputs=self.inputs[order][:, order], columns=columns)

    def levels(self, weight: Tensor, grid: Tensor, table: Tensor | None = None) -> Tensor:
        """Rows and columns are taken in a good order but keep their groups, so the file needs no g_idx.

        grid: [4, N, groups]: the scale, its reciprocal, and the lowest and the highest level.
        table: the levels, where they are not all the whole numbers between those.
        """
        assert self.columns
        columns, height, width = self.columns, self.outputs.shape[1], weight.shape[1]
        groups, places = columns.order // (width // grid.shape[2]), columns.order.argsort()
        pivots = columns.pivots[columns.order]
        noise = grid[0].square().mean(1).view(-1, height)
        levels, count = torch.empty_like(weight), max(ROUNDED_AT_ONCE // (height * width), 1)
        for first in range(0, len(noise), count):
            rows, down = block_feedback(self.outputs[first : first + count], noise[first : first + count])
            rows = rows.flatten() + first * height
            values = weight[rows].index_select(1, columns.order).view(-1, height, width)
            fields = grid[:, rows].index_select(2, groups).view(4, *values.shape)
            levels[rows] = (
                round_two_sided(values, fields, columns.along, down, pivots, table)
                .flatten(0, 1)
                .index_select(1, places)
            )
        return levels

    def scale_changes(self, error: Tensor, levels: Tensor) -> Tensor:
        """What to add to each scale, by conjugate gradients: the cost is quadratic in the scales.

        error: [N, K], the weight less its rounded values. levels: [N, groups, size]. Returns [N, groups, 1].
        """
        diagonal = group_errors(levels, self.inputs) * self.outputs.diagonal(0, 1, 2).reshape(-1, 1, 1)
        diagonal.clamp_min_(1e-30)
        inputs, outputs = self.inputs.to(self.dtype), self.outputs.to(self.dtype)

        def by_scale(error: Tensor) -> Tensor:
            blocks = error.to(self.dtype).view(*outputs.shape[:2], -1)
            weighted = quick_matmul(torch.cat([*map(quick_matmul, outputs, blocks)]), inputs)
            return (weighted.view(levels.shape) * levels).sum(2, keepdim=True)

        residual, previous = by_scale(error), torch.ones(())
        changes = direction = torch.zeros_like(diagonal)
        for _ in range(SCALE_ITERATIONS):
            remaining = (residual.square() / diagonal).sum()
            direction, previous = residual / diagonal + remaining / previous * direction, remaining.clamp_min(1e-30)
            curved = by_scale(levels * direction)
            step = remaining / (direction * curved).sum().clamp_min(1e-30)
            changes, residual = changes + step * direction, residual - step * curved
        return changes
