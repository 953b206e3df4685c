"""Calibration's matmuls, which are most of its time and need little precision."""

from typing import Any

import torch
from torch import Tensor

from nybble.kernels.cpu import matmul_int16

MIN_INT16_SIZE = 128  # in every dimension, or converting the operands costs more than it saves
MIN_BAND = 192  # rows of a symmetric product that torch makes at once
MAX_BANDS = 8


def matmul_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it: about four times as fast, with errors far below a 4-bit step."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def quick_matmul(left: Tensor, right: Tensor) -> Tensor:
    """[..., K] by [K, N]. Relative to the vectors' lengths it is at least as precise as bfloat16."""
    rows = left.flatten(0, -2)
    if not (_suits_int16(rows) and _suits_int16(right)):
        return left @ right
    return _Int16Matmul.apply(rows, right).unflatten(0, left.shape[:-1])


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """left^T @ right over all tokens, as float32.

    A bfloat16 matmul rounds its result. Over a CPU's many small batches that averages out to less than the damping.
    A GPU has few batches and wider layers, and is quick enough in float32.
    """
    dtype = dtype if left.is_cpu else torch.float32
    return quick_matmul(left.flatten(0, -2).to(dtype).T, right.flatten(0, -2).to(dtype)).float()


class SecondMoment:
    """x^T @ x, summed over batches. It is symmetric, so little more than its lower triangle is computed."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._lower = dtype, torch.zeros(0, 0)

    def add(self, x: Tensor) -> None:
        x, width = x.flatten(0, -2).to(self._dtype), x.shape[-1]
        if not len(self._lower):
            self._lower = torch.zeros(width, width, device=x.device)
        if _suits_int16(x):
            matmul_int16.add_lower_triangle(self._lower, x)
            return
        band = max(MIN_BAND, -(-width // MAX_BANDS))
        for start in range(0, width, band):
            stop = start + band
            self._lower[start:stop, :stop] += product(x[:, start:stop], x[:, :stop], self._dtype)

    def total(self) -> Tensor:
        """Hands over the sum's memory, and starts again."""
        lower, self._lower = self._lower, torch.zeros(0, 0)
        return lower.tril_().add_(lower.tril(-1).T)


class _Int16Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left if ctx.needs_input_grad[1] else None, right)
        return matmul_int16.matmul(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        to_left = matmul_int16.matmul(gradient, right.T) if ctx.needs_input_grad[0] else None
        return to_left, None if left is None else matmul_int16.matmul(gradient.T, left).T


def _suits_int16(matrix: Tensor) -> bool:
    """With AVX-512, torch's floats are as fast."""
    is_large = matrix.is_cpu and matrix.dtype == torch.float32 and min(matrix.shape) >= MIN_INT16_SIZE
    return is_large and torch.backends.cpu.get_cpu_capability() == "AVX2" and matmul_int16.is_available()
