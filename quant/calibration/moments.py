"""Sums of outer products over the calibration text's tokens."""

import torch
from torch import Tensor

MIN_BAND = 192  # rows of a symmetric product that a CPU makes at once
MAX_BANDS = 8


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """left^T @ right over all tokens, as float32.

    A bfloat16 matmul rounds its result. Over a CPU's many small batches that averages out to less than the damping.
    A GPU has few batches and wider layers, and is quick enough in float32.
    """
    dtype = dtype if left.is_cpu else torch.float32
    return (left.flatten(0, -2).to(dtype).T @ right.flatten(0, -2).to(dtype)).float()


class SecondMoment:
    """x^T @ x, summed over batches. It is symmetric, so little more than its lower triangle is computed."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._lower = dtype, torch.zeros(0, 0)

    def add(self, x: Tensor) -> None:
        width = x.shape[-1]
        x, band = x.to(self._dtype), max(MIN_BAND, -(-width // MAX_BANDS))
        if not len(self._lower):
            self._lower = torch.zeros(width, width, device=x.device)
        for start in range(0, width, band):
            stop = start + band
            self._lower[start:stop, :stop] += product(x[..., start:stop], x[..., :stop], self._dtype)

    def total(self) -> Tensor:
        """Only once: it reuses the sum's memory."""
        return self._lower.tril_().add_(self._lower.tril(-1).T)
