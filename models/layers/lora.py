"""LoRA beside the weights. Each linear layer has slots for adapters, and each token of a step names one, or none."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nybble.kernels.layout import round_up
from nybble.kernels.memory import allocate, allocate_to_fill, pinned
from nybble.kernels.operands import Lora
from nybble.models.layers.linear import Embedding, Linear
from nybble.models.layers.op import Op

NO_SLOT = -1
ALIGNMENT = 64  # values, so that each matrix starts on a cache line
# Of each part of a linear layer: A as [rank, inputs] and B as [rank, the part's outputs], or None.
Parts = Sequence[tuple[Tensor, Tensor] | None]


def part_sizes(linear: Linear) -> list[int]:
    if isinstance(linear, Embedding):
        return [linear.in_features]
    return [size for _, size in linear.parts] or [linear.out_features]


def num_inputs(linear: Linear) -> int:
    """An embedding multiplies a token's one-hot vector."""
    return linear.out_features if isinstance(linear, Embedding) else linear.in_features


def values_per_rank(linears: Collection[Linear]) -> int:
    return sum(num_inputs(linear) + size for linear in linears for size in part_sizes(linear))


class LoraSlots:
    def __init__(
        self,
        model: nn.Module,
        linears: Collection[Linear],
        num_slots: int,
        max_rank: int,
        max_tokens: int,
        dtype: torch.dtype,
    ) -> None:
        """Once the model is loaded and linked. The only embedding among `linears` is that of the tokens."""
        [self.embedding] = [linear for linear in linears if isinstance(linear, Embedding)]
        self.num_slots, self._device = num_slots, self.embedding.backend.device
        self._loras = self._new_loras(linears, max_rank, dtype)
        # `add_lora` needs a layer's plain input, so the op before it must not reorder or quantize that.
        feeders = [op for op in model.modules() if isinstance(op, Op) and op.next_weight is not None]
        self._changes: dict[Op, dict[str, Any]] = {op: {"next_weight": None} for op in feeders}
        for linear, lora in self._loras.items():
            self._changes[linear] = {"lora": lora}
        # The embedding's A is looked up before the step, and the op passes that through an identity.
        lora = self._loras[self.embedding]
        lora.down.zero_()
        identity = torch.eye(max_rank, dtype=dtype, device=self._device).repeat(num_slots, 1, 1, 1)
        self._changes[self.embedding]["lora"] = lora._replace(down=identity)
        self.embedding.lora_inputs = lora.up.new_zeros(max_tokens, max_rank, dtype=self.embedding.backend.dtype)
        self._usual = {op: {name: getattr(op, name) for name in changed} for op, changed in self._changes.items()}

    def write(self, slot: int, parts_of: Mapping[Linear, Parts]) -> None:
        for linear, lora in self._loras.items():
            parts = parts_of.get(linear) or [None] * len(lora.part_ends)
            ranks = [len(part[0]) if part else 0 for part in parts]
            self._copy(lora.ranks[slot], torch.tensor(ranks))
            for index, (part, rank, end) in enumerate(zip(parts, ranks, lora.part_ends, strict=True)):
                if part:
                    down, up = part
                    self._copy(lora.down[slot, index, :rank], down)
                    self._copy(lora.up[slot, :rank, end - up.shape[1] : end], up)

    def look_up(self, token_ids: Tensor, slots: Tensor) -> None:
        """Before a step in which an adapter changes the embedding."""
        down = self._loras[self.embedding].down
        self.embedding.lora_inputs[: len(slots)] = down[slots, 0, :, token_ids]

    @contextmanager
    def applied(self, slots: Tensor, only: Linear | None = None) -> Iterator[None]:
        """Within it, the layers take a row for each of `slots`."""
        ops = [only] if only else self._changes
        for op in ops:
            vars(op).update(self._changes[op], lora_slots=slots)  # a module's own setattr would take milliseconds
        try:
            yield
        finally:
            for op in ops:
                vars(op).update(self._usual[op])

    def _new_loras(self, linears: Collection[Linear], max_rank: int, dtype: torch.dtype) -> dict[Linear, Lora]:
        shapes: list[tuple[int, ...]] = []
        for linear in linears:
            sizes = part_sizes(linear)
            shapes.append((self.num_slots, len(sizes), max_rank, num_inputs(linear)))
            shapes.append((self.num_slots, max_rank, sum(sizes)))
        matrices, loras = _allocate_together(shapes, dtype, self._device), {}
        for linear, down, up in zip(linears, matrices[::2], matrices[1::2], strict=True):
            ranks = torch.zeros(down.shape[:2], dtype=torch.int32, device=self._device)
            loras[linear] = Lora(down, up, ranks, tuple(accumulate(part_sizes(linear))))
        return loras

    def _copy(self, target: Tensor, values: Tensor) -> None:
        target.copy_(pinned(values.to(target.dtype), self._device), non_blocking=True)


def _allocate_together(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """A step reads them all, which on a host is quicker from huge pages. Each alone is too small to get one."""
    sizes = [round_up(math.prod(shape), ALIGNMENT) for shape in shapes]
    whole = allocate_to_fill((sum(sizes),), dtype) if device.type == "cpu" else allocate((sum(sizes),), dtype, device)
    return [part[: math.prod(shape)].view(shape) for part, shape in zip(whole.split(sizes), shapes, strict=True)]
