"""A tiny model of each family, with every feature on that a GGUF file can record."""

from tests.models import configs
from tests.models.configs import (
    EXPERTS,
    GEMMA3,
    GEMMA4,
    KINDS,
    MINISTRAL3_ROPE,
    MUSE,
    QWEN3_NEXT,
    QWEN35,
    QWEN35_MOE,
    SECTIONS,
    VARIANTS,
)
from tests.tiny import write_tiny

BIASES = {"attention_bias": True, "mlp_bias": True}
ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "beta_fast": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 7.0, 8.0],
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.5}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 12}
CASES = {
    "llama": ("llama", BIASES | {"rope_parameters": LLAMA3 | ORIGINAL}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"head_dim": 24, "sliding_window": None}),
    "ministral": ("ministral", {"head_dim": 24, "sliding_window": 256, "layer_types": KINDS}),
    "ministral3": ("ministral3", {"head_dim": 24, "rope_parameters": MINISTRAL3_ROPE | {"beta_fast": 4.0}}),
    "muse-glimmer": ("muse_glimmer_text", MUSE | {"post_norm_eps": 1e-8}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.5, "truncate": False}}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe_text", EXPERTS | SECTIONS | {"moe_intermediate_size": 48}),
    "qwen3-next": ("qwen3_next", QWEN3_NEXT | {"norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", QWEN35 | {"linear_num_value_heads": 6}),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN35_MOE | {"shared_expert_intermediate_size": 48}),
    "gemma3": ("gemma3_text", GEMMA3 | {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 24}),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-plain": VARIANTS["gemma4-plain"],
    "gemma4-unified": VARIANTS["gemma4-unified"],
    "phi3": ("phi3", {"sliding_window": 20, **ORIGINAL, "rope_parameters": LONGROPE}),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"layer_types": KINDS, "rope_parameters": YARN | {"truncate": False}}),
    "granite": ("granite", GRANITE | BIASES | {"tie_word_embeddings": True}),
    "lfm2": VARIANTS["lfm2"],
    "lfm2-moe": ("lfm2_moe", configs.LFM2_MOE),
    "lfm3": ("lfm3", configs.LFM3),
    "nemotron-h": ("nemotron_h", configs.NEMOTRON_MOE | configs.GROUPS | {"moe_latent_size": 32}),
    "nemotron-h-dense": VARIANTS["nemotron-h-dense"],
    "deepseek-v3": ("deepseek_v3", configs.DEEPSEEK),
    "glm4-moe-lite": ("glm4_moe_lite", configs.GLM | {"first_k_dense_replace": 1}),
    "gpt2": ("gpt2", {"n_ctx": 256, "tie_word_embeddings": True}),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # a row is one super-block


def write_case(folder, name, **changes):
    family, config = CASES[name]
    return write_tiny(folder, family, **config | changes)
