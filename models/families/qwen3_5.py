"""Qwen3.5: Gated DeltaNet layers, with gated attention in every fourth. Its MoE has a shared expert too."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from nybble.kernels.backend import Batch
from nybble.kernels.operands import StateSpec
from nybble.models.checkpoint.gguf.architecture import DECAYS, Architecture, Change
from nybble.models.checkpoint.gguf.config import Config, every_nth_off, llama_like
from nybble.models.checkpoint.gguf.metadata import MAX_SMALL_SIZE, Metadata
from nybble.models.config import SIZES, ConfigKeys, ModelConfig
from nybble.models.families.qwen3 import gguf_experts
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, DecoderLayer, rms_norm
from nybble.models.layers.delta_net import GatedDeltaNet
from nybble.models.layers.elementwise import SIGMOID, Activate, Add
from nybble.models.layers.linear import Gate, Linear
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.moe import Experts, SparseMoe
from nybble.models.layers.residual import Residual


class GatedAttention(Attention):
    """q_proj also makes a gate for each head's result."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        bias = config.hf.attention_bias
        super().__init__(config, index, qkv_bias=bias, output_bias=bias, qk_norm=True)
        parts = [("q_proj", 2 * self.q_size), ("k_proj", self.kv_size), ("v_proj", self.kv_size)]
        self.qkv_proj = Linear(config.hidden_size, parts, bias)
        self.qkv_proj.row_order = partial(_gates_first, config.num_heads, self.head_dim)
        self.output_gate = Activate(SIGMOID)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        projected = self.qkv_proj(x)
        gates, qkv = projected[..., : self.q_size], projected[..., self.q_size :]
        return self.o_proj(self.output_gate(gates, self.attend(qkv, batch)))


def _gates_first(num_heads: int, head_dim: int) -> Tensor:
    """A checkpoint has each head's query and then its gate."""
    queries, gates = torch.arange(2 * num_heads * head_dim).view(num_heads, 2, head_dim).unbind(1)
    return torch.cat([gates, queries]).flatten()


def state_spec(config: ModelConfig) -> StateSpec:
    hf = config.hf
    return StateSpec(
        hf.linear_num_key_heads,
        hf.linear_num_value_heads,
        hf.linear_key_head_dim,
        hf.linear_value_head_dim,
        hf.linear_conv_kernel_dim,
    )


class LinearAttentionLayer(nn.Module):
    def __init__(self, config: ModelConfig, linear_attn: GatedDeltaNet, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(config)
        self.linear_attn = linear_attn
        self.post_attention_layernorm = rms_norm(config)
        self.mlp = mlp

    def forward(self, x: Residual, batch: Batch) -> Residual:
        x = x + self.linear_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class SharedExpertMoe(SparseMoe):
    def __init__(self, config: ModelConfig, normalize: bool = True) -> None:
        hf = config.hf
        top_k, size = hf.num_experts_per_tok, hf.moe_intermediate_size
        super().__init__(config, Experts(config, hf.num_experts, top_k, size, normalize=normalize))
        self.shared_expert = GatedMlp(config, size=hf.shared_expert_intermediate_size)
        self.shared_expert_gate = Gate(config.hidden_size, 1)
        self.sigmoid, self.add = Activate(SIGMOID), Add()

    def forward(self, x: Tensor) -> Tensor:
        shared = self.sigmoid(self.shared_expert_gate(x), self.shared_expert(x))
        return self.add(super().forward(x), shared)


GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj": "attn_qkv_gate",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_gates": "ssm_beta_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": ("ssm_dt.bias", "ssm_dt"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
GGUF_DECAYS = {"linear_attn.A_log": DECAYS}


def _gguf_config(metadata: Metadata) -> Config:
    period = metadata.size("full_attention_interval", 4)
    is_recurrent = every_nth_off(metadata, "attention.recurrent_layers", period)
    key_heads = metadata.size("ssm.group_count", limit=MAX_SMALL_SIZE)
    value_heads = metadata.size("ssm.time_step_rank", limit=MAX_SMALL_SIZE)
    num_values = metadata.size("ssm.inner_size", limit=value_heads * MAX_SMALL_SIZE)
    if value_heads % key_heads or num_values % value_heads:
        raise metadata.invalid("ssm.time_step_rank", "must be a multiple of ssm.group_count, and divide ssm.inner_size")
    return llama_like(metadata, partial_rope=True) | {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in is_recurrent],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.size("ssm.state_size", limit=MAX_SMALL_SIZE),
        "linear_value_head_dim": num_values // value_heads,
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel", limit=MAX_SMALL_SIZE),
    }


def gguf_moe_config(metadata: Metadata) -> Config:
    experts = gguf_experts(metadata)
    shared_size = metadata.size("expert_shared_feed_forward_length", experts["moe_intermediate_size"])
    return _gguf_config(metadata) | experts | {"shared_expert_intermediate_size": shared_size}


def _gguf_changes(config: ModelConfig) -> dict[str, Change]:
    """The value heads of one key head are neighbours here. A file has the first of each, then the second, and so on."""
    hf = config.hf
    key_heads, value_heads, value_dim = hf.linear_num_key_heads, hf.linear_num_value_heads, hf.linear_value_head_dim
    if key_heads in (1, value_heads):
        return GGUF_DECAYS
    heads = torch.arange(value_heads).view(-1, key_heads).T.flatten()
    values = torch.arange(value_heads * value_dim).view(value_heads, -1)[heads].flatten()
    queries_and_keys = torch.arange(2 * key_heads * hf.linear_key_head_dim)
    channels = torch.cat([queries_and_keys, len(queries_and_keys) + values])
    return {
        "linear_attn.in_proj_qkv": Change(rows=channels),
        "linear_attn.conv1d.weight": Change(rows=channels),
        "linear_attn.in_proj_z": Change(rows=values),
        "linear_attn.out_proj": Change(columns=values),
        "linear_attn.A_log": replace(DECAYS, rows=heads),
        **{f"linear_attn.{name}": Change(rows=heads) for name in ("in_proj_b", "in_proj_a", "dt_bias")},
    }


class Qwen35(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    config_keys = ConfigKeys(norm_offset=1.0, positions="partial rope")
    gguf = Architecture(("qwen35",), _gguf_config, GGUF_NAMES, _gguf_changes)

    def make_layer(self, index: int) -> nn.Module:
        if self.config.hf.layer_types[index] == "linear_attention":
            return LinearAttentionLayer(self.config, self.make_linear_attention(), self.make_mlp(index))
        return DecoderLayer(self.config, GatedAttention(self.config, index), self.make_mlp(index))

    def make_mtp_layers(self) -> list[nn.Module]:
        return [DecoderLayer(self.config, GatedAttention(self.config, 0), self.make_mlp(0))]

    def make_linear_attention(self) -> GatedDeltaNet:
        return GatedDeltaNet(self.config, state_spec(self.config))

    def make_mlp(self, index: int) -> nn.Module:
        return GatedMlp(self.config)


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe_text",)
    config_keys = replace(Qwen35.config_keys, sizes=tuple(key for key in SIZES if key != "intermediate_size"))
    gguf = Architecture(("qwen35moe",), gguf_moe_config, GGUF_NAMES, _gguf_changes)

    def make_mlp(self, index: int) -> nn.Module:
        return SharedExpertMoe(self.config)
