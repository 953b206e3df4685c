"""Families from the keys and tensor names of their published checkpoints. A tower has only a few of its tensors."""

import json
import warnings
from pathlib import Path

import pytest
import torch

from nybble import LLM
from tests.models.published import published_logits, random_tensors, write_published
from tests.tiny import EXACT, QWEN_TOWER, VOCAB_SIZE, random_tokens, relative_error

# Lists by layer are cut to four layers, and a tower has only its sizes.
PUBLISHED = json.loads(Path(__file__).with_name("published_configs.json").read_text())
PROMPT = random_tokens(40)
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
TOKENS = {"bos_token_id": 0, "eos_token_id": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
LAYERS, HEAD = "layers.{0,1,2,3}", {"lm_head.weight": (VOCAB_SIZE, 64)}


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


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_ministral_8b(tmp_path, model_type):
    """It names Mistral's class. transformers takes either type for Ministral, since it has layer_types."""
    config, sizes = PUBLISHED["Ministral-8B-Instruct-2410"], SIZES | {"head_dim": 24, "sliding_window": 12}
    tensors = random_tensors(llama("model", 24) | HEAD)
    own_class = config | {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    expected = published_logits(write_published(tmp_path / "oracle", own_class, sizes, tensors), PROMPT)
    check(write_published(tmp_path / "model", config | {"model_type": model_type}, sizes, tensors), expected)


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
    config = PUBLISHED["Ministral-3-3B-Instruct-2512"]
    unquantized = {key: value for key, value in config.items() if key != "quantization_config"}
    check(original := write_published(tmp_path / "decoded", unquantized, sizes, decoded))
    check(write_published(tmp_path / "fp8", config, sizes, stored), published_logits(original, PROMPT))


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
    config = PUBLISHED["Qwen3-Next-80B-A3B-Instruct"]
    check(write_published(tmp_path, config, SIZES | HYBRID, random_tensors(shapes, norm_mean=0.5)))


def test_qwen3_8_flash_next(tmp_path):
    text = {key: size for key, size in SIZES.items() if key != "intermediate_size"} | HYBRID
    text |= {"hc_lowrank": 8, "indexer_head_dim": 16, "rope_parameters": {"mrope_section": [2, 1, 1]}}
    text |= {"ple_embed_dim": 64, "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
    model = "model.language_model"
    connections, ple = f"{model}.{LAYERS}.{{attn,mlp}}_hyper_connection", f"{model}.layers.1.ple"
    shapes = qwen_hybrid(model) | HEAD
    for mixer in (connections, f"{model}.hyper_connection_mixer"):
        shapes[f"{mixer}.hc_norm.weight"] = (256,)
        shapes |= {f"{mixer}.input_mix_weight_down.weight": (8, 256), f"{mixer}.input_mix_weight_up.weight": (256, 8)}
    shapes |= {
        f"{model}.embed_tokens.weight": (VOCAB_SIZE, 64),
        f"{connections}.block_inject_weight.weight": (4, 256),
        f"{model}.layers.{{0,1,2}}.linear_attn.in_proj_qkv.weight": (128, 64),
        f"{model}.layers.{{0,1,2}}.linear_attn.in_proj_z.weight": (64, 64),
        f"{model}.layers.{{0,1,2}}.linear_attn.in_proj_{{a,b}}.weight": (4, 64),
        f"{model}.layers.3.self_attn.indexer.index_qk_proj.weight": (80, 64),
        f"{model}.layers.3.self_attn.indexer.{{q,k}}_layernorm.weight": (16,),
        f"{model}.{LAYERS}.mlp.experts.gate_up_proj": (4, 96, 64),
        f"{model}.{LAYERS}.mlp.experts.down_proj": (4, 64, 48),
        f"{ple}.conv1d.weight": (256, 1, 4),
        f"{ple}.key_proj.weight": (256, 64),
        f"{ple}.value_proj.weight": (64, 64),
        f"{ple}.norm_{{key,query,conv}}.weight": (256,),
        f"{ple}.ple_embedding.ngram_embedding.shard_{{0,1,2,3}}.weight": (64, 16),
        "mtp.fc_hidden.weight": (64, 64),
    }
    tensors = random_tensors(shapes, norm_mean=0.5) | {
        f"{ple}.ple_embedding.layer_multipliers": torch.tensor([2**45 + 1, 3**28, 5**19]),
        f"{ple}.ple_embedding.ngram_heads_vocab_sizes": torch.tensor([53, 59, 61, 67]),
        f"{ple}.ple_embedding.ngram_heads_offsets": torch.tensor([0, 53, 112, 173]),
    }
    sizes = {"text_config": text, "vision_config": QWEN_TOWER}
    check(write_published(tmp_path, PUBLISHED["Qwen3.8-Flash-Next"], sizes, tensors))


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
    config = PUBLISHED["Qwen3-VL-30B-A3B-Instruct"]
    check(original := write_published(tmp_path / "decoded", config, sizes, decoded))
    fp8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [16, 16]}
    config = config | {"quantization_config": fp8}
    check(write_published(tmp_path / "fp8", config, sizes, stored), published_logits(original, PROMPT))


def test_muse_glimmer(tmp_path):
    sizes = {
        "text_config": SIZES | TOKENS | {"head_dim": 24, "sliding_window": 12},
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
    check(write_published(tmp_path, PUBLISHED["Muse-Glimmer-30B"], sizes, random_tensors(shapes, norm_mean=0.5)))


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
    check(write_published(tmp_path, PUBLISHED["Qwen2-VL-2B-Instruct"] | own, sizes, random_tensors(shapes)))
