"""Random weights that take next to no memory or time, so that a model of any size can be traced and checked.

They are large enough that attention is sharp, and so a wrong position, scale or soft cap shows.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from nybble.kernels.operands import PackedExperts
from nybble.kernels.reference.backend import ReferenceBackend
from nybble.models.wrapped.config import CannotRunError
from nybble.models.wrapped.skeleton import Run, is_experts, is_linear, is_transposed

MAX_VALUES = 2**24  # of a tensor that stays unpacked
GAIN = 1.5


class StandIns:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._tensors: dict[tuple, Tensor] = {}
        self.of = cache(self._make)

    def tensor(self, name: str, like: Tensor) -> Tensor:
        """Those of one name and shape share their values."""
        key = name, like.shape, like.dtype
        if key not in self._tensors:
            self._tensors[key] = self._values(name, like)
        return self._tensors[key]

    def _values(self, name: str, like: Tensor) -> Tensor:
        if not like.is_floating_point() or like.numel() > MAX_VALUES:
            return torch.zeros((), dtype=like.dtype).expand(like.shape)
        if like.ndim > 1:
            return self.normal(*like.shape) * like.shape[-1] ** -0.5
        values = torch.rand(like.shape, generator=self._generator) + 1
        if "bias" in name or "lambda" in name:  # differential attention takes exp of the latter's dot products
            return values - 1.5
        return values / 2 if like.numel() == 1 else values  # a scalar may multiply the stream in every layer

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _make(self, module: Any) -> Run:
        if is_experts(module):
            return _mix_experts
        height, width = matrix_shape(module)
        if max(height, width) > MAX_VALUES:
            raise CannotRunError(f"it has a matrix of {height:,} by {width:,}, and nybble takes up to {MAX_VALUES:,}")
        if is_linear(module):
            columns = torch.randint(width, (height,), generator=self._generator)
            gains, down, up = self.normal(height) * GAIN, self.normal(width) * width**-0.5, self.normal(height)
            return lambda x: x[..., columns] * gains + (x * down).sum(-1, keepdim=True) * up
        rates, phases = self.normal(2, width)
        return lambda token_ids: (torch.arange(height)[token_ids.long(), None] * rates + phases).sin()


def _mix_experts(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Whichever experts were chosen, so that a near tie changes nothing."""
    return hidden_states.roll(1, -1) * top_k_weights.sum(-1, keepdim=True)


def matrix_shape(module: nn.Module) -> tuple[int, int]:
    """Outputs and inputs, or an embedding's rows and width."""
    height, width = module.weight.shape  # type: ignore[misc]
    return (width, height) if is_transposed(module) else (height, width)


def poison(like: Tensor, dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
    """For a weight that has moved to our tree. Code may ask for its shape, type and device, and for no value."""
    if not like.is_floating_point():
        return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(like.shape)


class StandInBackend(ReferenceBackend):
    """A weight is the stand-ins of a linear layer's parts."""

    def linear(self, x: Tensor, weight: Sequence[Run], out: Tensor | None = None) -> Tensor:  # type: ignore[override]
        result = torch.cat([part(x) for part in weight], -1)
        return result if out is None else out.copy_(result)

    def embed(self, token_ids: Tensor, weight: Sequence[Run]) -> Tensor:  # type: ignore[override]
        return self.linear(token_ids, weight)

    def moe(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts) -> Tensor:
        return _mix_experts(x, chosen, shares)
