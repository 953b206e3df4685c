"""LFM2 with an MoE in all but its first layers. Its router takes sigmoids, and a bias that only steers the choice."""

from torch import Tensor, nn

from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config, sigmoid_experts
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.checkpoint.names import MIXTRAL_NAMES
from nybble.models.config import ModelConfig
from nybble.models.families import lfm2
from nybble.models.layers.moe import Experts, SparseMoe
from nybble.models.layers.op import parameter


class Lfm2SparseMoe(SparseMoe):
    def __init__(self, config: ModelConfig) -> None:
        hf = config.hf
        count, top_k, size = hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size
        experts = Experts(config, count, top_k, size, normalize=hf.norm_topk_prob)
        super().__init__(config, experts.routed_by_sigmoid(eps=1e-6))
        self.scales = parameter(count, fill=float(hf.routed_scaling_factor))
        self.expert_bias = parameter(count) if hf.use_expert_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x), self.scales, self.expert_bias)


GGUF_NAMES = lfm2.GGUF_NAMES | {
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    **{f"feed_forward.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate_up", "gate", "up", "down")},
}


def _gguf_config(metadata: Metadata) -> Config:
    moe = sigmoid_experts(metadata, count_key="num_experts", normalizes=True)
    return lfm2.gguf_config(metadata) | {
        **moe,
        "num_dense_layers": metadata.size("leading_dense_block_count", 0),
        "use_expert_bias": metadata.has_tensor("exp_probs_b.bias"),
    }


class Lfm2Moe(lfm2.Lfm2):
    model_types = ("lfm2_moe",)
    expert_names = MIXTRAL_NAMES
    gguf = Architecture(("lfm2moe",), _gguf_config, GGUF_NAMES)

    def make_feed_forward(self, index: int) -> nn.Module:
        if index < self.config.hf.num_dense_layers:
            return lfm2.FeedForward(self.config, self.config.intermediate_size)
        return Lfm2SparseMoe(self.config)
