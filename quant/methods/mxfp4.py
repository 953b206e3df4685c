"""Rounding to MXFP4: E2M1 levels, times a power of two for each 32 columns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nybble.kernels.weights import CodebookWeight
from nybble.quant.formats.fp4 import E2M1_MAGNITUDES

if TYPE_CHECKING:  # it imports the task, which imports the spec
    from nybble.quant.methods.curvature import Curvature

LEVELS = (*(-level for level in E2M1_MAGNITUDES[:0:-1]), *E2M1_MAGNITUDES)  # in rising order
LOWEST_EXPONENT = -100  # its scale's square and reciprocal stay finite, and no kernel flushes it to 0


@dataclass(frozen=True)
class Mxfp4Spec:
    bits: int = 4
    group_size: int = 32


def round_to_mxfp4(weight: Tensor, spec: Mxfp4Spec, curvature: "Curvature | None" = None) -> CodebookWeight:
    """With error feedback if there is a curvature. Values that were MXFP4 come back as they were."""
    table, groups = weight.new_tensor(LEVELS), weight.unflatten(1, (-1, spec.group_size))
    costs = (curvature.pivots if curvature else torch.ones_like(weight[0])).view(-1, spec.group_size)

    def nearest(scales: Tensor) -> Tensor:
        return table[torch.bucketize(groups / scales, (table[1:] + table[:-1]) / 2)]

    def error(scales: Tensor) -> Tensor:
        return ((groups - nearest(scales) * scales).square() * costs).sum(2, keepdim=True)

    # The least scale that cuts nothing off, or half of it.
    peaks = groups.abs().amax(2, keepdim=True)
    wide = (peaks / LEVELS[-1]).log2().ceil().clamp_min(LOWEST_EXPONENT).exp2()
    scales = wide.where(error(wide) <= error(wide / 2), wide / 2)
    if curvature:
        live = (peaks > 0)[..., 0]  # a group that is all zero stays so
        ends = [torch.full_like(scales[..., 0], LEVELS[end]) for end in (0, -1)]
        levels = curvature.levels(weight, torch.stack([scales[..., 0] * live, live / scales[..., 0], *ends]), table)
    else:
        levels = nearest(scales).flatten(1)
    magnitudes = weight.new_tensor(E2M1_MAGNITUDES)
    codes = torch.bucketize(levels.abs().contiguous(), magnitudes) + len(magnitudes) * (levels < 0)
    codebook = torch.cat([magnitudes, -magnitudes])
    return CodebookWeight(
        codes=codes.to(torch.uint8), scales=scales[..., 0], codebook=codebook, group_size=spec.group_size
    )
