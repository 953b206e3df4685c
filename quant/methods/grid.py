"""The integer levels that each group of a matrix may take, and how to choose them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nybble.kernels.weights import IntegerWeight, row_slices

SMALLEST_FLOAT16 = 2.0**-24
EDGE_MARGIN = 0.1  # levels: feedback may push a weight that is this near to a grid's end over it
PRESENT_SHARE = 0.2  # of the expected error, from where the weights lie before any feedback


@dataclass(frozen=True)
class GridSpec:
    bits: int
    group_size: int | None  # divides the width; None: one group per row
    symmetric: bool
    lowest_zero: int = 0  # GPTQ files store a zero point less one, so theirs start at 1

    @property
    def largest(self) -> int:
        return 2**self.bits - 1

    def groups(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, self.group_size or values.shape[-1]))


@dataclass(frozen=True)
class Grid:
    """A weight is a whole level times its group's scale. A scale of 0 marks a group that must stay all zero."""

    spec: GridSpec
    scales: Tensor  # [N, groups, 1] float32, each exact in float16
    zeros: Tensor  # [N, groups, 1] float32, whole

    @classmethod
    def spanning(cls, spec: GridSpec, low: Tensor, high: Tensor) -> Self:
        """The grid from `low` <= 0 to `high` >= 0, as nearly as a whole zero point allows."""
        if spec.symmetric:
            middle = 2 ** (spec.bits - 1)
            scales = float16_scales(torch.maximum(high / (middle - 0.5), -low / middle))
            return cls(spec, scales, torch.full_like(scales, middle))
        scales = float16_scales(torch.maximum((high - low) / spec.largest, high / (spec.largest - spec.lowest_zero)))
        return cls(spec, scales, (-low * reciprocal(scales)).round().clamp(spec.lowest_zero, spec.largest))

    def levels(self, values: Tensor) -> Tensor:
        """The nearest level to each of [N, K] values."""
        exact = self.spec.groups(values) * reciprocal(self.scales)
        return exact.round_().clamp_(-self.zeros, self.spec.largest - self.zeros).flatten(1)

    def values(self, levels: Tensor) -> Tensor:
        return (self.spec.groups(levels) * self.scales).flatten(1)

    def round(self, values: Tensor) -> Tensor:
        return self.values(self.levels(values))

    def per_group(self) -> Tensor:
        """[4, N, groups]: the scale, its reciprocal, and the lowest and the highest level."""
        return torch.stack([self.scales, reciprocal(self.scales), -self.zeros, self.spec.largest - self.zeros])[..., 0]

    def encode(self, levels: Tensor) -> IntegerWeight:
        codes = self.spec.groups(levels) + self.zeros
        # A byte cannot hold NaN, so it moves to the scale, where the pipeline looks for it.
        scales = self.scales.clamp_min(SMALLEST_FLOAT16) + 0 * codes.sum(2, keepdim=True)
        return IntegerWeight(
            codes=codes.flatten(1).to(torch.uint8),
            scales=scales[..., 0],
            zeros=self.zeros[..., 0].to(torch.uint8),
            bits=self.spec.bits,
            group_size=codes.shape[2],
        )


def float16_scales(scales: Tensor) -> Tensor:
    """As the file will hold them. Only a scale that was 0 becomes 0."""
    return scales.abs().clamp_min(SMALLEST_FLOAT16).half() * scales.sign()


def reciprocal(scales: Tensor) -> Tensor:
    return scales.sign() / scales.abs().clamp_min(SMALLEST_FLOAT16)


def extremes(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)


def full_grid(values: Tensor, spec: GridSpec) -> Grid:
    return Grid.spanning(spec, *extremes(spec.groups(values)))


def shrinks_for(bits: int) -> Sequence[float]:
    """The fewer the levels, the more it pays to give up the outliers."""
    first, last, count = {2: (1.0, 0.45, 12), 3: (1.02, 0.63, 14), 4: (1.03, 0.76, 13), 8: (1.005, 0.99, 3)}[bits]
    return torch.linspace(first, last, count).tolist()


def least_error(trials: Iterator[tuple[Grid, Tensor]]) -> Grid:
    """Group by group, from grids and their errors."""
    best, least = next(trials)
    for grid, error in trials:
        better, least = error < least, torch.minimum(error, least)
        best = Grid(grid.spec, grid.scales.where(better, best.scales), grid.zeros.where(better, best.zeros))
    return best


def feedback_grid(values: Tensor, spec: GridSpec, pivots: Tensor) -> Grid:
    """The clipping with the least expected error under error feedback, where column k counts `pivots[k]` times.

    Feedback moves a weight before it is rounded. So where it falls between two levels now says little: mostly it can
    expect a twelfth of a step squared, plus what the grid's ends cut off.
    """
    shares = spec.groups(pivots) / spec.groups(pivots).sum(1, keepdim=True)

    def trials(part: Tensor) -> Iterator[tuple[Grid, Tensor]]:
        low, high = extremes(spec.groups(part))
        for shrink in shrinks_for(spec.bits):
            grid = Grid.spanning(spec, low * shrink, high * shrink)
            codes = torch.addcmul(grid.zeros, spec.groups(part), reciprocal(grid.scales))
            present = codes.round().clamp_(0, spec.largest).sub_(codes).square_()
            cut = codes.sub_(spec.largest / 2).abs_().sub_(spec.largest / 2 - EDGE_MARGIN).clamp_min_(0).square_()
            error = cut.lerp_(present, PRESENT_SHARE).mul_(shares).sum(2, keepdim=True) + (1 - PRESENT_SHARE) / 12
            yield grid, error * grid.scales.square()

    # In slices that stay in a CPU's cache.
    parts = [values[rows] for rows in row_slices(*values.shape)] if values.is_cpu else [values]
    grids = [least_error(trials(part)) for part in parts]
    return Grid(spec, torch.cat([grid.scales for grid in grids]), torch.cat([grid.zeros for grid in grids]))
