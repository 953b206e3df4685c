"""Sampling noise as a pure function of the seed, the sample and the position.

So a seeded answer is the same in any batch and after any preemption, and a draft model can share the noise.
"""

from collections.abc import Sequence
from hashlib import shake_128
from typing import NamedTuple

import numpy
import torch
from torch import Tensor


class Place(NamedTuple):
    seed: int
    sample: int
    position: int


def exponential_noise(places: Sequence[Place], attempt: int, count: int, device: torch.device) -> Tensor:
    """[places, count], each exponentially distributed, above zero and finite."""
    data = b"".join([shake_128(b"%x %x %x %x" % (*place, attempt)).digest(4 * count) for place in places])
    # The least noise wins, and floats are densest near zero, so even a very unlikely token gets its fair chance.
    uniform = (numpy.frombuffer(data, "<u4").reshape(len(places), count) + 0.5) * -(2.0**-32)
    return torch.from_numpy((-numpy.log1p(uniform)).astype(numpy.float32)).to(device)
