"""What crosses between the GPU and the host within a step.

A replay runs no Python but the host's own work, so that work finds all it needs here, at places that never change.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from nybble.kernels.backend import Batch
from nybble.kernels.memory import allocate_staging


class Border:
    def __init__(self, device: torch.device, max_tokens: int) -> None:
        self.device, self._max_tokens = device, max_tokens
        self._buffers: dict[Hashable, Tensor] = {}
        # Of the step that is under way. Its padding comes last, and the host does nothing for it.
        self.num_tokens = self.num_padded_tokens = 0
        self.batch: Batch | None = None  # for layers on the CPU, with no padding

    def buffer(self, name: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Pinned, and the same memory for every layer and step. `shape` has some rows for each token of this step."""
        rows_per_token = shape[0] // self.num_padded_tokens
        key = name, rows_per_token, shape[1:], dtype
        if key not in self._buffers:  # in an eager step: one comes before any capture
            self._buffers[key] = allocate_staging((rows_per_token * self._max_tokens, *shape[1:]), dtype, self.device)
        return self._buffers[key][: shape[0]]

    def to_host(self, name: Hashable, values: Tensor) -> Tensor:
        """The host may read it once it has waited for the stream."""
        return self.buffer(name, tuple(values.shape), values.dtype).copy_(values.contiguous(), non_blocking=True)

    def to_device(self, buffer: Tensor) -> Tensor:
        """The host may write it again once it has waited for the stream."""
        return torch.empty(buffer.shape, dtype=buffer.dtype, device=self.device).copy_(buffer, non_blocking=True)
