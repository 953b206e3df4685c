"""Mixture of experts (MoE)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.operands import Activation, PackedExperts, Routing
from nybble.models.config import ModelConfig
from nybble.models.layers.linear import Linear, Router
from nybble.models.layers.op import Op


class ExpertsLinear(Linear):
    """The same projections of every expert. It only holds their weights, which `Experts` runs."""

    def __init__(
        self, in_features: int, out_features: int | Sequence[tuple[str, int]], bias: bool, num_experts: int, top_k: int
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.num_experts, self.output_width = num_experts, top_k * self.out_features


class Experts(Op):
    """Gated MLPs. A chosen one's share is its softmax over the chosen scores, or without `normalize` over all."""

    takes_partials = False

    def __init__(
        self,
        config: ModelConfig,
        num_experts: int,
        top_k: int,
        size: int,
        *,
        normalize: bool = True,
        activation: Activation | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        if not all(type(count) is int for count in (top_k, num_experts, size)) or not 0 < top_k <= num_experts:
            raise CheckpointError(
                f"config.json has each token choose {top_k} of {num_experts} experts, of size {size}. "
                "Restore the one that came with the weights."
            )
        self.num_experts, self.top_k, self.normalize = num_experts, top_k, normalize
        self.activation, self.output_width = activation or config.activation, config.hidden_size
        parts = [("gate_proj", size), ("up_proj", size)]
        self.gate_up_proj = ExpertsLinear(config.hidden_size, parts, bias, num_experts, top_k)
        self.down_proj = ExpertsLinear(size, config.hidden_size, bias, num_experts, top_k)

    def stored_interleaved(self) -> "Experts":
        """As in gpt-oss: a fused matrix alternates gate and up, and an unquantized stack is transposed."""
        num_rows = self.gate_up_proj.out_features
        self.gate_up_proj.row_order = lambda: torch.arange(num_rows).view(-1, 2).T.flatten()
        self.gate_up_proj.is_transposed = self.down_proj.is_transposed = True
        return self

    def forward(self, x: Tensor, scores: Tensor, scales: Tensor | None = None) -> Tensor:
        gate_up = tuple(weight for _, weight in self.gate_up_proj.weights)
        chosen, shares = self.backend.route(scores, Routing(self.top_k, self.normalize, scales))
        return self.backend.moe(x, chosen, shares, PackedExperts(gate_up, self.down_proj.weight, self.activation))


class SparseMoe(nn.Module):
    def __init__(self, config: ModelConfig, experts: Experts, router_bias: bool = False) -> None:
        super().__init__()
        self.gate = Router(config.hidden_size, experts.num_experts, router_bias)
        self.experts = experts

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))
