"""Rounding to ggml's block types. The scales come first, as the type stores them, and then the codes."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from nybble.kernels.weights import QuantizedWeight, row_slices
from nybble.quant.methods.curvature import Curvature
from nybble.quant.methods.ggml_grid import BlockGrid, GgmlSpec, Stored
from nybble.quant.methods.grid import reciprocal

# Chosen by the two-sided loss of projections of SmolLM2-135M, which three times as many trials lower by under 1%.
# By bits: how wide a grid is tried, beside the one that just spans its group.
SPANS = {
    2: (1.1, 0.91, 0.83, 0.75, 0.67, 0.58),
    3: (1.12, 1.06, 0.95, 0.9, 0.85, 0.8, 0.73),
    4: (1.08, 1.05, 1.025, 0.975, 0.95, 0.92, 0.88),
    5: (1.045, 1.03, 1.015, 0.985, 0.97, 0.95),
    6: (1.02, 1.01, 0.99, 0.975),
    8: (1.004, 0.996),
}
SHIFTS = (-0.3, -0.15, 0.15, 0.3)  # of a grid with offsets, in steps
ROW_FEEDBACK = 0.1  # the variance that feedback down the columns adds, as a share of a rounding error's
# The table of expected errors, in steps: its resolution, how far it reaches past the grid, and its kinds of noise.
RESOLUTION, MARGIN = 32, 8
NOISE_STEP, NUM_NOISES = 0.05, 20


def round_to_blocks(weight: Tensor, spec: GgmlSpec, curvature: Curvature | None = None) -> QuantizedWeight:
    """With error feedback if there is a curvature, and else to the nearest values."""
    if spec.column_order:
        order = torch.tensor(spec.column_order, device=weight.device)
        rounded = round_to_blocks(weight[:, order], GgmlSpec(spec.name), curvature and curvature.reordered(order))
        return replace(rounded, column_order=order)
    if curvature is None:
        grid = _search(weight, spec, torch.ones_like(weight[0]), torch.zeros_like(weight[0]))
        return grid.encode(grid.levels(weight))
    noise = (((1 + curvature.feedback_variances) * (1 + ROW_FEEDBACK) - 1) / 12).sqrt()
    grid = _search(weight, spec, curvature.pivots, noise)
    levels = curvature.levels(grid.less_offsets(weight), grid.per_group(), spec.table(weight.device))
    return _refitted(weight, grid, levels, curvature).encode(levels)


def _refitted(weight: Tensor, grid: BlockGrid, levels: Tensor, curvature: Curvature) -> BlockGrid:
    """The scales, and then the offsets, that suit these levels. A scale turns about its grid's middle."""
    spec = grid.spec
    centred = spec.groups(levels - spec.levels[-1] / 2 if spec.has_offsets else levels)
    reach = grid.scales.abs() / 2
    changes = curvature.scale_changes(weight - grid.values(levels), centred * (grid.scales != 0))
    grid = grid.moved(grid.scales + changes.clamp(-reach, reach), grid.middles)
    if not spec.has_offsets:
        return grid
    changes = curvature.scale_changes(weight - grid.values(levels), torch.ones_like(centred) * (grid.scales != 0))
    return grid.moved(grid.scales, grid.middles + changes)


def _search(weight: Tensor, spec: GgmlSpec, costs: Tensor, noise: Tensor) -> BlockGrid:
    """The grid with the least expected error.

    An error in column k counts `costs[k]` times, and feedback moves its weights by about `noise[k]` steps first.
    """
    scales, middles = spec.spanning(weight)
    offsets = (middles - scales * spec.levels[-1] / 2).clamp_max(0)
    stored = Stored.reaching(spec, scales), Stored.reaching(spec, offsets)
    best = BlockGrid(spec, *stored, scales, torch.zeros_like(scales)).moved(scales, middles)
    errors_of = ExpectedErrors(weight, spec, costs, noise)
    least = errors_of(best)

    def consider(grid: BlockGrid) -> None:
        nonlocal best, least
        errors = errors_of(grid)
        better, least = errors < least, torch.minimum(errors, least)
        chosen = grid.scales.where(better, best.scales), grid.offsets.where(better, best.offsets)
        best = BlockGrid(spec, *stored, *chosen)

    for span in SPANS[spec.bits]:
        consider(best.moved(scales * span, middles))
    if spec.has_offsets:
        scales, middles = best.scales, best.middles
        for shift in SHIFTS:
            consider(best.moved(scales, middles + shift * scales))
    return best


class ExpectedErrors:
    """Of each group, on one grid after another."""

    def __init__(self, weight: Tensor, spec: GgmlSpec, costs: Tensor, noise: Tensor) -> None:
        self._spec, table = spec, _error_table(spec).to(weight.device)
        self._table, self._length = table.flatten(), table.shape[1]
        self._starts = spec.groups((noise / NOISE_STEP).round().int().clamp(0, NUM_NOISES - 1) * self._length)[
            ..., None
        ]
        self._shares = (spec.groups(costs) / spec.groups(costs).sum(1, keepdim=True))[:, None]
        self._values = weight.T.contiguous().view(-1, spec.group_size, len(weight))  # rows last, for long inner loops

    def __call__(self, grid: BlockGrid) -> Tensor:
        spec, values = self._spec, self._values
        slopes = reciprocal(grid.scales) * (RESOLUTION / spec.step)
        zeros = (MARGIN - spec.levels[0] / spec.step) * RESOLUTION + 0.5 - grid.offsets * slopes
        slopes, zeros = (tensor.permute(1, 2, 0).contiguous() for tensor in (slopes, zeros))
        errors = torch.empty_like(slopes)
        for part in row_slices(len(values), values[0].numel()) if values.is_cpu else [slice(None)]:
            places = torch.addcmul(zeros[part], values[part], slopes[part]).int().clamp_(0, self._length - 1)
            found = self._table.index_select(0, places.add_(self._starts[part]).flatten())
            torch.bmm(self._shares[part], found.view(places.shape), out=errors[part])
        return errors.permute(2, 0, 1) * grid.scales.square()


@cache
def _error_table(spec: GgmlSpec) -> Tensor:
    """[noises, places]: the mean squared distance to the nearest level, from a place plus Gaussian noise."""
    levels, reach = (torch.tensor(spec.levels) - spec.levels[0]) / spec.step, 3 * RESOLUTION
    places = (
        torch.arange(-MARGIN * RESOLUTION - reach, (len(levels) - 1 + MARGIN) * RESOLUTION + reach + 1) / RESOLUTION
    )
    squares = (places[:, None] - levels).square().amin(1)
    deviations = (torch.arange(NUM_NOISES) * NOISE_STEP * RESOLUTION).clamp_min(1e-3)
    kernels = (-(torch.arange(-reach, reach + 1) / deviations[:, None]).square() / 2).softmax(1)
    return kernels @ squares.unfold(0, 2 * reach + 1, 1).T
