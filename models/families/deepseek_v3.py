"""DeepSeek-V3 and R1, and what shares their shape, such as Moonlight: MLA, and an MoE in all but the first layers."""

from typing import Any, ClassVar

from torch import nn

from nybble.errors import CheckpointError
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config, expert_groups, outline, rope_parameters, sigmoid_experts
from nybble.models.checkpoint.gguf.metadata import MAX_SMALL_SIZE, Metadata
from nybble.models.config import ConfigKeys, ModelConfig
from nybble.models.layers.decoder import CausalLM, DecoderLayer
from nybble.models.layers.mla import LatentAttention
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.moe import Experts, GroupedMoe

ROUTER_SETTINGS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # transformers takes these for granted


def _make_moe(config: ModelConfig) -> GroupedMoe:
    hf, size = config.hf, config.hf.moe_intermediate_size
    for key, usual in ROUTER_SETTINGS.items():
        if (stated := getattr(hf, key, usual)) != usual:
            raise CheckpointError(
                f"config.json has the {key} {stated!r}, and nybble runs {config.family} models only with {usual}. "
                "Use another model, or restore the config.json that came with the weights."
            )
    experts = Experts(config, hf.n_routed_experts, hf.num_experts_per_tok, size, normalize=bool(hf.norm_topk_prob))
    return GroupedMoe(config, experts, GatedMlp(config, size=size * hf.n_shared_experts))


def _respell(settings: dict[str, Any]) -> dict[str, Any]:
    """In MLA each head has its own key and value, whatever num_key_value_heads says."""
    if "num_attention_heads" not in settings:  # a text_config may leave both to their defaults
        return settings
    return settings | {"num_key_value_heads": settings["num_attention_heads"]}


GGUF_NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",  # in files from before April 2025
    "self_attn.kv_b_proj.keys": "attn_k_b",
    "self_attn.kv_b_proj.values": "attn_v_b",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}


def gguf_config(metadata: Metadata) -> Config:
    config = outline(metadata) | _gguf_attention(metadata)
    num_dense = metadata.size("leading_dense_block_count", 0)
    if num_dense < metadata.num_layers:
        if not metadata.has_tensor("exp_probs_b.bias"):
            raise metadata.unsupported("expert_gating_func", "is a softmax with no bias, as in DeepSeek-V2")
        config |= sigmoid_experts(metadata) | expert_groups(metadata)
        config["n_shared_experts"] = metadata.size("expert_shared_count", limit=MAX_SMALL_SIZE)
    else:
        metadata.pass_over("expert_")
    return config | {
        "first_k_dense_replace": num_dense,
        "intermediate_size": metadata.size("feed_forward_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
    }


def _gguf_attention(metadata: Metadata) -> Config:
    """Beside the sizes of the model's heads, a file may have those of the one head that is cached."""
    metadata.sizes("attention.head_count_kv", 0)
    key_dim, value_dim = (
        metadata.size(f"attention.{part}_length_mla", metadata.size(f"attention.{part}_length"), MAX_SMALL_SIZE)
        for part in ("key", "value")
    )
    rope_dim = metadata.size("rope.dimension_count", limit=key_dim - 1)
    # The converter stores a tenth of mscale_all_dim. It drops mscale, which the published models have equal to that.
    multiplier = metadata.number("rope.scaling.yarn_log_multiplier", 0)
    metadata.assume({"rope.scaling.mscale": multiplier or None})
    rope = rope_parameters(metadata, rope_dim)
    if rope["rope_type"] == "yarn" and multiplier:
        rope["mscale_all_dim"] = 10 * multiplier
    return {
        "q_lora_rank": metadata.size("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": metadata.size("attention.kv_lora_rank", limit=MAX_SMALL_SIZE),
        "qk_nope_head_dim": key_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_dim,
        "rope_parameters": rope,
    }


class DeepseekV3(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3",)
    config_keys = ConfigKeys(
        other_sizes=(
            *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
            "n_shared_experts",
        ),
        ignored=("head_dim",),  # it follows from qk_rope_head_dim
        respell=_respell,
    )
    gguf = Architecture(("deepseek2",), gguf_config, GGUF_NAMES)

    def make_layer(self, index: int) -> nn.Module:
        config = self.config
        mlp = _make_moe(config) if self.has_experts(index) else GatedMlp(config)
        return DecoderLayer(config, LatentAttention(config, index), mlp)

    def make_mtp_layers(self) -> list[nn.Module]:
        return [self.make_layer(self.config.num_layers - 1)]

    def has_experts(self, index: int) -> bool:
        return index >= (self.config.hf.first_k_dense_replace or 0)
