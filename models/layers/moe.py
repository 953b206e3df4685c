"""Mixture of experts (MoE)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.operands import Activation, PackedExperts, Routing
from nybble.models.config import ModelConfig
from nybble.models.layers.elementwise import Add
from nybble.models.layers.linear import Linear, Router
from nybble.models.layers.op import Op, parameter


class ExpertsLinear(Linear):
    """The same projections of every expert. It only holds their weights, which `Experts` runs."""

    def __init__(
        self, in_features: int, out_features: int | Sequence[tuple[str, int]], bias: bool, num_experts: int, top_k: int
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.num_experts, self.top_k, self.output_width = num_experts, top_k, top_k * self.out_features


class Experts(Op):
    """MLPs. A chosen one's share is its softmax over the chosen scores, or without `normalize` over all."""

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
        is_gated: bool = True,
        width: int | None = None,
    ) -> None:
        """Without a gate, `gate_up_proj` is only the up projection. `width` is the input's, if not the model's."""
        super().__init__()
        if not all(type(count) is int for count in (top_k, num_experts, size)) or not 0 < top_k <= num_experts:
            raise CheckpointError(
                f"config.json has each token choose {top_k} of {num_experts} experts, of size {size}. "
                "Restore the one that came with the weights."
            )
        self.num_experts, self.routing = num_experts, Routing(top_k, normalize)
        self.activation, self.is_gated = activation or config.activation, is_gated
        self.output_width = width = width or config.hidden_size
        parts = [("gate_proj", size), ("up_proj", size)]
        self.gate_up_proj = ExpertsLinear(width, parts if is_gated else size, bias, num_experts, top_k)
        self.down_proj = ExpertsLinear(size, width, bias, num_experts, top_k)

    def routed_by_sigmoid(self, num_groups: int = 1, top_groups: int = 1, eps: float = 1e-20) -> "Experts":
        """Each share is its score's sigmoid, and only the best groups of experts are chosen from."""
        count, top_k = self.num_experts, self.routing.top_k
        if num_groups == top_groups or top_k == count:  # no expert is ruled out
            num_groups = top_groups = 1
        elif not 0 < top_groups < num_groups < count or count % num_groups or top_k * num_groups > top_groups * count:
            raise CheckpointError(
                f"config.json has each token choose {top_k} of {count} experts, within {top_groups} (topk_group) of "
                f"{num_groups} equal groups (n_group). Restore the one that came with the weights."
            )
        self.routing = self.routing._replace(is_sigmoid=True, num_groups=num_groups, top_groups=top_groups, eps=eps)
        return self

    def stored_interleaved(self) -> "Experts":
        """As in gpt-oss: a fused matrix alternates gate and up, and an unquantized stack is transposed."""
        num_rows = self.gate_up_proj.out_features
        self.gate_up_proj.row_order = lambda: torch.arange(num_rows).view(-1, 2).T.flatten()
        self.gate_up_proj.is_transposed = self.down_proj.is_transposed = True
        return self

    def forward(self, x: Tensor, scores: Tensor, scales: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """See `Routing` for the last two."""
        gate_up = tuple(weight for _, weight in self.gate_up_proj.weights)
        experts = PackedExperts(gate_up, self.down_proj.weight, self.activation, self.is_gated)
        chosen, shares = self.backend.route(scores, self.routing._replace(scales=scales, bias=bias))
        return self.backend.moe(x, chosen, shares, experts)


class SparseMoe(nn.Module):
    def __init__(self, config: ModelConfig, experts: Experts, router_bias: bool = False) -> None:
        super().__init__()
        self.gate = Router(config.hidden_size, experts.num_experts, router_bias)
        self.experts = experts

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


class GroupedMoe(SparseMoe):
    """DeepSeek-V3's: a sigmoid router with groups and a bias that only steers the choice, and shared experts."""

    def __init__(self, config: ModelConfig, experts: Experts, shared_experts: nn.Module) -> None:
        hf = config.hf
        super().__init__(config, experts.routed_by_sigmoid(hf.n_group or 1, hf.topk_group or 1))
        self.gate.e_score_correction_bias = parameter(experts.num_experts)
        self.scales = parameter(experts.num_experts, fill=float(hf.routed_scaling_factor))
        self.shared_experts = shared_experts
        self.add = Add()

    def forward(self, x: Tensor) -> Tensor:
        return self.add(self.routed(x, self.gate(x)), self.shared_experts(x))

    def routed(self, x: Tensor, scores: Tensor) -> Tensor:
        return self.experts(x, scores, self.scales, self.gate.e_score_correction_bias)
