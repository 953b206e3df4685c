"""Plain rounding to the nearest integer level."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble.kernels.weights import IntegerWeight
from nybble.quant.methods.groups import split_groups, usable_scales


def round_to_integers(values: Tensor, bits: int, group_size: int, shrinks: Sequence[float] = (1.0,)) -> IntegerWeight:
    """Each group's grid spans its values times one of `shrinks`: whichever leaves the least squared error."""
    groups, largest = split_groups(values, group_size), 2**bits - 1
    low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)
    steps = usable_scales((high - low) / largest)
    zeros = (-low / steps).round().clamp(0, largest)

    def squared_error(scales: Tensor) -> Tensor:
        exact = groups / scales
        return exact.round().clamp_(-zeros, largest - zeros).sub_(exact).square_().sum(2, keepdim=True) * scales**2

    scales = steps
    if len(shrinks) > 1:
        candidates = torch.stack([usable_scales(steps * shrink) for shrink in shrinks])
        scales = candidates.gather(0, torch.stack([*map(squared_error, candidates)]).min(0, keepdim=True).indices)[0]
    codes = (groups / scales).round_().add_(zeros).clamp_(0, largest).to(torch.uint8).flatten(1)[:, : values.shape[1]]
    return IntegerWeight(
        codes=codes, scales=scales[..., 0], zeros=zeros[..., 0].to(torch.uint8), bits=bits, group_size=group_size
    )
