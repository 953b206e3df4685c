"""Qwen3.5: gated delta-net layers, with gated attention in every fourth. Its mixture has a shared expert too."""

from torch import Tensor

from nybble.kernels.operands import StateSpec
from nybble.models.attention import SIGMOID, Attention, LayerSpec
from nybble.models.config import ModelConfig
from nybble.models.decoder import Decoder
from nybble.models.delta_net import DeltaNet
from nybble.models.layers import GatedMlp, Mlp
from nybble.models.loader import Loader
from nybble.models.mixture import Mixture, MixtureSpec


class Qwen35(Decoder):
    GAIN_OFFSET = 1.0

    def layer_spec(self, index: int) -> LayerSpec:
        bias = self.config.extra.attention_bias
        return LayerSpec(qkv_bias=bias, output_bias=bias, head_norm=True, output_gate=True)

    def attention(self, layer_name: str, index: int) -> Attention | DeltaNet:
        extra = self.config.extra
        if extra.layer_types[index] != "linear_attention":
            return super().attention(layer_name, index)
        spec = StateSpec(
            extra.linear_num_key_heads,
            extra.linear_num_value_heads,
            extra.linear_key_head_dim,
            extra.linear_value_head_dim,
            extra.linear_conv_kernel_dim,
        )
        return DeltaNet(self.loader, f"{layer_name}.linear_attn", self.config, spec)


class Qwen35Moe(Qwen35):
    def mlp(self, layer_name: str, index: int) -> Mlp:
        return MixtureWithSharedExpert(self.loader, f"{layer_name}.mlp", self.config)


class MixtureWithSharedExpert:
    first_weight = None

    def __init__(self, loader: Loader, name: str, config: ModelConfig) -> None:
        self.backend, extra = loader.backend, config.extra
        spec = MixtureSpec(extra.num_experts, extra.num_experts_per_tok, extra.moe_intermediate_size)
        self.experts = Mixture(loader, f"{name}.gate", f"{name}.experts", config, spec)
        self.shared = GatedMlp(loader, f"{name}.shared_expert", config, size=extra.shared_expert_intermediate_size)
        self.shared_gate = loader.linear(f"{name}.shared_expert_gate", 1, config.hidden_size, False, converts=False)

    def __call__(self, x: Tensor) -> Tensor:
        shared = self.backend.activate(self.shared_gate.project(x), self.shared(x), SIGMOID)
        return self.backend.add(self.experts(x), shared)
