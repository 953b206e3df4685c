"""GGUF architectures that have no native family, and the config and names that they had in transformers."""

from nybble.models.checkpoint.gguf.architecture import Architecture, interleaved_rope
from nybble.models.checkpoint.gguf.config import (
    Config,
    expert_groups,
    experts,
    llama_like,
    sigmoid_experts,
    two_ropes,
    windows,
)
from nybble.models.checkpoint.gguf.metadata import MAX_SMALL_SIZE, Metadata
from nybble.models.families import deepseek_v3, gemma3, granite

GEMMA2_27B_LAYERS = 46
POST_NORMS = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
GLM4_NAMES = {
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
    "mlp.gate_up_proj": "ffn_up",
}
SHARED_EXPERT_NAMES = {
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
GRANITE_MOE_NAMES = {
    "block_sparse_moe.router": "ffn_gate_inp",
    **{f"block_sparse_moe.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate_up", "gate", "up", "down")},
}


def _gemma2(metadata: Metadata) -> Config:
    """What a file leaves out is as llama.cpp has it."""
    metadata.assume({"attention.sliding_window": 4096})
    config = llama_like(metadata)
    is_27b = metadata.num_layers == GEMMA2_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {
        **windows(metadata, 2),
        "model_type": "gemma2",
        "query_pre_attn_scalar": max(scalar, 1),
        "attn_logit_softcapping": metadata.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30.0),
    }


def _olmo2(metadata: Metadata) -> Config:
    """Olmo 3 is the same with windows, whose layers have no rope scaling."""
    config, layers = llama_like(metadata), windows(metadata, 4)
    if "sliding_attention" not in layers["layer_types"]:
        return config | {"model_type": "olmo2"}
    metadata.assume({"rope.freq_base_swa": config["rope_parameters"]["rope_theta"]})
    return config | layers | {"model_type": "olmo3", "rope_parameters": two_ropes(metadata, config["rope_parameters"])}


def _qwen2_moe(metadata: Metadata) -> Config:
    count, top_k, size = experts(metadata)
    config = llama_like(metadata)
    shared_size = metadata.size("expert_shared_feed_forward_length", config["intermediate_size"])
    return config | {
        "model_type": "qwen2_moe",
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
        "shared_expert_intermediate_size": shared_size,
        "qkv_bias": _has_qkv_bias(metadata),
    }


def _glm4(metadata: Metadata) -> Config:
    if f"{metadata.architecture}.rope.dimension_sections" in metadata.store.header.metadata:
        raise metadata.unsupported("rope.dimension_sections", "is set, as in a vision model")
    return llama_like(metadata, partial_rope=True) | {"model_type": "glm4", "attention_bias": _has_qkv_bias(metadata)}


def _glm4_moe(metadata: Metadata) -> Config:
    config = sigmoid_experts(metadata) | expert_groups(metadata) | _glm4(metadata)
    return config | {
        "model_type": "glm4_moe",
        "first_k_dense_replace": metadata.size("leading_dense_block_count", 0),
        "n_shared_experts": metadata.size("expert_shared_count", limit=MAX_SMALL_SIZE),
        "use_qk_norm": metadata.has_tensor("attn_q_norm.weight"),
    }


def _granite_moe(metadata: Metadata) -> Config:
    count, top_k, _ = experts(metadata)
    moe = {"model_type": "granitemoe", "num_local_experts": count, "num_experts_per_tok": top_k}
    return granite.Granite.gguf.config(metadata) | moe


def _has_qkv_bias(metadata: Metadata) -> bool:
    return metadata.has_tensor("attn_q.bias") or metadata.has_tensor("attn_qkv.bias")


WRAPPED_ARCHITECTURES = {
    architecture.names[0]: architecture
    for architecture in (
        Architecture(("gemma2",), _gemma2, gemma3.GGUF_NAMES),
        Architecture(("olmo2",), _olmo2, POST_NORMS),
        Architecture(("qwen2moe",), _qwen2_moe, SHARED_EXPERT_NAMES),
        Architecture(("glm4",), _glm4, GLM4_NAMES),
        Architecture(("glm4moe",), _glm4_moe, deepseek_v3.GGUF_NAMES | POST_NORMS),
        Architecture(("granitemoe",), _granite_moe, GRANITE_MOE_NAMES, interleaved_rope),
    )
}
