"""The calibration text's activations, in batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

Window = Sequence[int]  # tokens that attend to each other
# On a CPU a batch's temporaries should stay in the cache. A GPU wants fewer, larger launches.
BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
CPU = torch.device("cpu")

# What passes between layers for one batch: HIDDEN [windows, length, hidden] in float32, TOKEN_IDS, and what a layer
# leaves for later ones, such as Gemma 4's shared keys and values, under keys with a slash. Within a layer it also has
# the output of each part that is finished, under the part's name.
State = dict[str, Tensor]
HIDDEN = "hidden"
TOKEN_IDS = "token_ids"

T = TypeVar("T", Tensor, State)
U = TypeVar("U", Tensor, State)


def batch_windows(windows: Sequence[Window], device: torch.device) -> list[Tensor]:
    """[windows, length] tensors. Windows of one length go together, so nothing is padded."""
    by_length = defaultdict(list)
    for window in windows:
        by_length[len(window)].append(window)
    return [
        batch
        for length, alike in by_length.items()
        for batch in torch.tensor(alike).split(max(BATCH_TOKENS[device.type] // length, 1))
    ]


def to_device(batch: T, device: torch.device | str) -> T:
    if isinstance(batch, Tensor):
        return batch.to(device)
    return {key: tensor.to(device) for key, tensor in batch.items()}


@dataclass
class Stream(Generic[T]):
    """States, or tensors [windows, length, width]. They live in host memory, and visit the device one at a time."""

    batches: list[T] = field(default_factory=list)
    device: torch.device = CPU

    def __iter__(self) -> Iterator[T]:
        return (to_device(batch, self.device) for batch in self.batches)

    @property
    def batch_tokens(self) -> list[int]:
        return [tensor.shape[0] * tensor.shape[1] for tensor in self._tensors]

    def bundles(self) -> list[list[int]]:
        """The batches' indices, in runs of up to a full batch's tokens: a window of a rare length is a batch alone."""
        bundles: list[list[int]] = []
        room = 0
        for index, num_tokens in enumerate(self.batch_tokens):
            if num_tokens > room:
                bundles.append([])
                room = BATCH_TOKENS[self.device.type]
            bundles[-1].append(index)
            room -= num_tokens
        return bundles

    def every(self, stride: int) -> "Stream[T]":
        return Stream(self.batches[::stride], self.device)

    def map(self, function: Callable[[T], U]) -> "Stream[U]":
        return Stream([to_device(function(batch), "cpu") for batch in self], self.device)

    def advance(self, function: Callable[[T], T]) -> None:
        for index, batch in enumerate(self):
            self.batches[index] = to_device(function(batch), "cpu")

    def rows(self) -> Tensor:
        """[tokens, width], in host memory."""
        return torch.cat([tensor.flatten(0, 1) for tensor in self._tensors])

    def batches_of(self, rows: Tensor) -> "Stream[Tensor]":
        """The inverse of `rows`, for any width."""
        parts = zip(rows.split(self.batch_tokens), self._tensors, strict=True)
        return Stream([part.view(*tensor.shape[:2], -1) for part, tensor in parts], self.device)

    @property
    def _tensors(self) -> list[Tensor]:
        return [batch if isinstance(batch, Tensor) else batch[HIDDEN] for batch in self.batches]
