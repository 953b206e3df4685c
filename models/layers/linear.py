"""Linear layers and embeddings. Loading gives each its weight, in a form that only the back end reads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.operands import Activation, Lora
from nybble.models.layers.op import Op


class Linear(Op):
    """One projection, or several of one input with their outputs side by side.

    Several are given as pairs of a name and a size. A checkpoint may hold them apart under those names, or fused.
    """

    takes_partials = False
    leaves_partials = False  # set by `models.link`, where every reader of its output can add them up
    # Set by `LoraSlots`, during a step that has adapters.
    lora: Lora | None = None
    lora_slots: Tensor

    def __init__(self, in_features: int, out_features: int | Sequence[tuple[str, int]], bias: bool = False) -> None:
        super().__init__()
        self.parts = () if isinstance(out_features, int) else tuple(out_features)
        self.in_features, self.has_bias = in_features, bias
        self.out_features = out_features if isinstance(out_features, int) else sum(size for _, size in self.parts)
        self.output_width = self.out_features
        self.row_order: Callable[[], Tensor] | None = None  # if the first stored matrix has its rows in another
        self.fused_order: Callable[[], Tensor] | None = None  # likewise of an adapter that has its parts as one
        self.is_transposed = False  # an unquantized checkpoint stores it as inputs by outputs
        self.weights: list[tuple[slice, Any]] = []  # with the outputs of each: one, unless the parts differ in type

    @property
    def weight(self) -> Any:
        """The packed weight, if there is only one."""
        return self.weights[0][1] if len(self.weights) == 1 else None

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self.leaves_partials:
            out = self.backend.project(x, self.weight)
        elif len(self.weights) == 1:
            out = self.backend.linear(x, self.weight, out)
        else:
            out = x.new_empty(len(x), self.out_features) if out is None else out
            for outputs, weight in self.weights:
                self.backend.linear(x, weight, out[:, outputs])
        return self.backend.add_lora(out, x, self.lora, self.lora_slots) if self.lora else out


class Gate(Linear):
    """A few outputs that steer a layer. It is small, and its errors would cost much."""


class Router(Gate):
    """Scores the experts, in float32."""

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return super().forward(x, x.new_empty(len(x), self.out_features, dtype=torch.float32))


class LMHead(Linear):
    def __init__(self, in_features: int, vocab_size: int, soft_cap: float | None = None) -> None:
        super().__init__(in_features, vocab_size)
        self.soft_cap = Activation("soft_cap", limit=float(soft_cap)) if soft_cap else None

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(len(x), self.out_features, dtype=torch.float32)
        super().forward(x, out)
        if self.soft_cap:
            self.backend.activate(out, None, self.soft_cap, in_place=True)
        return out


class Embedding(Linear):
    """Stored and packed like a linear layer, so that a tied head shares its weight."""

    lora_inputs: Tensor  # [tokens, rank]: each token's column of its adapter's A

    def __init__(self, num_embeddings: int, width: int) -> None:
        super().__init__(width, num_embeddings)
        self.output_width = width

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        rows = self.backend.embed(x, self.weight)
        return (
            self.backend.add_lora(rows, self.lora_inputs[: len(x)], self.lora, self.lora_slots) if self.lora else rows
        )


class PerLayerEmbedding(Embedding):
    """A row for every layer, side by side, and so a large share of a model's weights."""
