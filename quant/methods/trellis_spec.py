"""The trellis type as a projection's spec, and how closely its code follows normal values."""

from dataclasses import dataclass

from torch import Tensor

# By bits: the standard deviation that the levels fit best, and the share of the variance that the search then misses.
DEVIATIONS = {2: 29.8, 3: 23.3, 4: 40.7}
DISTORTIONS = {2: 0.078, 3: 0.0203, 4: 0.0053}


@dataclass(frozen=True)
class TrellisSpec:
    bits: int
    group_size: None = None


def trellis_noise(weight: Tensor, spec: TrellisSpec) -> Tensor:
    """[N, 1]: the squared error that a weight of each row can expect."""
    return weight.square().mean(1, keepdim=True) * DISTORTIONS[spec.bits]
