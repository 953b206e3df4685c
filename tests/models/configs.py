"""A tiny model of each family that differs from Llama in more than its attention, with all its features on."""

from tests.tiny import write_tiny

KINDS = ["sliding_attention", "full_attention"]
WINDOWS = {"sliding_window": 12, "layer_types": KINDS, "attention_bias": True}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
}
GEMMA = WINDOWS | {"head_dim": 24, "final_logit_softcapping": 3.0}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 40, "rope_parameters": GEMMA_ROPES, "tie_word_embeddings": True}
GEMMA4 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": KINDS * 2,
    "global_head_dim": 48,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 288,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
QWEN35_MOE = QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 32}
QWEN3_NEXT = QWEN35_MOE | {"linear_num_value_heads": 6, "linear_value_head_dim": 16, "norm_topk_prob": False}
QWEN4 = QWEN35 | {"hc_count": 3, "hc_lowrank": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN4 |= {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
QWEN4 |= {"indexer_budget": 256, "indexer_compress_ratio": 4}
QWEN4_EXP = QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 32, "output_gate_type": "sigmoid"}
MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
MINISTRAL3_ROPE |= {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}
MUSE = {
    "head_dim": 24,
    "sliding_window": 12,
    "qk_scale_factor": 1.7,
    "output_multiplier": 0.6,
    "final_logit_softcapping": 3.0,
    "post_norm_eps": 0.3,
}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}}
LFM2 = {"layer_types": ["conv", "full_attention"], "conv_L_cache": 4, "norm_eps": 0.01, "tie_word_embeddings": True}
LFM2_MOE = LFM2 | EXPERTS | {"num_dense_layers": 1}
LFM3 = LFM2 | {"num_hidden_layers": 3, "layer_types": ["conv", *KINDS], "sliding_window": 12, "head_dim": 32}
ROUTER = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
GROUPS = {"n_group": 4, "topk_group": 2}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "conv_kernel": 3}
NEMOTRON = MAMBA | {"head_dim": 32, "chunk_size": 16, "layer_norm_epsilon": 0.01, "num_hidden_layers": None}
NEMOTRON_MOE = NEMOTRON | ROUTER | {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 64}
MLA = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
MLA |= {"v_head_dim": 24}
MLA_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
MLA_YARN |= {"mscale": 0.7, "mscale_all_dim": 0.7}
DEEPSEEK = MLA | ROUTER | GROUPS | {"first_k_dense_replace": 1, "n_shared_experts": 2, "rope_parameters": MLA_YARN}
GLM = MLA | ROUTER | {"q_lora_rank": None}
# A line here has a family served and quantized by the tests: its model_type, and what its config adds to `write_tiny`.
CONFIGS = {
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.5,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "attention_bias": True, "norm_topk_prob": False}),
    "gpt-oss": (
        "gpt_oss",
        WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 7.0, "head_dim": 16},
    ),
    "qwen3.5": ("qwen3_5_text", QWEN35),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN35_MOE),
    "qwen3-next": ("qwen3_next", QWEN3_NEXT),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": MINISTRAL3_ROPE}),
    "muse-glimmer": ("muse_glimmer_text", MUSE),
    "lfm2-moe": ("lfm2_moe", LFM2_MOE | {"conv_bias": True, "routed_scaling_factor": 1.5}),
    "lfm3": ("lfm3", LFM3 | {"attention_bias": True}),
    "nemotron-h": (
        "nemotron_h",
        NEMOTRON_MOE
        | GROUPS
        | {"moe_latent_size": 32, "use_bias": True, "mlp_bias": True, "time_step_limit": [0.3, 2.0]},
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK | {"attention_bias": True, "rope_parameters": MLA_YARN | {"mscale": 1.3}}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80, "tie_word_embeddings": True}),
    "opt": ("opt", {"ffn_dim": 80, "tie_word_embeddings": True}),
}
VARIANTS = {
    "gemma4-plain": ("gemma4_text", GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}),
    "gemma4-unified": ("gemma4_unified_text", GEMMA | {"global_head_dim": 32, "attention_k_eq_v": True}),
    "qwen3-moe-window": (
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9},
    ),
    "qwen3.5-no-attention": (
        "qwen3_5_text",
        QWEN35 | {"layer_types": ["linear_attention"] * 2, "linear_conv_kernel_dim": 2},
    ),
    "qwen3-next-dense-layer": ("qwen3_next", QWEN3_NEXT | {"mlp_only_layers": [1], "norm_topk_prob": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe_text", EXPERTS | SECTIONS | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4-exp": ("qwen4_exp_text", QWEN4_EXP),
    "qwen4-moe": ("qwen4_moe_text", QWEN4_EXP | {"norm_topk_prob": False}),
    "ministral": ("ministral", {"head_dim": 24, "sliding_window": 12, "layer_types": KINDS}),
    "muse-glimmer-biases": ("muse_glimmer_text", MUSE | {"attention_bias": True, "layer_rope_theta": [0, 10000]}),
    "lfm2": ("lfm2", LFM2 | {"block_ffn_dim_multiplier": 1.3, "block_multiple_of": 64}),
    "lfm3-plain": ("lfm3", LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False}),
    "nemotron-h-dense": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*", "use_conv_bias": False}),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        GLM | {"attention_bias": True, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
    "opt-350m": ("opt", {"ffn_dim": 80, "do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "opt-bare": (
        "opt",
        {"ffn_dim": 80, "enable_bias": False, "layer_norm_elementwise_affine": False, "_remove_final_layer_norm": True},
    ),
}


def write_family(folder, name, **changes):
    family, config = (CONFIGS | VARIANTS)[name]
    return write_tiny(folder, family, **config | changes)
