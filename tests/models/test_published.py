"""Families from the keys and tensor names of their published checkpoints. A tower has only a few of its tensors."""

import warnings

import pytest
import torch

from nybble import LLM
from tests.models.published import published_logits, random_tensors, write_published
from tests.tiny import EXACT, VOCAB_SIZE, random_tokens, relative_error

PROMPT = random_tokens(40)
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
TOKENS = {"bos_token_id": 0, "eos_token_id": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
QWEN_TOKENS = {"bos_token_id": 151643, "eos_token_id": 151645}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
LAYERS = "layers.{0,1,2,3}"


def check(folder, expected=None):
    with warnings.catch_warnings(action="error", category=UserWarning):
        llm = LLM(folder, **EXACT, max_num_batched_tokens=23)
    assert relative_error(llm.logits(PROMPT), published_logits(folder, PROMPT) if expected is None else expected) < 1e-4


def attention(prefix, head_dim):
    return {
        f"{prefix}.self_attn.q_proj.weight": (4 * head_dim, 64),
        f"{prefix}.self_attn.{{k,v}}_proj.weight": (2 * head_dim, 64),
        f"{prefix}.self_attn.o_proj.weight": (64, 4 * head_dim),
    }


def mlp(prefix, size=96):
    return {f"{prefix}.{{gate,up}}_proj.weight": (size, 64), f"{prefix}.down_proj.weight": (64, size)}


def embedding_and_norms(model):
    return {
        f"{model}.embed_tokens.weight": (VOCAB_SIZE, 64),
        f"{model}.{LAYERS}.{{input,post_attention}}_layernorm.weight": (64,),
        f"{model}.norm.weight": (64,),
    }


def llama(model, head_dim=16):
    return embedding_and_norms(model) | attention(f"{model}.{LAYERS}", head_dim) | mlp(f"{model}.{LAYERS}.mlp")


HEAD = {"lm_head.weight": (VOCAB_SIZE, 64)}
MINISTRAL_8B = {
    **{"architectures": ["MistralForCausalLM"], "attention_dropout": 0.0, "bos_token_id": 1, "eos_token_id": 2},
    **{"head_dim": 128, "hidden_act": "silu", "hidden_size": 4096, "intermediate_size": 12288},
    "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "sliding_attention"] * 9,
    **{"max_position_embeddings": 32768, "num_attention_heads": 32, "num_hidden_layers": 36, "num_key_value_heads": 8},
    **{"rms_norm_eps": 1e-05, "rope_theta": 100000000.0, "sliding_window": 32768, "tie_word_embeddings": False},
    **{"torch_dtype": "bfloat16", "use_cache": True, "vocab_size": 131072},
}


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_ministral_8b(tmp_path, model_type):
    """It names Mistral's class. transformers takes either type for Ministral, since it has layer_types."""
    sizes = SIZES | {"head_dim": 24, "sliding_window": 12, "layer_types": MINISTRAL_8B["layer_types"][:4]}
    tensors = random_tensors(llama("model", 24) | HEAD)
    own_class = MINISTRAL_8B | {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    expected = published_logits(write_published(tmp_path / "oracle", own_class, sizes, tensors), PROMPT)
    check(write_published(tmp_path / "model", MINISTRAL_8B | {"model_type": model_type}, sizes, tensors), expected)


MINISTRAL_3_3B = {
    **{"architectures": ["Mistral3ForConditionalGeneration"], "dtype": "bfloat16", "image_token_index": 10},
    **{"model_type": "mistral3", "multimodal_projector_bias": False, "projector_hidden_act": "gelu"},
    **{"spatial_merge_size": 2, "vision_feature_layer": -1},
    "text_config": {
        **{"attention_dropout": 0.0, "head_dim": 128, "hidden_act": "silu", "hidden_size": 3072},
        **{"intermediate_size": 9216, "max_position_embeddings": 262144, "model_type": "ministral3"},
        **{"num_attention_heads": 32, "num_hidden_layers": 26, "num_key_value_heads": 8, "rms_norm_eps": 1e-05},
        "rope_parameters": {
            **{"beta_fast": 32.0, "beta_slow": 1.0, "factor": 16.0, "llama_4_scaling_beta": 0.1, "mscale": 1.0},
            **{"mscale_all_dim": 1.0, "original_max_position_embeddings": 16384, "rope_theta": 1000000.0},
            **{"rope_type": "yarn", "type": "yarn"},
        },
        **{"sliding_window": None, "tie_word_embeddings": True, "use_cache": True, "vocab_size": 131072},
    },
    "vision_config": {
        **{"model_type": "pixtral", "head_dim": 64, "hidden_size": 1024, "image_size": 1540, "patch_size": 14},
        **{"intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24},
    },
}
MINISTRAL_3_FP8 = {
    **{"activation_scheme": "static", "dequantize": False, "quant_method": "fp8", "weight_block_size": None},
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}


def test_ministral_3_in_fp8(tmp_path):
    """Each projection has one scale for its weights and one for its inputs, with no dimensions."""
    sizes = {
        "text_config": SIZES | {"head_dim": 32, "rope_parameters": {"original_max_position_embeddings": 16}},
        "vision_config": {"head_dim": 8, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
    }
    sizes["vision_config"] |= {"num_hidden_layers": 1, "image_size": 28}
    tower = {"vision_tower.ln_pre.weight": (16,), "multi_modal_projector.linear_2.weight": (64, 64)}
    stored = random_tensors(llama("language_model.model", 32) | tower)
    decoded = dict(stored)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        scale = (stored[name].abs().max() / 400).bfloat16()
        stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], stored[name.replace("weight", "activation_scale")] = scale, scale * 3
        decoded[name] = stored[name].float() * scale.float()
    check(original := write_published(tmp_path / "decoded", MINISTRAL_3_3B, sizes, decoded))
    config = MINISTRAL_3_3B | {"quantization_config": MINISTRAL_3_FP8}
    check(write_published(tmp_path / "fp8", config, sizes, stored), published_logits(original, PROMPT))


QWEN3_NEXT_80B = {
    **{"architectures": ["Qwen3NextForCausalLM"], "attention_dropout": 0.0, "decoder_sparse_step": 1, **QWEN_TOKENS},
    **{"full_attention_interval": 4, "head_dim": 256, "hidden_act": "silu", "hidden_size": 2048},
    **{"initializer_range": 0.02, "intermediate_size": 5120, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128},
    **{"max_position_embeddings": 262144, "mlp_only_layers": [], "model_type": "qwen3_next"},
    **{"moe_intermediate_size": 512, "norm_topk_prob": True, "num_attention_heads": 16, "num_experts": 512},
    **{"num_experts_per_tok": 10, "num_hidden_layers": 48, "num_key_value_heads": 2, "output_router_logits": False},
    **{"partial_rotary_factor": 0.25, "rms_norm_eps": 1e-06, "rope_scaling": None, "rope_theta": 10000000},
    **{"router_aux_loss_coef": 0.001, "shared_expert_intermediate_size": 512, "tie_word_embeddings": False},
    **{"torch_dtype": "bfloat16", "use_cache": True, "use_sliding_window": False, "vocab_size": 151936},
}
HYBRID = TOKENS | EXPERTS | {"head_dim": 32, "shared_expert_intermediate_size": 48}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


def qwen_hybrid(model):
    """What Qwen3-Next and its successors name alike."""
    linear, moe = f"{model}.layers.{{0,1,2}}.linear_attn", f"{model}.{LAYERS}.mlp"
    return {
        f"{linear}.{{A_log,dt_bias}}": (4,),
        f"{linear}.conv1d.weight": (128, 1, 4),
        f"{linear}.norm.weight": (16,),
        f"{linear}.out_proj.weight": (64, 64),
        **attention(f"{model}.layers.3", 32),
        f"{model}.layers.3.self_attn.q_proj.weight": (256, 64),
        f"{model}.layers.3.self_attn.{{q,k}}_norm.weight": (32,),
        f"{moe}.gate.weight": (4, 64),
        **mlp(f"{moe}.shared_expert", 48),
        f"{moe}.shared_expert_gate.weight": (1, 64),
    }


def test_qwen3_next(tmp_path):
    shapes = embedding_and_norms("model") | qwen_hybrid("model") | HEAD
    shapes |= mlp(f"model.{LAYERS}.mlp.experts.{{0,1,2,3}}", 48) | {
        "model.layers.{0,1,2}.linear_attn.in_proj_qkvz.weight": (192, 64),
        "model.layers.{0,1,2}.linear_attn.in_proj_ba.weight": (8, 64),
        "mtp.fc.weight": (64, 128),
        "mtp.{norm,pre_fc_norm_hidden,layers.0.input_layernorm}.weight": (64,),
    }
    check(write_published(tmp_path, QWEN3_NEXT_80B, SIZES | HYBRID, random_tensors(shapes, norm_mean=0.5)))


QWEN3_VL_30B = {
    **{"architectures": ["Qwen3VLMoeForConditionalGeneration"], "image_token_id": 151655, "video_token_id": 151656},
    **{"model_type": "qwen3_vl_moe", "tie_word_embeddings": False},
    "text_config": {
        **{"attention_bias": False, "attention_dropout": 0.0, "decoder_sparse_step": 1, **QWEN_TOKENS},
        **{"dtype": "bfloat16", "head_dim": 128, "hidden_act": "silu", "hidden_size": 2048, "intermediate_size": 6144},
        **{"max_position_embeddings": 262144, "mlp_only_layers": [], "model_type": "qwen3_vl_moe_text"},
        **{"moe_intermediate_size": 768, "norm_topk_prob": True, "num_attention_heads": 32, "num_experts": 128},
        **{"num_experts_per_tok": 8, "num_hidden_layers": 48, "num_key_value_heads": 4, "rms_norm_eps": 1e-06},
        "rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"},
        **{"rope_theta": 5000000, "use_cache": True, "vocab_size": 151936},
    },
    "vision_config": {
        **{"model_type": "qwen3_vl_moe", "depth": 27, "hidden_size": 1152, "intermediate_size": 4304},
        **{"num_heads": 16, "out_hidden_size": 2048, "patch_size": 16},
    },
}


def test_qwen3_vl_moe_and_its_fp8_version(tmp_path):
    """Stacks are experts by inputs by outputs, and so are the scales of their blocks."""
    text = SIZES | TOKENS | EXPERTS | {"head_dim": 16, "rope_scaling": {"mrope_section": [4, 2, 2]}}
    sizes, model = {"text_config": text, "vision_config": QWEN_TOWER}, "model.language_model"
    shapes = embedding_and_norms(model) | attention(f"{model}.{LAYERS}", 16) | HEAD
    shapes |= {
        f"{model}.{LAYERS}.self_attn.{{q,k}}_norm.weight": (16,),
        f"{model}.{LAYERS}.mlp.gate.weight": (4, 64),
        f"{model}.{LAYERS}.mlp.experts.gate_up_proj": (4, 64, 96),
        f"{model}.{LAYERS}.mlp.experts.down_proj": (4, 48, 64),
        "model.visual.merger.linear_fc2.bias": (64,),
    }
    stored = random_tensors(shapes)
    decoded = dict(stored)
    for name in [name for name in stored if ".experts." in name]:
        scales = stored[name].float().abs().unflatten(1, (-1, 16)).unflatten(3, (-1, 16)).amax((2, 4)) / 400
        spread = scales.repeat_interleave(16, 1).repeat_interleave(16, 2)
        stored[name], stored[f"{name}_scale_inv"] = (stored[name] / spread).to(torch.float8_e4m3fn), scales
        decoded[name] = stored[name].float() * spread
    check(original := write_published(tmp_path / "decoded", QWEN3_VL_30B, sizes, decoded))
    fp8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [16, 16]}
    config = QWEN3_VL_30B | {"quantization_config": fp8}
    check(write_published(tmp_path / "fp8", config, sizes, stored), published_logits(original, PROMPT))


MUSE_GLIMMER_30B = {
    **{"architectures": ["MuseGlimmerForConditionalGeneration"], "dtype": "bfloat16", "model_type": "muse_glimmer"},
    **{"image_token_id": 200092, "video_token_id": 200091, "out_hidden_size": 6144, "projector_hidden_size": 4096},
    "text_config": {
        **{"attention_bias": False, "bos_token_id": 200000, "eos_token_id": 200001, "final_logit_softcapping": 20.0},
        **{"head_dim": 128, "hidden_activation": "silu", "hidden_size": 6656, "intermediate_size": 19968},
        "layer_rope_theta": [500000.0, 500000.0, 500000.0, 0] * 13,
        "layer_types": ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention"] * 13,
        **{"max_position_embeddings": 131072, "model_type": "muse_glimmer_text", "num_attention_heads": 32},
        **{"num_hidden_layers": 52, "num_key_value_heads": 2, "output_multiplier": 0.19611613513818404},
        **{"post_norm_eps": 1e-08, "qk_scale_factor": 3.87, "rms_norm_eps": 1e-05, "sliding_window": 2048},
        "rope_parameters": {"rope_theta": 500000.0, "rope_type": "default"},
        **{"tie_word_embeddings": False, "vocab_size": 202048},
    },
    "vision_config": {
        **{"model_type": "muse_glimmer_vision", "hidden_size": 1536, "intermediate_size": 8960},
        **{"num_attention_heads": 16, "num_hidden_layers": 50, "patch_size": 14},
    },
}


def test_muse_glimmer(tmp_path):
    by_layer = {key: MUSE_GLIMMER_30B["text_config"][key][:4] for key in ("layer_types", "layer_rope_theta")}
    sizes = {
        "text_config": SIZES | TOKENS | by_layer | {"head_dim": 24, "sliding_window": 12},
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1},
        "out_hidden_size": 64,
        "projector_hidden_size": 16,
    }
    shapes = llama(model := "model.language_model", 24) | HEAD
    shapes |= {
        f"{model}.{LAYERS}.self_attn.gate_proj.weight": (96, 64),
        f"{model}.{LAYERS}.{{pre,post}}_feedforward_layernorm.weight": (64,),
        "model.vision_adapter.fc2.weight": (16, 16),
        "model.vision_projection.weight": (64, 16),
    }
    check(write_published(tmp_path, MUSE_GLIMMER_30B, sizes, random_tensors(shapes, norm_mean=0.5)))


QWEN2_VL_2B = {
    **{"hidden_act": "silu", "hidden_size": 1536, "intermediate_size": 8960, "image_token_id": 151655, **QWEN_TOKENS},
    **{"max_position_embeddings": 32768, "max_window_layers": 28, "num_attention_heads": 12, "num_hidden_layers": 28},
    **{"num_key_value_heads": 2, "rms_norm_eps": 1e-06, "rope_theta": 1000000.0, "sliding_window": 32768},
    **{"tie_word_embeddings": True, "torch_dtype": "bfloat16", "use_sliding_window": False, "vocab_size": 151936},
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}


@pytest.mark.parametrize(
    ("model_type", "stem", "tower"),
    [
        ("qwen2_vl", "Qwen2VL", {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 64}),
        ("qwen2_5_vl", "Qwen2_5_VL", QWEN_TOWER),
    ],
)
def test_qwen2_vl_with_no_text_config(tmp_path, model_type, stem, tower):
    own = {"model_type": model_type, "architectures": [f"{stem}ForConditionalGeneration"], "vision_config": tower}
    sizes = SIZES | TOKENS | {"sliding_window": 12, "rope_scaling": {"mrope_section": [2, 3, 3]}}
    shapes = llama("model") | {
        f"model.{LAYERS}.self_attn.q_proj.bias": (64,),
        f"model.{LAYERS}.self_attn.{{k,v}}_proj.bias": (32,),
        "visual.merger.ln_q.weight": (16,),
    }
    check(write_published(tmp_path, QWEN2_VL_2B | own, sizes, random_tensors(shapes)))
